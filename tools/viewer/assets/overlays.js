// What the colours can show. An overlay with a `total` shades each box by that total.

import { formatBytes, formatFlops, formatSeconds } from "./format.js";

const isTimed = (model) => model.schedule.length > 0;
const hasValues = (model) => model.drawn.some((node) => node.measured?.values?.length);

export const OVERLAYS = {
  change: { label: "Changes", fits: (model) => model.isComparison },
  role: { label: "Role", fits: () => true },
  time: { label: "Time", fits: isTimed, total: "seconds", format: formatSeconds },
  memory: { label: "Live memory", fits: isTimed, total: "live", format: formatBytes },
  values: { label: "Values", fits: hasValues },
  flops: {
    label: "FLOPs",
    fits: (model) => model.root.totals.flops > 0,
    total: "flops",
    format: formatFlops,
  },
  bytes: {
    label: "Bytes",
    fits: (model) => model.root.totals.bytes > 0,
    total: "bytes",
    format: formatBytes,
  },
};
