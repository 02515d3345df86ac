// Keeps the tab, the overlay and the selection in the address, for reloading and for sharing.

export async function followAddress(viewer, start) {
  const fields = new URLSearchParams(location.hash.slice(1));
  const named = viewer.steps.findIndex((step) => step.drawn && step.name === fields.get("tab"));
  await viewer.showStep(named < 0 ? start : named);
  const at = (list, field) => /^\d+$/.test(fields.get(field)) && list[Number(fields.get(field))];
  const [item, kernel] = [at(viewer.model.items, "item"), at([null, ...viewer.kernels], "kernel")];
  if (fields.has("overlay")) viewer.overlay = fields.get("overlay");
  if (item?.parent) viewer.goTo(item);
  else if (kernel) await viewer.showKernel(kernel);
}

export function recordAddress(viewer) {
  if (location.protocol === "about:") return; // a notebook's frame has no address
  const fields = new URLSearchParams({ tab: viewer.steps[viewer.step].name });
  if (viewer.selected) fields.set("item", viewer.selected.id);
  if (viewer.kernel) fields.set("kernel", viewer.kernel.number);
  if (viewer.overlay !== viewer.model.overlays[0]) fields.set("overlay", viewer.overlay);
  history.replaceState(null, "", `#${fields}`);
}
