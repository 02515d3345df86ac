// The controls around the picture: steps, banner, panel, theme and export.

import { button, byId, html, setChildren, svg } from "./dom.js";
import { formatCount } from "./format.js";
import { drawLegend } from "./legend.js";
import { CHANGES, nameOf } from "./model.js";
import { SIGNS } from "./paint.js";

const MOST_ALARMS = 3;
const EXPORTED_STYLES = [
  ...["fill", "fill-opacity", "stroke", "stroke-width", "stroke-dasharray", "stroke-linejoin"],
  ...["opacity", "paint-order", "font-family", "font-size", "font-weight", "text-anchor"],
];

export function showSteps(viewer) {
  const tab = ({ name, changes, drawn, notes }, index) => {
    const count = (change) =>
      html("small", { class: change }, SIGNS[change] + formatCount(changes[change]));
    const attributes = {
      "aria-current": index === viewer.step,
      disabled: drawn ? undefined : "",
      class: notes.length ? "noted" : undefined,
      title: [drawn ? name : `${name} changed nothing`, ...notes].join("\n"),
      click: () => viewer.showStep(index),
    };
    const counts = CHANGES.filter((change) => changes[change]).map(count);
    return button(attributes, html("span", {}, name), html("span", {}, counts));
  };
  setChildren(byId("steps"), viewer.steps.length > 1 && viewer.steps.map(tab));
  const current = byId("steps").querySelector("[aria-current=true]");
  byId("steps").scrollLeft = current ? current.offsetLeft - byId("steps").clientWidth / 2 : 0;
}

export function showBanner(viewer) {
  const { isolation, hiddenNodes, hiddenRoles, model } = viewer;
  const fault = ([label, node]) =>
    button(
      { class: "alarm", click: () => viewer.goTo(node) },
      `${label}: ${[node.title, nameOf(node)].filter(Boolean).join(", ")}`,
    );
  const isUrgent = ([label], index) => index < MOST_ALARMS || label.includes("NaN");
  const alarms = model.faults().filter(isUrgent);
  const relation = isolation?.direction === "producers" ? "ancestors" : "descendants";
  const filters = [
    isolation && `Only the ${relation} of ${isolation.item.title}.`,
    hiddenRoles.size > 0 && `No ${[...hiddenRoles].join(" or ")} nodes.`,
    hiddenNodes.size > 0 && `${formatCount(hiddenNodes.size)} hidden.`,
  ].filter(Boolean);
  setChildren(
    byId("banner"),
    alarms.map(fault),
    filters.length > 0 &&
      button({ click: () => viewer.showAll() }, `${filters.join(" ")} Show all`),
  );
}

export function togglePanel() {
  document.body.dataset.panel = byId("panel").checkVisibility() ? "closed" : "open";
}

export function toggleTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
}

// Colours that were mixed by the style sheet, in the plain form that drawing programs read.
function plainColour(value) {
  const channels = value.match(/^color\(srgb ([\d.]+) ([\d.]+) ([\d.]+)/)?.slice(1);
  return channels ? `rgb(${channels.map((share) => Math.round(255 * share)).join(", ")})` : value;
}

export function savePicture(viewer, title) {
  const source = viewer.picture.element;
  const drawn = source.getBBox();
  // It must be in the page for a moment, to get its colours from the style sheet.
  const legend = source.appendChild(drawLegend(viewer, drawn.x, drawn.y + drawn.height + 16));
  const copy = source.cloneNode(true);
  const copies = copy.querySelectorAll("rect, path, text, tspan");
  source.querySelectorAll("rect, path, text, tspan").forEach((element, index) => {
    const style = getComputedStyle(element);
    for (const name of EXPORTED_STYLES) {
      copies[index].setAttribute(name, plainColour(style.getPropertyValue(name)));
    }
  });
  for (const tooltip of copy.querySelectorAll("title")) tooltip.remove();
  const box = source.getBBox();
  legend.remove();
  const area = { x: box.x - 16, y: box.y - 16, width: box.width + 32, height: box.height + 32 };
  const paper = svg("rect", { ...area, fill: getComputedStyle(document.body).backgroundColor });
  const viewBox = Object.values(area).join(" ");
  const file = svg("svg", { viewBox, width: area.width, height: area.height }, paper, copy);
  const blob = new Blob([new XMLSerializer().serializeToString(file)], { type: "image/svg+xml" });
  const href = URL.createObjectURL(blob);
  html("a", { href, download: `${title.replace(/\.onnx$/, "")}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(href));
}
