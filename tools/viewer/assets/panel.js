// The side panel: the selected node or block, or else the step as a whole.

import { histogram } from "./charts.js";
import { button, html } from "./dom.js";
import {
  formatBytes,
  formatCount,
  formatFlops,
  formatSeconds,
  formatShare,
  formatValue,
} from "./format.js";
import { kernelList, kernelPanel } from "./kernels.js";
import { KEY_HELP } from "./keys.js";
import { itemLink, list, remark, row, section, table } from "./lists.js";
import { CHANGES, pathOf, ROLES } from "./model.js";
import { OVERLAYS } from "./overlays.js";
import { searchFor } from "./search.js";

export function panelContents(viewer) {
  const item = viewer.selected;
  if (viewer.kernel) return kernelPanel(viewer, viewer.kernel);
  if (!item) return stepPanel(viewer);
  return [
    html("h2", {}, item.op ?? item.name),
    html("p", { class: "where" }, roleChip(item), pathOf(item)),
    actions(viewer, item),
    item.children ? blockSections(viewer, item) : nodeSections(viewer, item),
  ];
}

function stepPanel(viewer) {
  const { name, notes } = viewer.steps[viewer.step];
  const keys = KEY_HELP.map(([key, meaning]) => [html("kbd", {}, key), meaning]);
  return [
    html("h2", {}, name),
    notes.map(remark),
    blockSections(viewer, viewer.model.root),
    section("Keys", table(keys)),
  ];
}

function roleChip({ role }) {
  return role && html("span", { class: `chip ${role}` }, role);
}

function actions(viewer, item) {
  const target = viewer.counterpart;
  const isolate = (label, direction) => {
    const isOn = viewer.isolation?.item === item && viewer.isolation.direction === direction;
    return button({ "aria-pressed": isOn, click: () => viewer.isolate(item, direction) }, label);
  };
  return html(
    "div",
    { class: "actions" },
    target &&
      button({ class: "primary", click: () => viewer.goToCounterpart() }, `Go to ${target.role}`),
    item.children &&
      viewer.picture.placed.has(item) &&
      button(
        { class: "primary", click: () => viewer.toggle(item) },
        viewer.isOpen(item) ? "Close" : "Open",
      ),
    isolate("Ancestors", "producers"),
    isolate("Descendants", "readers"),
    button({ click: () => viewer.hide(item) }, "Hide"),
  );
}

function typeOf({ types }) {
  return types.map((type) => type || "unknown").join(", ");
}

function nodeSections(viewer, node) {
  const facts = [
    ["Node", node.nodeName],
    [node.nodeName ? "Gives" : "Name", node.name],
    ["Layer", node.layer],
    ["Part of", node.call?.toLowerCase() !== node.op.toLowerCase() && node.call],
    ["Type", typeOf(node)],
    ["Source", !node.nodeName && node.source],
    ["Scope", node.scope],
    ["Region", node.region],
    ["Change", node.change],
    ...costs(viewer.model, node),
  ];
  const differences = (node.differences ?? []).map(([what, was, now]) => [
    what,
    [html("del", {}, was), " ", html("ins", {}, now)],
  ]);
  const relatives = Map.groupBy(viewer.model.relatives(node), (relative) => relative.role);
  return [
    table(facts),
    assumption(viewer.model),
    section("What changed", table(differences)),
    section("Attributes", table(node.attributes ?? [])),
    (node.measured?.values ?? []).map((summary) => valuesSection(summary, node.role)),
    kernelList(viewer, [node]),
    section(
      "Reads",
      list(node.operands, (operand) => itemLink(viewer, operand.node, operand.type)),
    ),
    section(
      "Read by",
      list(node.readers, (reader) => itemLink(viewer, reader, typeOf(reader))),
    ),
    [...relatives].map(([role, nodes]) =>
      section(
        `Its ${role} nodes`,
        list(nodes, (each) => itemLink(viewer, each, typeOf(each))),
      ),
    ),
  ];
}

function blockSections(viewer, block) {
  const { totals, members } = block;
  const ops = members.filter((node) => node.kind === "op" && node.change !== "removed");
  const byRole = Map.groupBy(ops, (node) => node.role);
  const counted = (role) => `${formatCount(byRole.get(role).length)} ${role}`;
  const roles = ROLES.filter((role) => byRole.has(role)).map(counted);
  const byOp = [...Map.groupBy(ops, (node) => node.op)].sort((a, b) => b[1].length - a[1].length);
  const faults = block.parent ? [] : viewer.model.faults();
  const changed = (change) => members.filter((node) => node.change === change);
  const located = (node) =>
    itemLink(viewer, node, node.differences?.map(([what]) => what).join(", "));
  const opRow = ([op, nodes]) =>
    row({ click: () => searchFor(op) }, op, "", formatCount(nodes.length));
  const fault = ([label, node]) => itemLink(viewer, node, label);
  return [
    block.parent && block.lines?.map(remark),
    table([["Ops", roles.join(", ")], ...costs(viewer.model, block)]),
    assumption(viewer.model),
    CHANGES.map((change) =>
      section(`${formatCount(totals[change] ?? 0)} ${change}`, list(changed(change), located)),
    ),
    section("Faults", list(faults, fault)),
    viewer.model.isPlan && kernelList(viewer, members),
    largest(viewer, ops),
    section("By op", list(byOp, opRow)),
  ];
}

// The nodes that weigh most in the present overlay, or else the slowest or the costliest.
function largest(viewer, nodes) {
  const shown = OVERLAYS[viewer.overlay];
  const usual = OVERLAYS.time.fits(viewer.model) ? OVERLAYS.time : OVERLAYS.flops;
  const { label, total, format } = shown.total ? shown : usual;
  const ranked = nodes.filter((node) => node.totals[total]);
  ranked.sort((a, b) => b.totals[total] - a.totals[total]);
  const link = (node) => itemLink(viewer, node, format(node.totals[total]));
  return section(`${label} by node`, list(ranked, link));
}

function costs(model, { totals, children }) {
  const share = (name, format) => {
    const [part, whole] = [totals[name], model.root.totals[name]];
    return part && format(part) + (part < whole ? ` (${formatShare(part, whole)})` : "");
  };
  const bytes = (amount, suffix = "") => amount && formatBytes(amount) + suffix;
  return [
    ["FLOPs", share("flops", formatFlops)],
    ["Bytes", bytes(totals.bytes, children ? " in inputs and results" : "")],
    [children ? "Parameters" : "Bytes", bytes(totals.parameterBytes)],
    [children ? "Other state" : "Bytes", bytes(totals.stateBytes)],
    ["Time", share("seconds", formatSeconds)],
    [children ? "Peak memory" : "Live memory", bytes(totals.live)],
  ];
}

function assumption({ assumed }) {
  const sizes = Object.entries(assumed).map(([name, size]) => `${name}=${size}`);
  return sizes.length > 0 && remark(`Counted with ${sizes.join(", ")}.`);
}

function valuesSection(summary, role) {
  const part = (count) => count && `${formatCount(count)} (${formatShare(count, summary.size)})`;
  const varies = summary.min < summary.max;
  const isUniform = summary.counts && !varies;
  const facts = [
    ["NaN", part(summary.nan)],
    [summary.overflow ? "Became infinite" : "Infinite", part(summary.inf)],
    ["Value", isUniform && String(Number(summary.min.toPrecision(6)))],
    ["Mean", varies && `${formatValue(summary.mean)} ± ${formatValue(summary.deviation)}`],
    ["Zeros", part(summary.zeros)],
  ];
  return section("Values", varies && histogram(summary, role), table(facts));
}
