// The tables, lists and links of the panel and the search.

import { button, classes, html } from "./dom.js";
import { formatCount } from "./format.js";
import { nameOf } from "./model.js";

const LISTED = 8;
const MORE_LISTED = 200;
const LONGEST_IN_LINE = 28;

export function section(title, ...contents) {
  return contents.some(Boolean) && html("section", {}, html("h3", {}, title), contents);
}

export function table(rows) {
  const cells = ([name, value]) => [html("dt", {}, name), html("dd", {}, value)];
  const filled = rows.filter(([, value]) => value);
  return filled.length > 0 && html("dl", {}, filled.map(cells));
}

export function remark(text) {
  return text && html("p", { class: "remark" }, text);
}

// The first few entries, with a button that brings more.
export function list(entries, render, count = LISTED) {
  const more = (event) => {
    event.currentTarget.parentElement.replaceWith(list(entries, render, count + MORE_LISTED));
  };
  const left = entries.length - count;
  const rows = entries.slice(0, count).map(render);
  const last = left > 0 && button({ class: "row more", click: more }, `${formatCount(left)} more…`);
  return entries.length > 0 && html("div", { class: "list" }, rows, last);
}

export function row(attributes, label, name, aside) {
  const all = { ...attributes, class: classes("row", attributes.class) };
  const place = classes("name", `${label}${name}`.length > LONGEST_IN_LINE && "below");
  const named = name && html("small", { class: place, title: name }, html("bdi", {}, name));
  return button(all, html("span", {}, label), named, html("small", { title: aside }, aside));
}

export function itemLink(viewer, item, aside) {
  if (item.kind === "constant") {
    return row({ disabled: "" }, Object.fromEntries(item.attributes).value, "", aside);
  }
  const attributes = { class: classes("dot", item.role), click: () => viewer.goTo(item) };
  return row(attributes, item.title, nameOf(item), aside);
}
