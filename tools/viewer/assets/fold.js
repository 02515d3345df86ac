// Wraps a tall arrangement into columns, as a newspaper does, so that the overview fits a screen.

import { arrange } from "./arrange.js";
import { READABLE_ZOOM } from "./camera.js";

const MOST_COLUMNS = 6;
const COMFORTABLE_ZOOM = 0.95;
const [LANE, GUTTER, HEADROOM] = [7, 14, 9];
const HALF_CHARACTER = 2.8;

// The heights at which new columns begin, in the layout with all blocks closed.
export function chooseCuts(root, room) {
  const closed = arrange(root, () => false);
  const rows = [...new Set(closed.slots.map((slot) => slot.y))].sort((a, b) => a - b);
  let best = { cuts: [], zoom: Math.min(room.height / closed.height, room.width / closed.width) };
  for (let count = 2; count <= Math.min(MOST_COLUMNS, rows.length / 2); count++) {
    if (best.zoom >= COMFORTABLE_ZOOM) break;
    const firstBelow = (y) => rows.find((row) => row >= y) ?? rows.at(-1);
    const shares = Array.from({ length: count - 1 }, (_, index) => (index + 1) / count);
    const cuts = [...new Set(shares.map((share) => firstBelow(share * closed.height)))];
    const { width, height } = fold(closed, cuts);
    const zoom = Math.min(room.height / height, room.width / width);
    if (zoom > best.zoom && room.width / width >= READABLE_ZOOM) best = { cuts, zoom };
  }
  return best.cuts;
}

export function fold(arrangement, cuts) {
  if (!cuts.length) return arrangement;
  const { slots, arrows } = arrangement;
  const columns = columnsOf(arrangement, cuts);
  const columnAt = (y) => columns.findLast((column) => y >= column.top) ?? columns[0];
  const move = ([x, y], column = columnAt(y)) => [x + column.dx, y + column.dy];

  const pieces = arrows.map(({ points }) => cutUp(points, columns));
  for (const slot of slots) include(columnAt(slot.y), slot.x, slot.width / 2);
  for (const { label, labelAt } of arrows) {
    if (label && labelAt) include(columnAt(labelAt[1]), labelAt[0], HALF_CHARACTER * label.length);
  }
  const size = place(columns);

  const moved = new Map();
  for (const slot of slots) {
    const [x, y] = move([slot.x, slot.y]);
    moved.set(slot, { ...slot, x, y, shift: [x - slot.x, y - slot.y] });
  }
  const carry = (piece) => [...piece.points.map((p) => move(p, piece.column)), ...detour(piece)];
  return {
    ...size,
    slots: [...moved.values()],
    arrows: arrows.map((arrow, index) => ({
      ...arrow,
      upper: moved.get(arrow.upper),
      lower: moved.get(arrow.lower),
      points: pieces[index].flatMap(carry),
      labelAt: arrow.labelAt && move(arrow.labelAt),
    })),
  };
}

function columnsOf({ slots, height }, cuts) {
  const topOf = (cut) =>
    Math.min(...slots.filter(({ from }) => from.y >= cut).map((s) => s.y - s.height / 2));
  const tops = [0, ...cuts.map((cut) => topOf(cut) - HEADROOM)];
  const blank = { left: Infinity, right: -Infinity };
  const columns = tops.map((top, i) => ({
    ...blank,
    top,
    bottom: tops[i + 1] ?? height,
    exits: [],
  }));
  for (const [index, column] of columns.entries()) column.next = columns[index + 1];
  return columns;
}

function include(column, x, reach) {
  column.left = Math.min(column.left, x - reach);
  column.right = Math.max(column.right, x + reach);
}

// The piece of a downward line in each column. All but the last leave theirs at `exit`.
function cutUp(points, columns) {
  if (!points.length) return [];
  const first = columns.findLast((column) => points[0][1] >= column.top) ?? columns[0];
  let piece = { column: first, points: [] };
  const pieces = [piece];
  for (const [x, y] of points) {
    while (piece.column.next && y >= piece.column.bottom) {
      const { column } = piece;
      const [lastX, lastY] = piece.points.at(-1);
      const exit = lastX + ((x - lastX) * (column.bottom - lastY)) / (y - lastY || 1);
      Object.assign(piece, { exit }).column.exits.push(piece);
      include(column, exit, 0);
      piece = { column: column.next, points: [[exit, column.bottom]] };
      pieces.push(piece);
    }
    piece.points.push([x, y]);
    include(piece.column, x, 0);
  }
  return pieces;
}

// Gives each column its shift, with a lane beside it for each line that goes on in the next.
function place(columns) {
  const lanes = (column) => LANE * column.exits.length;
  const top = Math.max(...columns.map(lanes)) + LANE;
  let [width, height] = [0, 0];
  for (const column of columns) {
    column.exits.sort((a, b) => b.exit - a.exit);
    Object.assign(column, { dx: width - column.left, dy: top - column.top });
    width += column.right - column.left + (column.next ? lanes(column) + 2 * GUTTER : 0);
    height = Math.max(height, column.bottom + column.dy + lanes(column));
  }
  return { width, height };
}

// Under the column, up beside it, and over the next one. The lanes nest, so no two lines cross.
function detour(piece) {
  const { column, exit } = piece;
  if (exit === undefined) return [];
  const [{ next, exits }, lane] = [column, column.exits.indexOf(piece)];
  const below = column.bottom + column.dy + LANE * (lane + 1);
  const beside = column.right + column.dx + GUTTER + LANE * lane;
  const above = next.top + next.dy - LANE * (exits.length - lane);
  return [
    [exit + column.dx, below],
    [beside, below],
    [beside, above],
    [exit + next.dx, above],
  ];
}
