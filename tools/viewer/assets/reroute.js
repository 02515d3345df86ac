// Carries Graphviz's arrows over into a block in which some children have been opened.

const SAMPLE_SPACING = 12;
const GAP = 4;
const TWIN_DISTANCE = 9;

// Points along a chain of cubic Bézier curves. Unlike control points, they can be moved safely.
export function flatten(route) {
  const points = route.slice(0, 1);
  for (let start = 0; start + 3 < route.length; start += 3) {
    const [from, to] = [route[start], route[start + 3]];
    const samples = 4 + Math.ceil(Math.hypot(to[0] - from[0], to[1] - from[1]) / SAMPLE_SPACING);
    for (let step = 1; step <= samples; step++) {
      const t = step / samples;
      const weights = [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t ** 3];
      const along = (axis) => weights.reduce((sum, w, i) => sum + w * route[start + i][axis], 0);
      points.push([along(0), along(1)]);
    }
  }
  return points;
}

// A parallel to a downward line, on the side that has no label.
export function alongside(points, boxes) {
  const parallel = points.map(([x, y], index) => {
    const [from, to] = [points[index - 1] ?? [x, y], points[index + 1] ?? [x, y]];
    const [dx, dy] = [to[0] - from[0], to[1] - from[1]];
    const scale = TWIN_DISTANCE / (Math.hypot(dx, dy) || 1);
    return [x - dy * scale, y + dx * scale];
  });
  const visible = parallel.filter((point) => !boxes.some((box) => covers(box, point, -1)));
  return visible.length > 1 ? visible : parallel;
}

// An arrow keeps its shape if it can, or else goes directly if nothing is in the way, or else
// follows its old course around the inserted space.
export function reroute({ points, labelAt, link, upper, lower }, move, slots) {
  const shift = (point) => move(point).map((value, axis) => value - point[axis]);
  const shifts = [...points, ...[upper, lower].map(({ from }) => [from.x, from.y])].map(shift);
  const [dx, dy] = shifts[0];
  const isBetweenBoxes = !upper.inside && !lower.inside;
  if (isBetweenBoxes && shifts.every(([x, y]) => Math.hypot(x - dx, y - dy) < 1)) {
    const along = ([x, y]) => [x + dx, y + dy];
    return { points: points.map(along), labelAt: labelAt && along(labelAt) };
  }

  const start = attach(upper, points[0], link, 1);
  const end = attach(lower, points.at(-1), link, -1).reverse();
  const others = slots.filter((slot) => slot !== upper && slot !== lower);
  let middle = directCurve(start.at(-1), end[0]);
  if (middle.some((point) => others.some((slot) => covers(slot, point)))) {
    const isBetween = (point) => isBeyond(upper, point, 1) && isBeyond(lower, point, -1);
    const course = [start.at(-1), ...points.filter(isBetween).map(move), end[0]];
    middle = aroundFrames(course, others);
  }
  return {
    points: [...start.slice(0, -1), ...middle, ...end.slice(1)],
    labelAt: labelAt && isBetweenBoxes && beside(middle, points, labelAt), // or it is inside
  };
}

// Halfway along `course`, and as far to the side as the label was from its old one.
function beside(course, old, [labelX, labelY]) {
  const distance = ([, y]) => Math.abs(y - labelY);
  const [oldX] = old.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  const [x, y] = course[Math.floor(course.length / 2)];
  return [x + labelX - oldX, y];
}

// An arrow's first points, from its box outwards. At an open block it starts from its port.
function attach(slot, [x], link, side) {
  const border = slot.y + (side * slot.height) / 2;
  if (!slot.inside) {
    const reach = slot.width / 2 - 3 * GAP;
    const at = slot.x + Math.max(-reach, Math.min(x - slot.from.x, reach));
    return [border, border + side * 2 * GAP].map((y) => [at, y]);
  }
  const port = slot.inside.slots.find((inner) => inner.port?.link === link);
  const portBorder = slot.y + slot.inset[1] + port.y + (side * port.height) / 2;
  return [portBorder, border + side * GAP].map((y) => [slot.x + slot.inset[0] + port.x, y]);
}

function directCurve(from, to) {
  const halfway = (from[1] + to[1]) / 2;
  return flatten([from, [from[0], halfway], [to[0], halfway], to]);
}

function covers({ x, y, width, height }, point, gap = GAP) {
  return Math.abs(point[0] - x) < width / 2 + gap && Math.abs(point[1] - y) < height / 2 + gap;
}

function isBeyond({ from }, [, y], side) {
  return side * (y - from.y) > from.height / 2 + 2 * GAP;
}

// A step across the inserted space both ways would cut a frame's corner: go round it instead.
function aroundFrames(course, slots) {
  const frames = slots.filter((slot) => slot.inside);
  const isCovered = (point) => frames.some((frame) => covers(frame, point));
  return course.flatMap((to, index) => {
    const from = course[index - 1] ?? to;
    const corners = [
      [from[0], to[1]],
      [to[0], from[1]],
    ];
    const free = corners.filter((corner) => !isCovered(corner));
    return free.length === 1 ? [free[0], to] : [to];
  });
}
