// Reads the page's data, and connects the controls to the viewer.

import { memoryTimeline } from "./charts.js";
import { byId, setChildren } from "./dom.js";
import { listenToKeys } from "./keys.js";
import { readData } from "./model.js";
import { panelContents } from "./panel.js";
import { listenToSearch } from "./search.js";
import { savePicture, showBanner, showLegend, showSteps, toggleTheme } from "./toolbar.js";
import { Viewer } from "./viewer.js";

function refresh(viewer) {
  const { model, selected } = viewer;
  showSteps(viewer);
  showLegend(viewer);
  showBanner(viewer);
  setChildren(byId("panel"), ...panelContents(viewer)).scrollTop = 0;
  const timeline = model.isMeasured && memoryTimeline(model, selected, (node) => viewer.goTo(node));
  setChildren(byId("timeline"), timeline).hidden = !timeline;
  document.body.dataset.step = viewer.step;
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
    save: () => savePicture(viewer, title),
  };
  for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
  byId("overlay").addEventListener("change", (event) => {
    viewer.overlay = event.target.value;
  });
}

// A notebook may load the page into a frame that has no size yet.
function fitOnceVisible(camera) {
  if (camera.canvas.clientWidth) return;
  const observer = new ResizeObserver(() => {
    if (!camera.canvas.clientWidth) return;
    camera.fit({ readable: true });
    observer.disconnect();
  });
  observer.observe(byId("stage"));
}

async function start() {
  const contents = await readData("contents");
  const viewer = new Viewer(contents.steps);
  viewer.listeners.push(() => refresh(viewer));
  await viewer.showStep(contents.start);
  fitOnceVisible(viewer.camera);
  listenToPointer(viewer);
  listenToButtons(viewer, contents.title);
  listenToKeys(viewer);
  listenToSearch(viewer);
}

await start();
