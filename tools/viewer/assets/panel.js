// The side panel: the selected node or block, or else the step as a whole.

import { histogram } from "./charts.js";
import { button, classes, html } from "./dom.js";
import {
  formatBytes,
  formatCount,
  formatFlops,
  formatSeconds,
  formatShare,
  formatValue,
} from "./format.js";
import { KEY_HELP } from "./keys.js";
import { CHANGES, pathOf, ROLES } from "./model.js";
import { OVERLAYS } from "./overlays.js";

const LISTED = 8;
const MORE_LISTED = 200;

export function panelContents(viewer) {
  const item = viewer.selected;
  if (!item) return stepPanel(viewer);
  return [
    html("h2", {}, item.op ?? item.name),
    html("p", { class: "where" }, roleChip(item), pathOf(item)),
    actions(viewer, item),
    item.children ? blockSections(viewer, item) : nodeSections(viewer, item),
  ];
}

function stepPanel(viewer) {
  const { name, notes } = viewer.steps[viewer.step];
  const keys = KEY_HELP.map(([key, meaning]) => [html("kbd", {}, key), meaning]);
  return [
    html("h2", {}, name),
    notes.map((note) => html("p", { class: "remark" }, note)),
    blockSections(viewer, viewer.model.root),
    section("Keys", table(keys)),
  ];
}

function roleChip({ role }) {
  return role && html("span", { class: `chip ${role}` }, role);
}

function actions(viewer, item) {
  const target = viewer.model.counterpart(item);
  const isolate = (label, direction) => {
    const isOn = viewer.isolation?.item === item && viewer.isolation.direction === direction;
    return button({ "aria-pressed": isOn, click: () => viewer.isolate(item, direction) }, label);
  };
  return html(
    "div",
    { class: "actions" },
    target &&
      button({ class: "primary", click: () => viewer.goTo(target) }, `Go to ${target.role}`),
    item.children &&
      viewer.picture.placed.has(item) &&
      button(
        { class: "primary", click: () => viewer.toggle(item) },
        viewer.isOpen(item) ? "Close" : "Open",
      ),
    isolate("Ancestors", "producers"),
    isolate("Descendants", "readers"),
    button({ click: () => viewer.hide(item) }, "Hide"),
  );
}

function typeOf({ types }) {
  return types.map((type) => type || "unknown").join(", ");
}

function nodeSections(viewer, node) {
  const facts = [
    ["Name", node.name],
    ["Type", typeOf(node)],
    ["Source", node.source],
    ["Scope", node.scope],
    ["Region", node.region],
    ["Change", node.change],
    ...costs(viewer.model, node),
  ];
  const differences = (node.differences ?? []).map(([what, was, now]) => [
    what,
    [html("del", {}, was), " ", html("ins", {}, now)],
  ]);
  const relatives = Map.groupBy(viewer.model.relatives(node), (relative) => relative.role);
  return [
    table(facts),
    assumption(viewer.model),
    section("What changed", table(differences)),
    section("Attributes", table(node.attributes ?? [])),
    (node.measured?.values ?? []).map((summary) => valuesSection(summary, node.role)),
    viewer.model.kernelsOf(node).map((kernel) => kernelSection(viewer, kernel)),
    section(
      "Reads",
      list(node.operands, (operand) => itemLink(viewer, operand.node, operand.type)),
    ),
    section(
      "Read by",
      list(node.readers, (reader) => itemLink(viewer, reader, pathOf(reader))),
    ),
    [...relatives].map(([role, nodes]) =>
      section(
        `Its ${role} nodes`,
        list(nodes, (each) => itemLink(viewer, each, typeOf(each))),
      ),
    ),
  ];
}

function kernelSection(viewer, { number, title, seconds, nodes }) {
  return section(
    `Kernel ${number}`,
    html("p", { class: "remark" }, `${title}, ${formatSeconds(seconds)}`),
    list(nodes, (node) => itemLink(viewer, node, node.scope)),
  );
}

function blockSections(viewer, block) {
  const { totals, members } = block;
  const roles = ROLES.filter((role) => totals[role]).map((r) => `${formatCount(totals[r])} ${r}`);
  const ops = members.filter((node) => node.kind === "op" && node.change !== "removed");
  const byOp = [...Map.groupBy(ops, (node) => node.op)].sort((a, b) => b[1].length - a[1].length);
  const changed = (change) => members.filter((node) => node.change === change);
  const located = (node) => itemLink(viewer, node, pathOf(node));
  const opRow = ([op, nodes]) =>
    row({ click: () => viewer.goTo(nodes[0]) }, op, formatCount(nodes.length));
  return [
    table([["Nodes", roles.join(", ")], ...costs(viewer.model, block)]),
    assumption(viewer.model),
    CHANGES.map((change) =>
      section(`${formatCount(totals[change] ?? 0)} ${change}`, list(changed(change), located)),
    ),
    largest(viewer, ops),
    section("Ops", list(byOp, opRow)),
  ];
}

// The nodes that weigh most in the present overlay, or else the slowest.
function largest(viewer, nodes) {
  const shown = OVERLAYS[viewer.overlay];
  const { label, total, format } = shown.total ? shown : OVERLAYS.time;
  const ranked = nodes.filter((node) => node.totals[total]);
  ranked.sort((a, b) => b.totals[total] - a.totals[total]);
  const link = (node) => itemLink(viewer, node, format(node.totals[total]), node.scope);
  return section(`${label} by node`, list(ranked, link));
}

function costs(model, { totals, children }) {
  const share = (name, format) => {
    const [part, whole] = [totals[name], model.root.totals[name]];
    return part && format(part) + (part < whole ? ` (${formatShare(part, whole)})` : "");
  };
  return [
    ["FLOPs", share("flops", formatFlops)],
    ["Bytes", totals.bytes && formatBytes(totals.bytes) + (children ? " in all results" : "")],
    [
      children ? "Parameters" : "Bytes",
      totals.parameterBytes && formatBytes(totals.parameterBytes),
    ],
    ["Time", share("seconds", formatSeconds)],
    [children ? "Peak memory" : "Live memory", totals.live && formatBytes(totals.live)],
  ];
}

function assumption({ assumed }) {
  const sizes = Object.entries(assumed).map(([name, size]) => `${name} = ${size}`);
  const shown = sizes.length > LISTED ? "every named size = 1" : sizes.join(", ");
  return shown && html("p", { class: "remark" }, `Counted with ${shown}.`);
}

function valuesSection(summary, role) {
  const part = (count) => count && `${formatCount(count)} (${formatShare(count, summary.size)})`;
  const varies = summary.min < summary.max;
  const isUniform = summary.counts && !varies;
  const facts = [
    ["NaN", part(summary.nan)],
    ["Infinite", part(summary.inf)],
    ["Value", isUniform && String(Number(summary.min.toPrecision(6)))],
    ["Mean", varies && `${formatValue(summary.mean)} ± ${formatValue(summary.deviation)}`],
    ["Zeros", part(summary.zeros)],
  ];
  return section("Values", varies && histogram(summary, role), table(facts));
}

function section(title, ...contents) {
  return contents.some(Boolean) && html("section", {}, html("h3", {}, title), contents);
}

function table(rows) {
  const cells = ([name, value]) => [html("dt", {}, name), html("dd", {}, value)];
  const filled = rows.filter(([, value]) => value);
  return filled.length > 0 && html("dl", {}, filled.map(cells));
}

// The first few entries, with a button that brings more.
function list(entries, render, count = LISTED) {
  const more = (event) => {
    event.currentTarget.parentElement.replaceWith(list(entries, render, count + MORE_LISTED));
  };
  const left = entries.length - count;
  const rows = entries.slice(0, count).map(render);
  const last = left > 0 && button({ class: "row more", click: more }, `${formatCount(left)} more…`);
  return entries.length > 0 && html("div", { class: "list" }, rows, last);
}

function row(attributes, label, aside) {
  const all = { ...attributes, class: classes("row", attributes.class) };
  return button(all, html("span", {}, label), html("small", { title: aside }, aside));
}

export function itemLink(viewer, item, aside, hint) {
  if (item.kind === "constant") {
    return row({ disabled: "" }, Object.fromEntries(item.attributes).value, aside);
  }
  const label = [item.title, hint && html("small", {}, ` ${hint}`)];
  const attributes = { class: classes("dot", item.role), click: () => viewer.goTo(item) };
  return row(attributes, label, aside);
}
