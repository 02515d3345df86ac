// Reads the page's data, and connects the controls to the viewer.

import { followAddress, recordAddress } from "./address.js";
import { memoryTimeline } from "./charts.js";
import { byId, setChildren } from "./dom.js";
import { listenToKeys } from "./keys.js";
import { showLegend } from "./legend.js";
import { readData } from "./model.js";
import { panelContents } from "./panel.js";
import { listenToSearch } from "./search.js";
import { savePicture, showBanner, showSteps, togglePanel, toggleTheme } from "./toolbar.js";
import { Viewer } from "./viewer.js";

function refresh(viewer) {
  const { model, selected, kernel } = viewer;
  showSteps(viewer);
  showLegend(viewer);
  showBanner(viewer);
  setChildren(byId("details"), ...panelContents(viewer));
  byId("panel").scrollTop = 0;
  const choose = (node) => viewer.goTo(node);
  const timeline = viewer.overlay === "memory" && memoryTimeline(model, selected, choose);
  setChildren(byId("timeline"), timeline).hidden = !timeline;
  document.body.dataset.selection = kernel ? "kernel" : selected ? "item" : "none";
  recordAddress(viewer);
}

function listenToPointer(viewer) {
  const itemAt = ({ target }, name) =>
    viewer.model.items[target.closest(`[data-${name}]`)?.dataset[name]];
  let hasToggled = false;
  byId("canvas").addEventListener("click", (event) => {
    const isRepeat = event.detail > 1;
    // After a toggle the picture has moved, so the second half of a double click is ignored.
    if (viewer.camera.dragged || (isRepeat && hasToggled)) return;
    const item = itemAt(event, "id");
    hasToggled = Boolean(item?.children && (isRepeat || event.target.closest(".toggle")));
    if (hasToggled) viewer.toggle(item);
    else if (itemAt(event, "far")) viewer.goTo(itemAt(event, "far"));
    else viewer.select(item);
  });
}

function listenToButtons(viewer, title) {
  const actions = {
    "zoom-in": () => viewer.camera.zoomBy(1.25),
    "zoom-out": () => viewer.camera.zoomBy(0.8),
    fit: () => viewer.camera.fit(),
    "close-all": () => viewer.showOverview(),
    theme: toggleTheme,
    "toggle-panel": togglePanel,
    "close-panel": togglePanel,
    save: () => savePicture(viewer, title),
  };
  for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
  byId("overlay").addEventListener("change", (event) => {
    viewer.overlay = event.target.value;
    byId("canvas").focus();
  });
  // The keys work on the picture. This comes first, so that a button may send the focus elsewhere.
  const focusPicture = ({ target }) => target.closest("button") && byId("canvas").focus();
  document.addEventListener("click", focusPicture, { capture: true });
}

// The panel and the timeline come and go, and a notebook's frame may have no size at first.
function refitOnResize(viewer) {
  const measure = () => `${byId("stage").clientWidth} ${byId("stage").clientHeight}`;
  let size = measure();
  new ResizeObserver(() => {
    if (size === measure()) return;
    size = measure();
    // A change of size from within this callback would be reported as an error.
    requestAnimationFrame(() =>
      viewer.camera.isFitted ? viewer.refit() : viewer.revealSelection(),
    );
  }).observe(byId("stage"));
}

async function start() {
  const contents = await readData("contents");
  const viewer = new Viewer(contents);
  const { verdict } = contents;
  setChildren(byId("verdict"), verdict).hidden = !verdict;
  showSteps(viewer); // they take their room before the picture is fitted to the rest
  viewer.listeners.push(() => refresh(viewer));
  await followAddress(viewer, contents.start);
  window.addEventListener("hashchange", () => followAddress(viewer, contents.start));
  refitOnResize(viewer);
  listenToPointer(viewer);
  listenToButtons(viewer, contents.title);
  listenToKeys(viewer);
  listenToSearch(viewer);
  document.body.dataset.ready = "";
}

await start();
