// Positions for the blocks that are open. Graphviz has laid out each block with its children
// closed; opening one inserts space around it, which keeps everything else in its place.

const FRAME = { side: 18, top: 40, bottom: 16 };
const SAMPLES_PER_CURVE = 6;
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
      down.widen(y, height, slot.height);
    }
    return slot;
  });
  const move = ([x, y]) => [across.apply(x), down.apply(y)];
  for (const slot of slots) [slot.x, slot.y] = move([slot.from.x, slot.from.y]);

  const arrows = block.arrows.map((arrow, index) => {
    const [upper, lower] = arrow.ends.map((end) => slots[end]);
    const points = flatten(routes[index]);
    return {
      ...arrow,
      upper,
      lower,
      points: points.length ? reroute(points, move, arrow.link, upper, lower) : [],
      labelAt: labels[index] && moveLabel(labels[index], points, move),
    };
  });
  const [width, height] = move([size[0] + 2 * CLEARANCE, size[1] + 2 * CLEARANCE]);
  return { width, height, slots, arrows };
}

// Points along a chain of cubic Bézier curves. Unlike control points, they can be moved safely.
function flatten(route) {
  const points = route.slice(0, 1);
  for (let start = 0; start + 3 < route.length; start += 3) {
    for (let step = 1; step <= SAMPLES_PER_CURVE; step++) {
      const t = step / SAMPLES_PER_CURVE;
      const weights = [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t ** 3];
      const along = (axis) => weights.reduce((sum, w, i) => sum + w * route[start + i][axis], 0);
      points.push([along(0), along(1)]);
    }
  }
  return points;
}

function reroute(points, move, link, upper, lower) {
  const isClearOf = (slot, side, [, y]) =>
    !slot.inside || side * (y - slot.from.y) > slot.from.height / 2 + 3 * CLEARANCE;
  const middle = points
    .slice(1, -1)
    .filter((p) => isClearOf(upper, 1, p) && isClearOf(lower, -1, p));
  const start = attach(upper, points[0], link, 1);
  const end = attach(lower, points.at(-1), link, -1);
  return [...start, ...middle.map(move), ...end.reverse()];
}

// An arrow's first points, from its box outwards. At an open block it carries on to its port.
function attach(slot, [x, y], link, side) {
  if (!slot.inside) return [[slot.x + x - slot.from.x, slot.y + y - slot.from.y]];
  const port = slot.inside.slots.find((inner) => inner.port?.link === link);
  const portX = slot.x + slot.inset[0] + port.x;
  const beyondFrame = slot.y + side * (slot.height / 2 + 3 * CLEARANCE);
  return [
    [portX, slot.y + slot.inset[1] + port.y + (side * port.height) / 2],
    [portX, beyondFrame],
  ];
}

// A label keeps its distance from the nearest point of its arrow.
function moveLabel([x, y], points, move) {
  const distance = (point) => Math.hypot(point[0] - x, 4 * (point[1] - y));
  const nearest = points.reduce((a, b) => (distance(a) <= distance(b) ? a : b), [Infinity, 0]);
  const [movedX, movedY] = move(nearest);
  return points.length ? [movedX + x - nearest[0], movedY + y - nearest[1]] : move([x, y]);
}
