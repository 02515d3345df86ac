// Turns an arrangement into SVG elements.

import { arrange } from "./arrange.js";
import { histogramPath } from "./charts.js";
import { classes, svg } from "./dom.js";
import { fold } from "./fold.js";
import { formatCount } from "./format.js";
import { blocksAround, CHANGES, nameOf, ROLES } from "./model.js";
import { OVERLAYS } from "./overlays.js";

const CORNER = 12;
export const SIGNS = { added: "+", removed: "−", changed: "Δ" };
const MOST_TRACES = 40;
const LINE_HEIGHT = 14;

export class Picture {
  // For each item that is drawn: its element, and its centre and size in the picture.
  placed = new Map();
  // The amounts at the two ends of the colour scale.
  range = [0, 0];
  #shaded = [];
  #traces = svg("g");

  constructor(model, { cuts, isOpen, isShown, isRoleShown, overlay }) {
    Object.assign(this, { isShown, isRoleShown, overlay });
    const contents = this.#contents(fold(arrange(model.root, isOpen), cuts), 0, 0);
    this.element = svg("g", { class: `by-${overlay}` }, contents, this.#traces);
    this.#shade();
  }

  // The box that stands for `item`: its own, or that of the closed block around it.
  boxOf(item) {
    const shown = [item, ...blocksAround(item)].find((each) => this.placed.has(each));
    return this.isShown(item) ? this.placed.get(shown) : undefined;
  }

  // Give class `name` to the boxes of `items`, and to no others.
  mark(name, items) {
    for (const element of this.element.querySelectorAll(`.${name}`)) element.classList.remove(name);
    for (const item of items) this.boxOf(item)?.element.classList.add(name);
  }

  // Lines from a node straight to the nodes in other blocks that it reads or feeds.
  trace(item) {
    const own = item && !item.children && this.placed.get(item);
    const neighbours = own ? [...item.producers, ...item.readers] : [];
    const distant = neighbours.filter((node) => node.parent && node.parent !== item.parent);
    const boxes = new Set(distant.map((node) => this.boxOf(node)).filter(Boolean));
    const line = (box) => svg("path", { class: "trace", d: curveBetween(own, box) });
    this.#traces.replaceChildren(...[...boxes].slice(0, MOST_TRACES).map(line));
  }

  // `shift` is how far the wrapping into columns has moved them.
  #contents({ slots, arrows }, left, top, shift = [0, 0]) {
    const isPresent = (slot) => this.isShown(slot.item ?? slot.port.far);
    const drawn = arrows.filter(
      ({ points, role, upper, lower }) =>
        points.length && this.isRoleShown(role) && isPresent(upper) && isPresent(lower),
    );
    const used = new Set(drawn.flatMap((arrow) => [arrow.upper, arrow.lower]));
    const shown = slots.filter((slot) => (slot.port ? used.has(slot) : isPresent(slot)));
    const boxes = shown.map((slot) => this.#slot({ shift, ...slot }, left + slot.x, top + slot.y));
    const lines = drawn.map(arrowElement);
    // Arrows come first, so that they pass behind an open block's title.
    return [svg("g", { transform: `translate(${left} ${top})` }, lines), ...boxes];
  }

  #slot(slot, x, y) {
    const { item, port, width, height, inside, shift } = slot;
    const box = { item, x, y, width, height, shift };
    const transform = `translate(${x - width / 2} ${y - height / 2})`;
    if (port) {
      const attributes = { class: `port ${port.role}`, transform, "data-far": port.far.id };
      const text = svg("text", { x: width / 2, y: 12.5 }, port.title);
      return svg("g", attributes, svg("rect", { width, height, rx: 9 }), text);
    }
    const note = this.#note(item);
    const parts = item.children ? blockParts(box, Boolean(inside), note) : nodeParts(box, note);
    const tooltip = svg(
      "title",
      {},
      [item.op ?? item.name, nameOf(item)].filter(Boolean).join("  "),
    );
    const attributes = { class: classesOf(item, inside), transform, "data-id": item.id };
    box.element = svg("g", attributes, parts, this.#annotations(box, inside), tooltip);
    this.placed.set(item, box);
    if (!inside) {
      this.#shaded.push(box);
      return box.element;
    }
    return svg(
      "g",
      {},
      box.element,
      this.#contents(inside, x + slot.inset[0], y + slot.inset[1], shift),
    );
  }

  // What the overlay has to say of an item.
  #note({ totals, children }) {
    const { total, format } = OVERLAYS[this.overlay];
    if (total) return totals[total] ? [format(totals[total])] : [];
    const count = (change) =>
      svg("tspan", { class: change }, `${SIGNS[change]}${formatCount(totals[change])} `);
    const isCounted = this.overlay === "change" && children;
    return isCounted ? CHANGES.filter((change) => totals[change]).map(count) : [];
  }

  #annotations({ item, width }, inside) {
    const { totals } = item;
    const fault = totals.nan ? "NaN" : totals.inf ? "∞" : "";
    const alarm = classes("fault", (totals.nan || totals.overflow) && "alarming");
    const marks = [fault && !inside && svg("text", { class: alarm, x: 2, y: -4 }, fault)];
    const counts = this.overlay === "values" && item.measured?.values?.[0]?.counts;
    if (counts) {
      const d = histogramPath(counts, 40, 14);
      marks.push(svg("path", { class: "bars", d, transform: `translate(${width - 44} -15)` }));
    }
    return marks;
  }

  // The scale spans the boxes that are drawn, so that even close amounts can be told apart.
  #shade() {
    const { total } = OVERLAYS[this.overlay];
    const boxes = this.#shaded.filter(({ item }) => item.totals[total]);
    if (!boxes.length) return;
    const amounts = boxes.map(({ item }) => item.totals[total]).sort((a, b) => a - b);
    const [least, most] = [amounts[0], amounts.at(-1)];
    this.range = [least, most];
    for (const { item, element } of boxes) {
      element.classList.add("shaded");
      element.style.setProperty("--heat", (item.totals[total] - least) / (most - least || 1));
    }
  }
}

// The one change that holds for all of a block, or "changed" for any mixture.
function changeOf({ totals, members }) {
  const whole = CHANGES.find((change) => totals[change] === members.length);
  return whole ?? (CHANGES.some((change) => totals[change]) ? "changed" : undefined);
}

function classesOf(item, isOpen) {
  const roles = ROLES.filter((role) => item.totals[role]);
  return classes(
    item.children ? "block" : "node",
    `kind-${item.kind}`,
    isOpen && "open",
    item.region && "in-region",
    item.role ?? (roles.length === 1 && roles[0]),
    changeOf(item) && `is-${changeOf(item)}`,
  );
}

function captionLines(lines, x, top) {
  const at = (index) => ({ x, y: top + LINE_HEIGHT * index });
  return lines.map((line, index) => svg("text", { class: "detail", ...at(index) }, line));
}

function noteAt(x, y, note, place) {
  return note.length > 0 && svg("text", { class: classes("note", place), x, y }, note);
}

function nodeParts({ item, width, height }, note) {
  const rx = { op: 6, input: 14, output: 14 }[item.kind] ?? 1;
  return [
    svg("rect", { class: "shape", width, height, rx }),
    svg("text", { class: "title", x: width / 2, y: 17.5 }, item.title),
    captionLines(item.lines ?? [], width / 2, 32),
    noteAt(width - 4, -4, note, "above"),
    item.badge && badge(item.badge, width + 8, height - 7),
  ];
}

function blockParts({ item, width, height }, isOpen, note) {
  // In a closed block, the note takes the place of the last line.
  const contents = note.length
    ? [captionLines(item.lines.slice(0, -1), 9, 35), noteAt(9, height - 9, note)]
    : [captionLines(item.lines, 9, 35), roleBar(item.totals, width, height)];
  const sign = isOpen ? "M10 14h8" : "M10 14h8M14 10v8";
  return [
    svg("rect", { class: "shape", width, height, rx: 8 }),
    svg(
      "g",
      { class: "toggle" },
      svg("rect", { x: 6, y: 6, width: 16, height: 16, rx: 4 }),
      svg("path", { d: sign }),
    ),
    svg("text", { class: "title", x: 28, y: 18.5 }, item.title),
    item.badge && badge(item.badge, width - 6, 6.5),
    isOpen ? noteAt(width - 4, -4, note, "above") : contents,
  ];
}

// Its width is an estimate, as the text is not in the page yet.
function badge(text, right, y) {
  const width = 5.4 * text.length + 10;
  return svg(
    "g",
    { class: "badge" },
    svg("rect", { x: right - width, y, width, height: 15, rx: 7.5 }),
    svg("text", { x: right - width / 2, y: y + 11 }, text),
  );
}

// How a block's nodes divide among the roles, if it has several.
function roleBar(totals, blockWidth, blockHeight) {
  const roles = ROLES.filter((role) => totals[role]);
  const count = roles.reduce((sum, role) => sum + totals[role], 0);
  let end = 9;
  const bar = (role) => {
    const width = ((blockWidth - 18) * totals[role]) / count;
    end += width;
    const place = { x: end - width, y: blockHeight - 4.5, width, height: 2.5 };
    return svg("rect", { class: `bars ${role}`, ...place });
  };
  return roles.length > 1 && roles.map(bar);
}

function arrowElement({ points, upward, role, saved, removed, label, labelAt, types = [] }) {
  const route = upward ? points.toReversed() : points;
  const text = label && labelAt && svg("text", { x: labelAt[0], y: labelAt[1] + 3 }, label);
  return svg(
    "g",
    { class: classes("arrow", role, saved && "saved", removed && "is-removed") },
    svg("path", { class: "line", d: roundedPath(route) }),
    svg("path", { class: "head", d: arrowHead(route) }),
    text,
    svg("title", {}, types.join("\n")),
  );
}

const coordinates = (point) => point.map((value) => value.toFixed(1)).join(" ");

function toward(from, to, distance) {
  const length = Math.hypot(to[0] - from[0], to[1] - from[1]) || 1;
  const share = Math.min(0.5, distance / length);
  return from.map((value, axis) => value + share * (to[axis] - value));
}

function roundedPath(points) {
  const corners = points.slice(1, -1).map((corner, index) => {
    const [entry, exit] = [points[index], points[index + 2]].map((p) => toward(corner, p, CORNER));
    return `L${coordinates(entry)}Q${coordinates(corner)} ${coordinates(exit)}`;
  });
  return `M${coordinates(points[0])}${corners.join("")}L${coordinates(points.at(-1))}`;
}

function arrowHead(points) {
  const [x, y] = points.at(-1);
  const behind =
    points.findLast((point) => Math.hypot(point[0] - x, point[1] - y) > 5) ?? points[0];
  const angle = Math.atan2(behind[1] - y, behind[0] - x);
  const barb = (turn) => [x + 8 * Math.cos(angle + turn), y + 8 * Math.sin(angle + turn)];
  return `M${[[x, y], barb(0.4), barb(-0.4)].map(coordinates).join("L")}z`;
}

function curveBetween(a, b) {
  const side = Math.sign(b.y - a.y) || 1;
  const [start, end] = [a.y + (side * a.height) / 2, b.y - (side * b.height) / 2];
  const middle = (start + end) / 2;
  return `M${a.x} ${start}C${a.x} ${middle} ${b.x} ${middle} ${b.x} ${end}`;
}
