// Search by name, op, scope, role, type or source line. Every word must match.

import { byId, html, setChildren } from "./dom.js";
import { formatCount } from "./format.js";
import { pathOf } from "./model.js";
import { itemLink } from "./panel.js";

const MOST_RESULTS = 50;

function searchItems(model, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return [];
  const ranks = [[], [], []];
  for (const item of [...model.blocks.slice(1), ...model.drawn]) {
    const own = [item.op, item.name].filter(Boolean).map((text) => text.toLowerCase());
    const around = [item.scope ?? pathOf(item), item.role, item.region, item.source, item.types];
    item.searchText ??= [...own, ...around].join("\n").toLowerCase();
    if (words.every((word) => item.searchText.includes(word))) {
      const isExact = words.some((word) => own.includes(word));
      const isOwn = words.some((word) => own.some((text) => text.includes(word)));
      ranks[isExact ? 0 : isOwn ? 1 : 2].push(item);
    }
  }
  return ranks.flat();
}

export function listenToSearch(viewer) {
  const [field, results] = [byId("search"), byId("results")];
  let active = 0;

  const rows = () => [...results.querySelectorAll("button")];
  const activate = (index) => {
    const all = rows();
    all[active]?.classList.remove("active");
    active = (index + all.length) % (all.length || 1);
    all[active]?.classList.add("active");
    all[active]?.scrollIntoView({ block: "nearest" });
  };
  const update = () => {
    const found = searchItems(viewer.model, field.value);
    const count = found.length ? `${formatCount(found.length)} found` : "Nothing found";
    const link = (item) => itemLink(viewer, item, pathOf(item));
    setChildren(results, html("p", {}, count), found.slice(0, MOST_RESULTS).map(link));
    results.hidden = !field.value.trim();
    viewer.markFound(found);
    activate(0);
  };
  const leave = () => byId("canvas").focus();

  field.addEventListener("input", update);
  field.addEventListener("focus", update);
  field.addEventListener("blur", () => {
    results.hidden = true;
    viewer.markFound([]);
  });
  results.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus
  results.addEventListener("click", leave);
  field.addEventListener("keydown", (event) => {
    const action = {
      ArrowDown: () => activate(active + 1),
      ArrowUp: () => activate(active - 1),
      Enter: () => rows()[active]?.click(),
      Escape: () => {
        field.value = "";
        leave();
      },
    }[event.key];
    if (action && !event.isComposing) {
      event.preventDefault();
      action();
    }
  });
}
