// Positions for the blocks that are open. Graphviz has laid out each block with its children
// closed; opening one inserts space around it, which keeps everything else in its place.

import { flatten, reroute } from "./reroute.js";

const FRAME = { side: 18, top: 40, bottom: 16 };
const BREATHING_ROOM = 16;
const CLEARANCE = 2;

// A non-decreasing map of one axis, made of jumps.
class Stretch {
  jumps = [];

  apply(at) {
    return this.jumps.reduce((sum, jump) => sum + (at > jump.at ? jump.size : 0), at);
  }

  // Make room for something at `centre` to grow from size `from` to size `to`.
  widen(centre, from, to) {
    for (const side of [-1, 1]) {
      const border = centre + side * (from / 2 + CLEARANCE);
      const room = Math.abs(this.apply(border + side / 2) - this.apply(centre));
      const size = to / 2 + CLEARANCE - room;
      if (size > 0) this.jumps.push({ at: border, size });
    }
  }
}

// Returns { width, height, slots, arrows }. A slot is a child or a port, with its centre and size.
export function arrange(block, isOpen) {
  const { size, boxes, routes, labels } = block.layout;
  const [across, down] = [new Stretch(), new Stretch()];
  const slots = boxes.map(([x, y, width, height], index) => {
    const item = block.children[index];
    const port = block.ports[index - block.children.length];
    const slot = { item, port, from: { x, y, width, height }, width, height };
    if (item?.children && isOpen(item)) {
      slot.inside = arrange(item, isOpen);
      slot.width = Math.max(width + 60, slot.inside.width + 2 * FRAME.side);
      slot.height = slot.inside.height + FRAME.top + FRAME.bottom;
      slot.inset = [-slot.inside.width / 2, FRAME.top - slot.height / 2];
      across.widen(x, width, slot.width);
      down.widen(y, height, slot.height + 2 * BREATHING_ROOM);
    }
    return slot;
  });
  const move = ([x, y]) => [across.apply(x), down.apply(y)];
  for (const slot of slots) [slot.x, slot.y] = move([slot.from.x, slot.from.y]);

  const arrows = block.arrows.map((arrow, index) => {
    const [upper, lower] = arrow.ends.map((end) => slots[end]);
    const laidOut = { points: flatten(routes[index]), labelAt: labels[index] };
    const hasMoved = across.jumps.length > 0 && laidOut.points.length > 0;
    const placed = { ...arrow, upper, lower, ...laidOut };
    return hasMoved ? { ...placed, ...reroute(placed, move, slots) } : placed;
  });
  const [width, height] = move([size[0] + 2 * CLEARANCE, size[1] + 2 * CLEARANCE]);
  return { width, height, slots, arrows };
}
