// What the panel says of the plan's generated kernels.

import { html } from "./dom.js";
import { formatCount, formatSeconds } from "./format.js";
import { itemLink, list, remark, row, section, table } from "./lists.js";

const LISTED_MEMBERS = 10;

export function kernelList(viewer, nodes) {
  const numbers = new Set(nodes.flatMap((node) => node.kernels ?? []));
  const kernels = viewer.kernels.filter((kernel) => numbers.has(kernel.number));
  const link = (kernel) => {
    const label = `K${kernel.number} ${kernel.title}`;
    const time = kernel.seconds ? formatSeconds(kernel.seconds) : "";
    const place = scopesOf(viewer.model.membersOf(kernel))[0];
    return row({ click: () => viewer.showKernel(kernel) }, label, place, time);
  };
  const slowestFirst = kernels.toSorted((a, b) => b.seconds - a.seconds);
  const title = `${formatCount(kernels.length)} kernel${kernels.length === 1 ? "" : "s"}`;
  return section(title, list(slowestFirst, link));
}

export function kernelPanel(viewer, kernel) {
  const members = viewer.model.membersOf(kernel);
  const link = (node) => itemLink(viewer, node, node.types.join(", "));
  return [
    html("h2", {}, `Kernel ${kernel.number}`),
    remark(kernel.title),
    table([
      ["Layers", scopesOf(members).join(", ")],
      ["Time", kernel.seconds && formatSeconds(kernel.seconds)],
    ]),
    section("Members", list(members, link, LISTED_MEMBERS)),
    section("Generated source", html("pre", { tabindex: 0 }, viewer.sources[kernel.source])),
  ];
}

// Of the costliest nodes first.
function scopesOf(nodes) {
  const ranked = nodes.toSorted((a, b) => b.totals.flops - a.totals.flops);
  return [...new Set(ranked.map((node) => node.scope ?? node.nodeName).filter(Boolean))];
}
