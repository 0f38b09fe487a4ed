// Pieces that several pages share.

import { html, svg } from "./dom.js";
import { moment, relative, tone, word } from "./format.js";

export const runLink = (run, step) => `#/runs/${[run, step].filter(Boolean).map(encodeURIComponent).join("/")}`;
export const badge = (state) => html(`span.badge.${tone(state)}`, word(state));
export const chip = (label) => html("span.chip", label);
export const when = (time) => html("time", { datetime: time, title: moment(time) }, relative(time));
export const empty = (...message) => html("p.empty", message);
export const card = (title, ...content) => html("section.card", html("h2", title), content);

/** One of the controller's messages as a sentence, with whatever it quotes in backticks as code. */
export function prose(message = "") {
  const pieces = message.replace(/^[a-z]/, (first) => first.toUpperCase()).split(/`([^`]+)`/);
  return pieces.map((piece, index) => (index % 2 ? html("code", piece) : piece));
}

export function tile(label, value, note) {
  return html("div.tile", html("span.quiet", label), html("strong", value), html("span.quiet", note));
}

export function table(headings, rows) {
  const head = html("thead", html("tr", headings.map((heading) => html("th", { scope: "col" }, heading))));
  const body = html("tbody", rows.map((cells) => html("tr", cells.map((cell) => html("td", cell)))));
  return html("div.scroll", html("table", head, body));
}

/** A bar of `[tone, amount]` segments out of `total`. */
export function meter(total, ...segments) {
  let used = 0;
  const bars = segments.map(([colour, amount]) => {
    const share = Math.min(100 - used, total > 0 ? (100 * amount) / total : 0);
    used += share;
    return svg(`rect.${colour}`, { x: `${used - share}%`, width: `${share}%`, height: "100%" });
  });
  return svg("svg.meter", { role: "img", "aria-label": `${Math.round(used)}%` }, bars);
}

/** A button that asks the app to make one call. `question` is put to the user first. */
export function action(label, method, request, { primary, question } = {}) {
  const detail = { method, request, question };
  const onclick = () => dispatchEvent(new CustomEvent("action", { detail }));
  return html(primary ? "button.primary" : "button", { onclick, "data-call": method }, label);
}

export function failure({ summary, hint, resetTime }, ...subject) {
  const lifts = resetTime && html("span.quiet", " Lifts ", when(resetTime), ".");
  return html("div.failure", subject, html("strong", prose(summary)), hint && html("p", prose(hint)), lifts);
}
