// Pieces that several pages share.

import { get, post } from "./api.js";
import { h } from "./dom.js";
import { byName, capital, command, number } from "./format.js";
import { choose, link, refresh } from "./route.js";

export const PAGE = 50;

export const empty = (title, text, example) =>
  h("div.empty", h("h2", title), h("p", text), example && h("code", example));

export const heading = (title, ...beside) => h("div.heading", h("h1", title), beside);

export const panel = (title, beside, ...content) =>
  h("section.panel", { key: title }, h("header", h("h2", title), beside), content);

/** Each state has a shape of its own, in the style sheet, as well as a colour. */
export const state = (name) => h("span.state", { "data-state": name }, capital(name));

export const figure = (label, value, note) =>
  h("div.figure", h("dt", label), h("dd", h("strong", value), h("span", note)));

export const facts = (rows) =>
  h("dl.facts", rows.filter(([, value]) => value).map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))));

/** `parts` are pairs of a class and an amount. The figures must be given in words beside it. */
export const bar = (total, ...parts) =>
  h("span.bar", { "aria-hidden": "true" },
    parts.map(([kind, amount]) => h("i", { class: kind, style: { width: `${total ? (100 * (amount ?? 0)) / total : 0}%` } })));

export function nodeLinks(names, most = 8) {
  const links = names.slice(0, most).map((name, place) => [place > 0 && ", ", h("a", { href: link("nodes", name) }, name)]);
  return names.length > 0 && [links, names.length > most && ` and ${number(names.length - most)} more`];
}

// Filters. Each is a parameter of the address, and `options` are pairs of a value and a label, the default first.

export const tabs = (label, name, params, options) =>
  h("div.tabs", { role: "group", "aria-label": label },
    options.map(([value, text]) =>
      h("button", { "aria-pressed": String((params[name] ?? options[0][0]) === value), onclick: () => choose({ [name]: value }) }, text)));

export const menu = (label, name, params, options) =>
  h("select", { key: name, "aria-label": label, value: params[name] ?? options[0][0], onchange: (event) => choose({ [name]: event.target.value }) },
    options.map(([value, text]) => h("option", { key: value, value }, text)));

export const search = (label, name, params) =>
  h("input", {
    key: name, type: "search", placeholder: label, "aria-label": label, maxlength: 200, value: params[name] ?? "",
    oninput: (event) => choose({ [name]: event.target.value }),
  });

// Tables. A column has a `label` and a `cell`; `sort` names its order, `by` gives a row's place in that, `right` aligns
// it, and a `minor` one gives way on a narrow screen.

export function table(columns, rows, key, order) {
  const kind = (column) => [column.right && "right", column.minor && "minor", column.wide && "wide"].filter(Boolean).join(" ");
  const head = columns.map((column) => {
    const sorted = order && column.sort === order.sort;
    const descending = sorted ? !order.descending : Boolean(column.right);
    const onclick = () => choose({ sort: column.sort, way: descending ? "down" : "up" });
    return h("th", { scope: "col", class: kind(column), "aria-sort": sorted && (order.descending ? "descending" : "ascending") },
      order && column.sort ? h("button", { onclick }, column.label) : column.label);
  });
  const body = rows.map((row) => h("tr", { key: key(row) }, columns.map((column) => h("td", { class: kind(column) }, column.cell(row)))));
  return h("div.scroller", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export const orderOf = (params, sort, way) => ({ sort: params.sort ?? sort, descending: (params.way ?? way) === "down" });

export function sorted(rows, columns, order) {
  const by = columns.find((column) => column.sort === order.sort)?.by ?? (() => 0);
  const compare = (a, b) => (typeof a === "string" ? byName(a, b) : a - b);
  return rows.toSorted((a, b) => compare(by(a), by(b)) * (order.descending ? -1 : 1));
}

/** The place of the first row. It stays within a list that has shrunk. */
export function offsetOf(params, total = 1e9) {
  const page = Math.min(Math.max(1, parseInt(params.page) || 1), Math.max(1, Math.ceil(total / PAGE)));
  return (page - 1) * PAGE;
}

export function pager(offset, total) {
  const page = offset / PAGE + 1;
  const turn = (text, to, possible) =>
    h("button", { "aria-disabled": String(!possible), onclick: () => possible && choose({ page: to }) }, text);
  return total > PAGE && h("div.pager",
    h("span", `${number(offset + 1)}–${number(Math.min(total, offset + PAGE))} of ${number(total)}`),
    turn("Previous", page - 1, page > 1), turn("Next", page + 1, offset + PAGE < total));
}

/** A table of rows that are all at hand. */
export function pagedTable(columns, rows, key, params, order) {
  const offset = offsetOf(params, rows.length);
  return [table(columns, sorted(rows, columns, order).slice(offset, offset + PAGE), key, order), pager(offset, rows.length)];
}

// What only an owner or an administrator gets

/** Gives the view of a button that asks first. */
export function canceller(path, noun, consequence) {
  let error = "";
  const cancel = async (event) => {
    const dialog = event.target.closest("dialog");
    error = await post(`${path}/cancel`).then(() => "", (failure) => failure.message);
    if (!error) dialog.close();
    refresh();
  };
  return (name) => h("div.cancel",
    h("button", { onclick: (event) => event.target.nextElementSibling.showModal() }, `Cancel ${noun}…`),
    h("dialog", { "aria-label": `Cancel this ${noun}?` },
      h("h2", "Cancel ", h("bdi", name), "?"), h("p", consequence), error && h("p.error", { role: "alert" }, error),
      h("div.buttons",
        h("button", { autofocus: true, onclick: (event) => event.target.closest("dialog").close() }, "Keep it"),
        h("button.danger", { onclick: cancel }, `Cancel the ${noun}`))));
}

/** Gives the view of what was run. The environment is fetched only on request, since this may be on a wall. */
export function invocation(path) {
  let environment = null;
  const ontoggle = async (event) => {
    const lines = (found) => Object.entries(found ?? {}).map(([name, value]) => `${name}=${value}`).sort().join("\n");
    const asked = event.target.open && get(path, { environment: true });
    environment = asked && (await asked.then((answer) => lines(answer.environment) || "It is not kept.", (failure) => failure.message));
    refresh();
  };
  return (work) => work.command && panel("Command", null,
    h("pre.command", command(work.command)), h("p.note", "In ", h("bdi", work.folder)),
    h("details", { ontoggle }, h("summary", "Environment"), environment && h("pre.command", environment)));
}
