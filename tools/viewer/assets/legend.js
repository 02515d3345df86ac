// What the colours mean: beside the picture, and within a picture that is saved.

import { button, byId, html, setChildren, svg } from "./dom.js";
import { CHANGES, ROLES } from "./model.js";
import { OVERLAYS } from "./overlays.js";

const SCALE = [0, 0.2, 0.4, 0.6, 0.8, 1];
const [SWATCH, CHARACTER, SPACING] = [12, 6.5, 14];

// Either the names of the colours, or the two ends of a scale.
function legendOf({ model, overlay, picture }) {
  const { total, format } = OVERLAYS[overlay];
  if (total) return { names: [], ends: picture.range.map(format) };
  return { names: overlay === "change" ? CHANGES : ROLES.filter((r) => model.root.totals[r]) };
}

export function showLegend(viewer) {
  const option = (value) => html("option", { value }, OVERLAYS[value].label);
  setChildren(byId("overlay"), viewer.model.overlays.map(option)).value = viewer.overlay;

  const entry = (name) => {
    if (!ROLES.includes(name)) return html("span", { class: `dot ${name}` }, name);
    const attributes = {
      class: `dot ${name}`,
      "aria-pressed": !viewer.hiddenRoles.has(name),
      title: `Show or hide ${name} nodes`,
      click: () => viewer.toggleRole(name),
    };
    return button(attributes, name);
  };
  const { names, ends } = legendOf(viewer);
  const step = (heat) => html("i", { style: `--heat: ${heat}` });
  const scale = ends && html("span", { class: "scale" }, ends[0], SCALE.map(step), ends[1]);
  const hasForms = viewer.picture.element.querySelector(".in-region");
  const forms = hasForms && html("span", { class: "dot dashed" }, "in a rewritten form");
  setChildren(byId("legend"), names.map(entry), scale, forms);
}

// The legend as a row of SVG elements that begins at (left, top).
export function drawLegend(viewer, left, top) {
  let x = left;
  const advance = (width, element) => {
    x += width;
    return element;
  };
  const swatch = (attributes) =>
    advance(SWATCH, svg("rect", { x, y: top, width: SWATCH, height: SWATCH, ...attributes }));
  const words = (text) =>
    advance(CHARACTER * text.length + SPACING, svg("text", { x: x + 4, y: top + 10 }, text));
  const step = (heat) => swatch({ class: "heat", style: `--heat: ${heat}` });
  const { names, ends } = legendOf(viewer);
  const entries = ends
    ? [words(`${OVERLAYS[viewer.overlay].label}: ${ends[0]}`), SCALE.map(step), words(ends[1])]
    : names.map((name) => [swatch({ class: `bars ${name}`, rx: 3 }), words(name)]);
  return svg("g", {}, entries);
}
