// Search by name, op, attribute, scope, role, type or source line.

import { byId, html, setChildren } from "./dom.js";
import { formatCount } from "./format.js";
import { itemLink } from "./lists.js";
import { pathOf } from "./model.js";

const ROWS_AT_ONCE = 500;

// So that `dilations 4` finds `dilations = [4, 4]`.
const plain = (text) =>
  text
    .toLowerCase()
    .replace(/[ =()[\],]+/g, " ")
    .trim();

const namesOf = (item) => [item.op, item.call, item.nodeName, item.name].filter(Boolean).map(plain);

function textOf(item) {
  const constants = (item.producers ?? []).filter((node) => node.kind === "constant");
  const attributes = [item, ...constants].flatMap((each) => each.attributes ?? []);
  const fields = [item.scope ?? pathOf(item), item.layer, item.role, item.region, item.source];
  const all = [...fields, ...(item.types ?? []), ...attributes.map((pair) => pair.join(" "))];
  return [...namesOf(item), ...all.filter(Boolean).map(plain)].join("\n");
}

// The items that have the words in a row, or if there is none, those that have them anywhere.
function searchItems(model, query) {
  const phrase = plain(query);
  const words = phrase.split(" ").filter(Boolean);
  if (!words.length) return [];
  const matching = [...model.blocks.slice(1), ...model.drawn].filter((item) => {
    item.searchText ??= textOf(item);
    return words.every((word) => item.searchText.includes(word));
  });
  const inRow = matching.filter((item) => item.searchText.includes(phrase));
  const ranks = [[], [], []];
  for (const item of inRow.length ? inRow : matching) {
    const names = namesOf(item);
    const isExact = words.some((word) => names.includes(word));
    const isOwn = words.some((word) => names.some((name) => name.includes(word)));
    ranks[isExact ? 0 : isOwn ? 1 : 2].push(item);
  }
  return ranks.flat();
}

export function searchFor(query) {
  byId("search").value = query;
  byId("search").focus();
}

export function listenToSearch(viewer) {
  const [field, results] = [byId("search"), byId("results")];
  let [found, active] = [[], 0];

  const rows = () => results.querySelectorAll("button");
  // Thousands of rows would make typing slow, so the rest come as they are reached.
  const extend = (wanted) => {
    const link = (item) => itemLink(viewer, item, item.layer ?? item.types?.join(", "));
    results.append(...found.slice(rows().length, wanted + ROWS_AT_ONCE).map(link));
  };
  const activate = (index) => {
    rows()[active]?.classList.remove("active");
    active = (index + found.length) % (found.length || 1);
    extend(active);
    rows()[active]?.classList.add("active");
    rows()[active]?.scrollIntoView({ block: "nearest" });
  };
  const update = () => {
    found = searchItems(viewer.model, field.value);
    const count = found.length ? `${formatCount(found.length)} found` : "Nothing found";
    setChildren(results, html("p", {}, count)).hidden = !field.value.trim();
    viewer.markFound(found);
    activate(0);
  };

  field.addEventListener("input", update);
  field.addEventListener("focus", update);
  field.addEventListener("blur", () => {
    results.hidden = true;
    viewer.markFound([]);
  });
  results.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus
  results.addEventListener("scroll", () => {
    const isNearEnd = results.scrollHeight - results.scrollTop < 3 * results.clientHeight;
    if (isNearEnd) extend(rows().length);
  });
  field.addEventListener("keydown", (event) => {
    const action = {
      ArrowDown: () => activate(active + 1),
      ArrowUp: () => activate(active - 1),
      Enter: () => rows()[active]?.click(),
      Escape: () => {
        field.value = "";
        byId("canvas").focus();
      },
    }[event.key];
    if (action && !event.isComposing) {
      event.preventDefault();
      action();
    }
  });
}
