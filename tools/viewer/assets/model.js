// One step's nodes and blocks, with the questions that the page asks about them.

import { byId } from "./dom.js";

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
    this.assumed = data.assumed;
    this.overview = data.opened.map((id) => this.items[id]);
    this.items.forEach((item, id) => {
      item.id = id;
    });
    this.#linkNodes();
    this.#linkBlocks(data.layouts);
    this.#sumBlocks();
    this.drawn = this.nodes.filter((node) => node.parent);
    this.bySite = Map.groupBy(this.drawn, (node) => node.site);
    this.isComparison = this.drawn.some((node) => node.change);
    this.isMeasured = this.drawn.some((node) => node.measured);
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

  // Blocks are listed before their children.
  #linkBlocks(layouts) {
    this.root.key = "";
    for (const block of this.blocks) {
      block.layout = layouts[block.layout];
      block.children = block.children.map((id) => this.items[id]);
      const namesakes = new Map();
      for (const child of block.children) {
        child.parent = block;
        if (!child.children) continue;
        namesakes.set(child.name, (namesakes.get(child.name) ?? 0) + 1);
        // Unlike the id, the key means the same block in every step.
        child.key = `${block.key}/${child.name}#${namesakes.get(child.name)}`;
      }
      for (const port of block.ports) port.far = this.items[port.far];
    }
  }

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

  // Where G leads: from a forward node to its gradient, and from anything else back again.
  counterpart(item) {
    const relatives = this.relatives(item);
    if (item.role !== "forward") return relatives.findLast((node) => node.role === "forward");
    const gradients = relatives.filter((node) => node.role === "gradient");
    return gradients[0] ?? gradientOfLeaf(item, relatives) ?? relatives[0];
  }

  // The generated kernels that compute `node`, each with all its nodes.
  kernelsOf(node) {
    return Object.entries(node.measured?.kernels ?? {}).map(([number, kernel]) => ({
      ...kernel,
      number,
      nodes: this.drawn.filter((other) => other.measured?.kernels?.[number]),
    }));
  }

  // The first node, in running order, whose results hold a NaN, and likewise an infinity.
  firstFaults() {
    const first = (kind) => this.drawn.find((node) => node.totals[kind]);
    return Object.entries({ NaN: first("nan"), infinity: first("inf") })
      .filter(([, node]) => node)
      .sort(([, a], [, b]) => a.id - b.id);
  }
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
  totals[node.kind === "parameter" ? "parameterBytes" : "bytes"] = node.bytes ?? 0;
  if (node.measured) {
    const { seconds = 0, live = 0, values = [] } = node.measured;
    const has = (kind) => Number(values.some((summary) => summary[kind]));
    Object.assign(totals, { seconds, live, nan: has("nan"), inf: has("inf") });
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

export function pathOf(item) {
  const names = blocksAround(item).map((block) => block.name);
  return names.reverse().filter(Boolean).join(" › ");
}
