// One step's nodes and blocks, with the questions that the page asks about them.

import { byId } from "./dom.js";
import { OVERLAYS } from "./overlays.js";

export const ROLES = ["forward", "gradient", "recompute", "update"];
export const CHANGES = ["added", "removed", "changed"];

export async function readData(id) {
  const element = byId(id);
  if (element.type === "application/json") return JSON.parse(element.textContent);
  const text = atob(element.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

export class Model {
  constructor(data) {
    this.items = data.items;
    this.root = this.items[data.root];
    this.nodes = this.items.slice(0, data.root);
    this.blocks = this.items.slice(data.root);
    Object.assign(this, { assumed: data.assumed, isPlan: data.isPlan });
    this.schedule = data.schedule.map(([id, role, live]) => ({ node: this.items[id], role, live }));
    this.items.forEach((item, id) => {
      item.id = id;
    });
    this.#linkNodes();
    this.#linkBlocks(data.layouts);
    this.#sumBlocks();
    this.drawn = this.nodes.filter((node) => node.parent);
    this.bySite = Map.groupBy(this.drawn, (node) => node.site);
    this.isComparison = this.drawn.some((node) => node.change);
    this.overlays = Object.keys(OVERLAYS).filter((name) => OVERLAYS[name].fits(this));
  }

  #linkNodes() {
    for (const node of this.nodes) {
      node.readers = [];
      node.members = [node];
      node.types ??= [];
    }
    for (const node of this.nodes) {
      node.operands = (node.operands ?? []).map(([id, result]) => ({
        node: this.items[id],
        type: this.items[id].types[result],
      }));
      node.producers = [...new Set(node.operands.map((operand) => operand.node))];
      for (const producer of node.producers) producer.readers.push(node);
      node.totals = totalsOfNode(node);
    }
  }

  #linkBlocks(layouts) {
    for (const block of this.blocks) {
      block.layout = layouts[block.layout];
      block.children = block.children.map((id) => this.items[id]);
      for (const child of block.children) child.parent = block;
      for (const port of block.ports) port.far = this.items[port.far];
    }
  }

  // Blocks are listed before their children.
  #sumBlocks() {
    for (const block of this.blocks.toReversed()) {
      block.members = block.children.flatMap((child) => child.members);
      block.totals = { live: 0 };
      for (const { totals } of block.children) {
        for (const [name, value] of Object.entries(totals)) {
          const sofar = block.totals[name] ?? 0;
          block.totals[name] = name === "live" ? Math.max(sofar, value) : sofar + value;
        }
      }
    }
  }

  // The nodes that came from the same line of the model as `item`, in its other roles.
  relatives(item) {
    if (item.children) return [];
    const kin = (node) => node.role !== item.role && node.kind !== "output";
    const found = this.bySite.get(item.site).filter(kin);
    if (item.kind !== "op" || item.role !== "forward") return found;
    return found.filter((node) => node.change !== "removed" || item.change === "removed");
  }

  // Where G leads at first: from a forward node to the main node of its gradient, or the other way.
  counterpart(item) {
    const relatives = this.relatives(item);
    const main = (role) =>
      best(
        relatives.filter((node) => node.role === role),
        (node) => [node.change !== "removed", node.kind === "op", node.flops ?? 0],
      );
    if (item.role !== "forward") return main("forward");
    return main("gradient") ?? gradientOfLeaf(item, relatives) ?? relatives[0];
  }

  // What an item of another step is in this one, or else the block that it was in.
  sameAs(item) {
    const keys = [item, ...blocksAround(item).slice(0, -1)].map((each) => each.key);
    const around = keys.map((key) => key && this.blocks.find((block) => block.key === key));
    return (item.children ? undefined : this.#sameNode(item)) ?? around.find(Boolean);
  }

  #sameNode(item) {
    const isNamesake = (node) => node.op === item.op && item.name && node.name === item.name;
    const isKin = (node) => ["kind", "role", "scope"].every((key) => node[key] === item[key]);
    const kin = item.kind === "op" ? (this.bySite.get(item.site) ?? []).filter(isKin) : [];
    const isAlike = (node, key) => node.op === item.op && String(node[key]) === String(item[key]);
    const likeness = (node) => [
      ...["op", "types", "attributes", "name"].map((key) => isAlike(node, key)),
      node.change !== "removed",
      node.flops ?? 0,
    ];
    return best(kin, likeness) ?? this.drawn.find(isNamesake);
  }

  membersOf({ number }) {
    return this.drawn.filter((node) => node.kernels?.includes(number));
  }

  // In running order: the first node that gives a NaN, and each in which an infinity arises.
  faults() {
    const first = this.drawn.find((node) => node.totals.nan);
    const overflows = this.drawn.filter((node) => node.totals.overflow);
    const all = overflows.map((node, index) => [index ? "Infinity" : "First infinity", node]);
    return [...(first ? [["First NaN", first]] : []), ...all].sort(([, a], [, b]) => a.id - b.id);
  }
}

// The first of the items whose `merits` are highest, compared from the first one on.
function best(items, merits) {
  const lead = (a, b) => a.map((merit, index) => b[index] - merit).find(Boolean) ?? 0;
  return items.toSorted((a, b) => lead(merits(a), merits(b)))[0];
}

// A parameter's gradient is made by the layer that reads it, and goes into its update.
function gradientOfLeaf(leaf, relatives) {
  if (leaf.kind === "op") return undefined;
  return relatives.flatMap((node) => node.producers).find((node) => node.role === "gradient");
}

function totalsOfNode(node) {
  const totals = node.change ? { [node.change]: 1 } : {};
  if (node.change === "removed") return totals;
  totals[node.role] = 1;
  totals.flops = node.flops ?? 0;
  const isStored = node.kind === "parameter" || node.kind === "state";
  totals[isStored ? `${node.kind}Bytes` : "bytes"] = node.bytes ?? 0;
  if (node.measured) {
    const { seconds = 0, live = 0, values = [] } = node.measured;
    const has = (kind) => Number(values.some((summary) => summary[kind]));
    Object.assign(totals, { seconds, live, nan: has("nan"), inf: has("inf") });
    totals.overflow = node.kind === "op" ? has("overflow") : 0;
  }
  return totals;
}

export function blocksAround(item) {
  const blocks = [];
  for (let block = item.parent; block; block = block.parent) blocks.push(block);
  return blocks;
}

// `item`'s nodes, and all that they reach through `direction`: "producers" or "readers".
export function reachable(item, direction) {
  const found = new Set(item.members);
  for (const node of found) {
    for (const next of node[direction]) found.add(next);
  }
  return found;
}

// A layer's block is named after the first scope in it, which need not be said twice.
export function pathOf(item) {
  const names = blocksAround(item).map((block) => block.name);
  const distinct = names.filter((name, index) => name && name !== names[index + 1]);
  return distinct.reverse().join(" › ");
}

// What tells an item from the others with its title.
export function nameOf(item) {
  if (item.children) return pathOf(item);
  if (item.kind !== "op") return item.name === item.title ? "" : item.scope;
  const { name = "", nodeName = "", scope = "", call = "", op, source } = item;
  const own = nodeName || (/^_\d+$/.test(name) ? "" : name);
  const importedOp = /^[A-Z]/.test(call) && call !== op && call;
  const place = !own.includes(scope) && scope;
  return [importedOp, place, own].filter(Boolean).join(" ") || source;
}
