// What the colours can show. An overlay with a `total` shades each box by that total.

import { formatBytes, formatFlops, formatSeconds } from "./format.js";

const isMeasured = (model) => model.isMeasured;

export const OVERLAYS = {
  change: { label: "Changes", fits: (model) => model.isComparison },
  role: { label: "Role", fits: () => true },
  time: { label: "Time", fits: isMeasured, total: "seconds", format: formatSeconds },
  memory: { label: "Live memory", fits: isMeasured, total: "live", format: formatBytes },
  values: { label: "Values", fits: isMeasured },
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
