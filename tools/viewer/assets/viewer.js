// What is shown, and the actions that change it. Listeners redraw their own parts of the page.

import { Camera } from "./camera.js";
import { byId } from "./dom.js";
import { blocksAround, Model, reachable, readData } from "./model.js";
import { OVERLAYS } from "./overlays.js";
import { Picture } from "./paint.js";

export class Viewer {
  camera = new Camera(byId("canvas"), byId("world"));
  listeners = [];
  selected = undefined;
  // { item, direction, nodes } while only what `item` reaches is shown.
  isolation = undefined;
  hiddenRoles = new Set();
  hiddenNodes = new Set();
  found = [];
  #models = new Map();
  // The user's choices by block key. They override the overview, and last from step to step.
  #choices = new Map();
  #preferredOverlay = undefined;

  constructor(steps) {
    this.steps = steps;
  }

  async showStep(index) {
    this.wantedStep = index;
    if (!this.#models.has(index))
      this.#models.set(index, new Model(await readData(`step-${index}`)));
    if (this.wantedStep !== index) return;
    const before = this.selected;
    Object.assign(this, { step: index, model: this.#models.get(index), isolation: undefined });
    this.hiddenNodes.clear();
    this.selected = before && this.#sameAs(before);
    this.#paint();
    const box = this.selected && this.picture.boxOf(this.selected);
    if (box) this.camera.reveal(box, { centre: true });
    else this.camera.fit({ readable: true });
  }

  // Go to the next or the previous step that has a drawing.
  stepBy(direction) {
    let index = this.wantedStep + direction;
    while (this.steps[index]?.drawn === false) index += direction;
    if (this.steps[index]) this.showStep(index);
  }

  get overlay() {
    const fitting = Object.keys(OVERLAYS).filter((name) => OVERLAYS[name].fits(this.model));
    return fitting.includes(this.#preferredOverlay) ? this.#preferredOverlay : fitting[0];
  }

  set overlay(name) {
    this.#preferredOverlay = name === "role" && !this.model.isComparison ? undefined : name;
    this.#paint();
  }

  isOpen(block) {
    return this.#choices.get(block.key) ?? this.model.overview.includes(block);
  }

  select(item) {
    this.selected = item;
    this.#highlight();
  }

  // Open the blocks around `item`, select it, and bring it into view.
  goTo(item) {
    if (!item) return;
    if (!this.#isShown(item)) this.#forgetFilters();
    for (const block of blocksAround(item)) this.#choices.set(block.key, true);
    const wasDrawn = this.picture.placed.has(item);
    this.selected = item;
    this.#paint();
    this.camera.reveal(this.picture.boxOf(item), { centre: !wasDrawn });
  }

  toggle(block) {
    const before = this.picture.boxOf(block);
    this.#choices.set(block.key, !this.isOpen(block));
    this.selected = block;
    this.#paint();
    const after = this.picture.boxOf(block);
    const top = (box) => box.y - box.height / 2;
    const { zoom } = this.camera;
    this.camera.pan((before.x - after.x) * zoom, (top(before) - top(after)) * zoom);
    this.camera.reveal(after);
  }

  showOverview() {
    this.#choices.clear();
    this.#forgetFilters();
    this.selected = undefined;
    this.#paint();
    this.camera.fit({ readable: true });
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

  // The item of this step that corresponds to one of another step.
  #sameAs(item) {
    if (item.children) return this.model.blocks.find((block) => block.key === item.key);
    const kin = (this.model.bySite.get(item.site) ?? []).filter(
      (node) => node.role === item.role && node.scope === item.scope,
    );
    return kin.find((node) => node.op === item.op) ?? kin[0];
  }

  #paint() {
    if (this.selected && !this.#isShown(this.selected)) this.selected = undefined;
    this.picture = new Picture(this.model, {
      isOpen: (block) => this.isOpen(block),
      isShown: (item) => this.#isShown(item),
      isRoleShown: (role) => !this.hiddenRoles.has(role),
      overlay: this.overlay,
    });
    this.camera.world.replaceChildren(this.picture.element);
    this.#highlight();
  }

  #highlight() {
    const { picture, selected } = this;
    picture.mark("selected", selected ? [selected] : []);
    picture.mark("related", selected ? this.model.relatives(selected) : []);
    picture.mark("found", this.found);
    picture.trace(selected);
    for (const listener of this.listeners) listener();
  }
}
