// What is shown, and the actions that change it. Listeners redraw their own parts of the page.

import { Camera } from "./camera.js";
import { byId } from "./dom.js";
import { chooseCuts } from "./fold.js";
import { blocksAround, Model, reachable, readData } from "./model.js";
import { Picture } from "./paint.js";

export class Viewer {
  camera = new Camera(byId("canvas"), byId("world"), byId("controls"));
  listeners = [];
  selected = undefined;
  // A kernel of the plan can be selected instead of an item.
  kernel = undefined;
  // { item, direction, nodes } while only what `item` reaches is shown.
  isolation = undefined;
  hiddenRoles = new Set();
  hiddenNodes = new Set();
  found = [];
  #models = new Map();
  // By their keys, which last from step to step.
  #openBlocks = new Set();
  #cuts = [];
  #preferredOverlay = undefined;
  // What the user last selected, in whichever step, and the node that G left for it.
  #chosen = undefined;
  #cameFrom = undefined;

  constructor({ steps, kernels }) {
    this.steps = steps;
    this.kernels = kernels.map((kernel, index) => ({ ...kernel, number: index + 1 }));
  }

  async showStep(index) {
    this.wantedStep = index;
    if (!this.#models.has(index))
      this.#models.set(index, new Model(await readData(`step-${index}`)));
    if (this.wantedStep !== index) return;
    const model = this.#models.get(index);
    const shown = [...(this.picture?.placed.keys() ?? [])];
    const opened = shown.filter((item) => this.isOpen(item)).map((block) => block.key);
    Object.assign(this, { step: index, model, isolation: undefined, kernel: undefined });
    this.hiddenNodes.clear();
    this.selected = this.#here(this.#chosen);
    // The same block may lie within others here.
    const kept = model.blocks.filter((block) => opened.includes(block.key));
    for (const item of [...kept, this.selected].filter(Boolean)) this.#openAround(item);
    this.refit();
  }

  // Fit the columns and the camera to the room that there is.
  refit() {
    this.#cuts = chooseCuts(this.model.root, this.camera.room());
    this.#paint();
    this.camera.fit({ readable: true });
    this.revealSelection();
  }

  revealSelection() {
    const members = this.kernel ? this.model.membersOf(this.kernel) : [];
    const item = this.selected ?? members.toSorted((a, b) => b.totals.flops - a.totals.flops)[0];
    const box = item && this.picture.boxOf(item);
    if (box) this.camera.reveal(box, { centre: Boolean(this.kernel) });
  }

  // Go to the next or the previous step that has a drawing.
  stepBy(direction) {
    let index = this.wantedStep + direction;
    while (this.steps[index]?.drawn === false) index += direction;
    if (this.steps[index]) this.showStep(index);
  }

  get overlay() {
    const { overlays } = this.model;
    return overlays.includes(this.#preferredOverlay) ? this.#preferredOverlay : overlays[0];
  }

  set overlay(name) {
    this.#preferredOverlay = name === "role" && !this.model.isComparison ? undefined : name;
    this.#paint();
  }

  isOpen(block) {
    return this.#openBlocks.has(block.key);
  }

  select(item) {
    this.#choose(item);
    this.#highlight();
  }

  // Open the blocks around `item`, select it, and bring it into view.
  goTo(item, cameFrom) {
    if (!item) return;
    if (!this.#isShown(item)) this.#forgetFilters();
    this.#openAround(item);
    const wasDrawn = this.picture.placed.has(item);
    this.#choose(item, cameFrom);
    this.#paint();
    this.camera.reveal(this.picture.boxOf(item), { centre: !wasDrawn });
  }

  // Where G leads. Several nodes may share one gradient, so the way back is remembered.
  get counterpart() {
    const start = this.#here(this.#cameFrom);
    return start && !start.children ? start : this.model.counterpart(this.selected);
  }

  goToCounterpart() {
    this.goTo(this.counterpart, this.selected);
  }

  // Go to the plan, and show the kernel's members and source.
  async showKernel(kernel) {
    this.sources ??= await readData("sources");
    if (!this.model.isPlan) await this.showStep(this.steps.length - 1);
    for (const node of this.model.membersOf(kernel)) this.#openAround(node);
    this.#forgetFilters();
    this.#choose(undefined);
    this.kernel = kernel;
    this.#paint();
    this.revealSelection();
  }

  toggle(block) {
    const before = this.picture.boxOf(block);
    if (!this.#openBlocks.delete(block.key)) this.#openBlocks.add(block.key);
    this.#choose(block);
    this.#paint();
    const after = this.picture.boxOf(block);
    const top = (box) => box.y - box.height / 2;
    const { zoom } = this.camera;
    this.camera.pan((before.x - after.x) * zoom, (top(before) - top(after)) * zoom);
    this.camera.reveal(after);
  }

  showOverview() {
    this.#openBlocks.clear();
    this.#forgetFilters();
    this.#choose(undefined);
    this.refit();
  }

  isolate(item, direction) {
    const isUndo = this.isolation?.item === item && this.isolation.direction === direction;
    this.isolation = isUndo ? undefined : { item, direction, nodes: reachable(item, direction) };
    this.#paint();
  }

  hide(item) {
    for (const node of item.members) this.hiddenNodes.add(node);
    this.#paint();
  }

  toggleRole(role) {
    if (!this.hiddenRoles.delete(role)) this.hiddenRoles.add(role);
    this.#paint();
  }

  showAll() {
    this.#forgetFilters();
    this.#paint();
  }

  markFound(items) {
    this.found = items;
    this.picture.mark("found", items);
  }

  #forgetFilters() {
    this.isolation = undefined;
    this.hiddenRoles.clear();
    this.hiddenNodes.clear();
  }

  #isShown(item) {
    return item.members.some(
      (node) =>
        !this.hiddenRoles.has(node.role) &&
        !this.hiddenNodes.has(node) &&
        (this.isolation?.nodes.has(node) ?? true),
    );
  }

  #choose(item, cameFrom) {
    Object.assign(this, { selected: item, kernel: undefined });
    [this.#chosen, this.#cameFrom] = [item, cameFrom];
  }

  #here(item) {
    return item && (this.model.items[item.id] === item ? item : this.model.sameAs(item));
  }

  #openAround(item) {
    for (const block of blocksAround(item)) this.#openBlocks.add(block.key);
  }

  #paint() {
    if (this.selected && !this.#isShown(this.selected)) this.#choose(undefined);
    this.picture = new Picture(this.model, {
      cuts: this.#cuts,
      isOpen: (block) => this.isOpen(block),
      isShown: (item) => this.#isShown(item),
      isRoleShown: (role) => !this.hiddenRoles.has(role),
      overlay: this.overlay,
    });
    this.camera.world.replaceChildren(this.picture.element);
    this.#highlight();
  }

  #highlight() {
    const { picture, selected, kernel, model } = this;
    const related = selected ? model.relatives(selected) : kernel ? model.membersOf(kernel) : [];
    picture.mark("selected", selected ? [selected] : []);
    picture.mark("related", related);
    picture.mark("found", this.found);
    picture.trace(selected);
    for (const listener of this.listeners) listener();
  }
}
