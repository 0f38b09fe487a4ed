// Pieces that several pages share.

import { parameter, withParameters } from "./address.js";
import { html, svg } from "./dom.js";
import { moment, plain, relative, tone } from "./format.js";

/** @type {[RegExp, string][]} The controller's advice names commands. These have a place on the page. */
const CONTROLS = [
  [/^remuda approve\b/, "Approve"],
  [/^remuda answer\b/, "Answer"],
  [/^remuda retry\b/, "Retry"],
  [/^remuda skip\b/, "Skip"],
  [/^remuda resume\b/, "Resume"],
  [/^remuda (logs|report)\b/, "Activity"],
  [/^remuda budget set\b/, "Raise"],
  [/^remuda (nodes|accounts)$/, "Fleet"],
];

/** @param {string} state In words. */
export const badge = (state) => html(`span.badge.${tone(state)}`, state);
/** @param {string} label */
export const chip = (label) => html("span.chip", label);
/** @param {string} time */
export const when = (time) => html("time", { datetime: time, title: moment(time) }, relative(time));
/** @param {Child[]} message */
export const empty = (...message) => html("p.empty", message);
/** @type {(title: string, ...content: Child[]) => HTMLElement} */
export const card = (title, ...content) => html("section.card", { key: title }, html("h2", title), content);

/** One of the controller's messages as a sentence, with whatever it quotes in backticks as code. */
export function prose(message = "") {
  const pieces = message.replace(/^[a-z]/, (first) => first.toUpperCase()).split(/`([^`]+)`/);
  return pieces.map((piece, index) => {
    if (index % 2 === 0) return piece;
    const control = CONTROLS.find(([command]) => command.test(piece));
    return control ? html("b", control[1]) : html("code", piece);
  });
}

/** @type {(label: string, value: Child, note: Child) => HTMLElement} */
export function tile(label, value, note) {
  return html("div.tile", html("span.quiet", label), html("strong", value), html("span.quiet", note));
}

/**
 * On a narrow screen each row becomes a block, whose cells after the first are labelled with their headings.
 * @param {string[]} headings The last may be "Actions", which is not shown.
 * @param {{ key: string, cells: Child[] }[]} rows
 */
export function table(headings, rows) {
  const isActions = (/** @type {number} */ column) => headings[column] === "Actions";
  const head = headings.map((heading, column) =>
    html("th", { scope: "col" }, isActions(column) ? html("span.unseen", heading) : heading),
  );
  /** @type {(content: Child, column: number) => HTMLElement} */
  const cell = (content, column) =>
    html("td", { "data-label": column > 0 && !isActions(column) && headings[column] }, content);
  const body = rows.map(({ key, cells }) => html("tr", { key }, cells.map(cell)));
  return html("table", html("thead", html("tr", head)), html("tbody", body));
}

/**
 * A box that scrolls, and that the keyboard can reach for that.
 * @param {string} selector
 * @param {string} label
 * @param {Child[]} content
 */
export function scrolling(selector, label, ...content) {
  return html(selector, { key: label, role: "group", "aria-label": label, tabindex: 0 }, content);
}

/** @type {(label: string, text: string) => HTMLElement} Text as it was written, from its start. */
export const passage = (label, text) => scrolling("div.passage", label, plain(text).trim());

/** @type {(label: string, text: string) => HTMLElement} A program's output, which opens at its end. */
export const output = (label, text) => scrolling("div.output.from-end", label, html("pre", plain(text).trimEnd()));

/**
 * A bar that repeats what the text beside it says.
 * @param {number} total
 * @param {[string, number][]} segments Each one's tone and amount.
 */
export function meter(total, ...segments) {
  let used = 0;
  const bars = segments.map(([colour, amount]) => {
    const share = Math.min(100 - used, total > 0 ? (100 * amount) / total : 0);
    used += share;
    return svg(`rect.${colour}`, { x: `${used - share}%`, width: `${share}%`, height: "100%" });
  });
  return svg("svg.meter", { "aria-hidden": "true" }, bars);
}

/** @type {(failure: Failure, ...subject: Child[]) => HTMLElement} */
export function failure({ summary, hint, resetTime }, ...subject) {
  const lifts = resetTime && html("p", "The vendor says that it lifts ", when(resetTime), ".");
  return html("div.failure", subject, html("strong", prose(summary)), hint && html("p", prose(hint)), lifts);
}

/** @param {Check} check */
export const checkName = ({ command, file }) => html("code", command ?? `${file} exists`);

/**
 * A search box and menus, whose values are kept in the address.
 * @param {string} searchLabel
 * @param {{ name: string, label: string, choices: [string, string][] }[]} menus Each choice is a value and its text.
 */
export function filters(searchLabel, menus) {
  /** @param {Event} event */
  const apply = (event) => {
    event.preventDefault();
    const values = [...new FormData(/** @type {HTMLFormElement} */ (event.currentTarget))];
    const changes = Object.fromEntries(values.map(([name, value]) => [name, String(value).trim()]));
    location.hash = withParameters({ ...changes, page: "" });
  };
  const search = {
    type: "search",
    name: "q",
    value: parameter("q"),
    placeholder: searchLabel,
    "aria-label": searchLabel,
  };
  const selects = menus.map(({ name, label, choices }) => {
    const options = choices.map(([value, text]) =>
      html("option", { key: value, value, selected: value === parameter(name) && "" }, text),
    );
    return html("select", { key: name, name, "aria-label": label }, options);
  });
  const controls = [html("input", search), html("button", "Search"), selects];
  return html("form.row.filters", { role: "search", onsubmit: apply, onchange: apply }, controls);
}

/** @param {[string, string | false][]} links Each one's text, and its `page` parameter if it leads anywhere. */
export function pager(...links) {
  const shown = links.map(
    ([text, page]) => page !== false && html("a", { key: text, href: withParameters({ page }) }, text),
  );
  return shown.some(Boolean) && html("div.pager", shown);
}
