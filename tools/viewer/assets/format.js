// Numbers as people read them.

function scaled(value, base, units) {
  const power = Math.floor(Math.log(Math.max(value, 1)) / Math.log(base) + 1e-9);
  const index = Math.min(power, units.length - 1);
  const amount = value / base ** index;
  return `${amount >= 100 ? Math.round(amount) : Number(amount.toPrecision(3))} ${units[index]}`;
}

export const formatBytes = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

export const formatFlops = (count) =>
  scaled(count, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);

export const formatSeconds = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);

export const formatCount = (count) => count.toLocaleString("en");

export function formatShare(part, whole) {
  const percent = (100 * part) / whole;
  return percent < 0.1 ? "under 0.1%" : `${Number(percent.toFixed(1))}%`;
}

export function formatValue(value) {
  const size = Math.abs(value);
  const isOrdinary = size === 0 || (size >= 1e-3 && size < 1e5);
  return isOrdinary ? String(Number(value.toPrecision(3))) : value.toExponential(1);
}
