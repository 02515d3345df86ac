// The keyboard.

import { byId } from "./dom.js";
import { togglePanel, toggleTheme } from "./toolbar.js";

export const KEY_HELP = [
  ["Double-click", "Open or close a block"],
  ["Drag, wheel", "Pan; zoom with Ctrl"],
  ["/", "Search"],
  ["← ↑ → ↓", "Move the selection; pan with Shift"],
  ["Enter", "Open or close the block"],
  ["Backspace", "Close the block around"],
  ["G", "Go to the gradient, and back"],
  ["A, D", "Only ancestors, descendants"],
  ["H", "Hide"],
  ["[ ]", "Previous, next tab"],
  ["+ − F", "Zoom in, out, to fit"],
  ["0", "Overview"],
  ["P", "Close or open this panel"],
  ["T", "Light or dark"],
  ["Esc", "Show all, select nothing"],
];

const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const PAN_STEP = 80;

export function listenToKeys(viewer) {
  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    const isShortcut = event.metaKey || (event.ctrlKey && !event.altKey); // both: AltGr
    const isTaken =
      target.matches("input, select, pre") || (target.matches("button") && key === "Enter");
    const action = !isShortcut && !isTaken && actionFor(viewer, event);
    if (action) {
      event.preventDefault();
      action();
    }
  });
}

function actionFor(viewer, { key, shiftKey }) {
  const { camera, selected } = viewer;
  if (key in DIRECTIONS) {
    const [dx, dy] = DIRECTIONS[key];
    const pan = () => camera.pan(-dx * PAN_STEP, -dy * PAN_STEP);
    return shiftKey ? pan : () => moveSelection(viewer, dx, dy);
  }
  const always = {
    "/": () => byId("search").select(),
    "[": () => viewer.stepBy(-1),
    "]": () => viewer.stepBy(1),
    "+": () => camera.zoomBy(1.25),
    "=": () => camera.zoomBy(1.25),
    "-": () => camera.zoomBy(0.8),
    f: () => camera.fit(),
    0: () => viewer.showOverview(),
    p: togglePanel,
    t: toggleTheme,
    escape: () => {
      viewer.select(undefined);
      viewer.showAll();
    },
  };
  const shown = selected && viewer.picture.boxOf(selected).item;
  const onSelection = selected && {
    enter: () => shown.children && viewer.toggle(shown),
    backspace: () => shown.parent.parent && viewer.toggle(shown.parent),
    g: () => viewer.goToCounterpart(),
    a: () => viewer.isolate(selected, "producers"),
    d: () => viewer.isolate(selected, "readers"),
    h: () => viewer.hide(selected),
  };
  return { ...always, ...onSelection }[key.toLowerCase()];
}

// Select the nearest box in a direction. An open block counts as its title, and each column
// goes on where the one before it ends.
function moveSelection(viewer, dx, dy) {
  const asTarget = (box) =>
    box.item.children && viewer.isOpen(box.item)
      ? { ...box, y: box.y - box.height / 2 + 16, height: 32 }
      : box;
  const boxes = [...viewer.picture.placed.values()].map(asTarget);
  const from = viewer.selected && asTarget(viewer.picture.boxOf(viewer.selected));
  const cost = (box) => {
    if (!from) return box.y - box.shift[1];
    const unwrap = (axis) => (dy ? from.shift[axis] - box.shift[axis] : 0);
    const [x, y] = [box.x - from.x + unwrap(0), box.y - from.y + unwrap(1)];
    const ahead = x * dx + y * dy;
    return ahead > 4 ? ahead + (dx ? 4 : 1) * Math.abs(x * dy + y * dx) : Infinity;
  };
  const [next] = boxes.filter((box) => cost(box) < Infinity).sort((a, b) => cost(a) - cost(b));
  if (!next) return;
  byId("canvas").focus(); // so that Enter no longer presses the last button
  viewer.select(next.item);
  viewer.camera.reveal(next);
}
