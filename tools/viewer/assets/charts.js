// Histograms, and live memory along the schedule.

import { html, svg } from "./dom.js";
import { formatBytes, formatValue } from "./format.js";
import { pathOf } from "./model.js";

export function histogramPath(counts, width, height) {
  const [tallest, step] = [Math.max(...counts), width / counts.length];
  const bar = (count, index) => {
    const size = Math.max((height * count) / tallest, height / 30);
    return count ? `M${index * step} ${height}v${-size}h${step * 0.88}v${size}z` : "";
  };
  return counts.map(bar).join("");
}

export function histogram(summary, role) {
  const bars = svg("path", { class: "bars", d: histogramPath(summary.counts, 280, 64) });
  const ends = [summary.min, summary.max].map((end) => html("span", {}, formatValue(end)));
  return html(
    "figure",
    { class: `histogram ${role}` },
    svg("svg", { viewBox: "0 0 280 64", role: "img", "aria-label": "Histogram" }, bars),
    html("figcaption", {}, ends),
  );
}

export function memoryTimeline({ schedule }, selected, choose) {
  const peak = schedule.reduce((most, { live }) => Math.max(most, live), 0);
  const bar = (index) => `M${index} 100v${(-100 * schedule[index].live) / (peak || 1)}h1V100z`;
  const byRole = Map.groupBy(schedule.keys(), (index) => schedule[index].role);
  const areas = [...byRole].map(([role, indices]) =>
    svg("path", { class: `bars ${role}`, d: indices.map(bar).join("") }),
  );
  const members = new Set(selected?.members);
  const marks = [...schedule.keys()].filter((index) => members.has(schedule[index].node));
  const mark = selected?.children ? (index) => `M${index} 100v-8h1V100z` : bar;
  const cursor = svg("path", { class: "cursor", d: marks.map(mark).join("") });

  const reading = html("span");
  const under = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    const index = Math.floor(((event.clientX - left) / width) * schedule.length);
    return schedule[Math.max(0, Math.min(index, schedule.length - 1))];
  };
  const read = ({ node, live }) => {
    reading.textContent = formatBytes(live) + (node ? ` at ${node.title}  ${pathOf(node)}` : "");
  };
  const attributes = {
    viewBox: `0 0 ${schedule.length} 100`,
    preserveAspectRatio: "none",
    click: (event) => choose(under(event).node),
    pointermove: (event) => read(under(event)),
  };
  const title = html("strong", {}, `Live memory along the schedule: peak ${formatBytes(peak)}`);
  return [html("figcaption", {}, title, reading), svg("svg", attributes, areas, cursor)];
}
