// Positions for the blocks that are open. Graphviz has laid out each block with its children
// closed; opening one inserts space around it, which keeps everything else in its place.

import { alongside, flatten, reroute } from "./reroute.js";

const FRAME = { side: 18, top: 34, bottom: 16 };
const BREATHING_ROOM = 16;
const CLEARANCE = 2;

// A non-decreasing map of one axis, made of jumps.
class Stretch {
  jumps = [];
  total = 0;

  apply(at) {
    return this.jumps.reduce((sum, jump) => sum + (at > jump.at ? jump.size : 0), at);
  }

  // Make room for something at `centre` to grow from size `from` to size `to`.
  widen(centre, from, to) {
    for (const side of [-1, 1]) {
      const border = centre + side * (from / 2 + CLEARANCE);
      const room = Math.abs(this.apply(border + side / 2) - this.apply(centre));
      const size = Math.max(0, to / 2 + CLEARANCE - room);
      this.jumps.push({ at: border, size });
      this.total += size;
    }
  }
}

// Returns { width, height, slots, arrows }. A slot is a child or a port, with its centre and size.
export function arrange(block, isOpen) {
  const { size, boxes, routes, labels } = block.layout;
  const slots = boxes.map((box, index) => slotFor(block, index, box, isOpen));
  const opened = slots.filter((slot) => slot.inside);
  const { move, growth } = makeRoom(opened);
  for (const slot of slots) [slot.x, slot.y] = move([slot.from.x, slot.from.y]);

  const arrows = block.arrows.map((arrow) => {
    const [upper, lower] = arrow.ends.map((end) => slots[end]);
    const course = flatten(routes[arrow.route]);
    const points = arrow.beside ? alongside(course, [upper.from, lower.from]) : course;
    const placed = { ...arrow, upper, lower, points, labelAt: labels[arrow.route] };
    const hasMoved = opened.length > 0 && placed.points.length > 0;
    return hasMoved ? { ...placed, ...reroute(placed, move, slots) } : placed;
  });
  return { width: size[0] + growth[0], height: size[1] + growth[1], slots, arrows };
}

function slotFor(block, index, [x, y, width, height], isOpen) {
  const item = block.children[index];
  const port = block.ports[index - block.children.length];
  const slot = { item, port, from: { x, y, width, height }, width, height };
  if (item?.children && isOpen(item)) {
    slot.inside = arrange(item, isOpen);
    slot.width = Math.max(width + 60, slot.inside.width + 2 * FRAME.side);
    slot.height = slot.inside.height + FRAME.top + FRAME.bottom;
    slot.inset = [-slot.inside.width / 2, FRAME.top - slot.height / 2];
  }
  return slot;
}

// An open block pushes down all that is below it, but pushes aside only what is in its own row.
function makeRoom(opened) {
  const down = new Stretch();
  const rows = [];
  const rowAt = (y) => rows.find((row) => Math.abs(y - row.y) <= row.height / 2 + CLEARANCE);
  for (const { from, width, height } of opened) {
    if (!rowAt(from.y)) rows.push({ ...from, across: new Stretch() });
    rowAt(from.y).across.widen(from.x, from.width, width);
    down.widen(from.y, from.height, height + 2 * BREATHING_ROOM);
  }
  const widest = Math.max(0, ...rows.map((row) => row.across.total));
  const move = ([x, y]) => {
    const across = rowAt(y)?.across ?? new Stretch();
    return [across.apply(x) + (widest - across.total) / 2, down.apply(y)];
  };
  return { move, growth: [widest, down.total] };
}
