// The controls around the picture: steps, overlay, legend, banner, theme and export.

import { button, byId, html, setChildren, svg } from "./dom.js";
import { formatCount } from "./format.js";
import { CHANGES, pathOf, ROLES } from "./model.js";
import { OVERLAYS } from "./overlays.js";
import { SIGNS } from "./paint.js";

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

export function showLegend(viewer) {
  const { model, overlay } = viewer;
  const option = ([value, { label }]) => html("option", { value }, label);
  const fitting = Object.entries(OVERLAYS).filter(([, each]) => each.fits(model));
  setChildren(byId("overlay"), fitting.map(option)).value = overlay;

  const roleSwitch = (role) => {
    const attributes = {
      class: `dot ${role}`,
      "aria-pressed": !viewer.hiddenRoles.has(role),
      title: `Show or hide ${role} nodes`,
      click: () => viewer.toggleRole(role),
    };
    return button(attributes, role);
  };
  const entries =
    overlay === "change"
      ? CHANGES.map((change) => html("span", { class: `dot ${change}` }, change))
      : ROLES.filter((role) => model.root.totals[role]).map(roleSwitch);
  setChildren(byId("legend"), entries);
}

export function showBanner(viewer) {
  const { isolation, hiddenNodes, hiddenRoles, model } = viewer;
  const fault = ([kind, node]) =>
    button(
      { class: "alarm", click: () => viewer.goTo(node) },
      `First ${kind}: ${[node.title, pathOf(node), node.source].filter(Boolean).join(", ")}`,
    );
  const relation = isolation?.direction === "producers" ? "ancestors" : "descendants";
  const filters = [
    isolation && `Only the ${relation} of ${isolation.item.title}.`,
    hiddenRoles.size > 0 && `No ${[...hiddenRoles].join(" or ")} nodes.`,
    hiddenNodes.size > 0 && `${formatCount(hiddenNodes.size)} hidden.`,
  ].filter(Boolean);
  setChildren(
    byId("banner"),
    model.firstFaults().map(fault),
    filters.length > 0 &&
      button({ click: () => viewer.showAll() }, `${filters.join(" ")} Show all`),
  );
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
  const area = { x: box.x - 16, y: box.y - 16, width: box.width + 32, height: box.height + 32 };
  const paper = svg("rect", { ...area, fill: getComputedStyle(document.body).backgroundColor });
  const viewBox = Object.values(area).join(" ");
  const file = svg("svg", { viewBox, width: area.width, height: area.height }, paper, copy);
  const blob = new Blob([new XMLSerializer().serializeToString(file)], { type: "image/svg+xml" });
  const href = URL.createObjectURL(blob);
  html("a", { href, download: `${title.replace(/\.onnx$/, "")}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(href));
}
