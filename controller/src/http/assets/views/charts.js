// Columns of spend by day.

import { html, svg } from "../dom.js";
import { cost, dayName, IN_UNIT, tokens } from "../format.js";
import { table } from "../parts.js";

const SHIPPED = ["claude", "codex", "gemini", "opencode", "copilot", "pi"];
const OTHER_COLOURS = 6;

/** @param {string} provider Its colour depends on its name alone, so that it never changes. */
export function colourOf(provider) {
  if (SHIPPED.includes(provider)) return `series-${SHIPPED.indexOf(provider)}`;
  const hash = [...provider].reduce((sum, character) => (sum * 31 + character.charCodeAt(0)) % 9973, 0);
  return `series-${SHIPPED.length + (hash % OTHER_COLOURS)}`;
}

/** @param {number} share */
const percent = (share) => `${100 * share}%`;

/** @type {(kind: string, level: number) => SVGElement} */
const rule = (kind, level) => svg(`line.${kind}`, { x2: "100%", y1: percent(1 - level), y2: percent(1 - level) });

/**
 * @param {string} colour
 * @param {{ day: number, days: number, top: number, height: number }} place `top` and `height` are shares.
 * @param {string} label
 */
function column(colour, { day, days, top, height }, label) {
  const place = { x: percent((day + 0.15) / days), y: percent(1 - top), width: percent(0.7 / days) };
  return svg(`rect.${colour}`, { ...place, height: percent(height) }, svg("title", label));
}

/** @param {number} value The result is the next 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}

/** @param {Spend} spend */
export function spendChart({ days, providers, total }) {
  // With no prices there are still tokens.
  const unit = Number(total.spent.usdMicros) > 0 ? "usdMicros" : "tokens";
  const scale = roundUp(Math.max(1, ...days.map((day) => Number(day.total.spent[unit]))));
  const byName = (/** @type {SpendTotal[]} */ totals) => totals.toSorted((a, b) => a.name.localeCompare(b.name));
  const stacks = days.map(({ dayTime, providers }, day) => {
    let top = 0;
    return byName(providers).map(({ name, spent }) => {
      const height = Number(spent[unit]) / scale;
      top += height;
      const label = `${dayName(dayTime)} · ${name} · ${IN_UNIT[unit](spent[unit])}`;
      return column(colourOf(name), { day, days: days.length, top, height }, label);
    });
  });
  const levels = [1, 0.5, 0];
  const marked = days.filter((_, day) => day % 10 === 0);
  return [
    html(
      "div.chart",
      { "aria-hidden": "true" },
      html(
        "div.scale",
        levels.map((level) => html("span", IN_UNIT[unit](level * scale))),
      ),
      svg(
        "svg",
        { height: 180 },
        levels.map((level) => rule("grid", level)),
        stacks,
      ),
      html("span"),
      html(
        "div.axis",
        marked.map((day) => html("span", dayName(day.dayTime))),
      ),
    ),
    html(
      "div.row",
      byName(providers).map(({ name }) => html(`span.legend.${colourOf(name)}`, name)),
    ),
    html("details", html("summary", "The same as a table"), dayTable(days)),
  ];
}

/** @param {SpendOfDay[]} days */
function dayTable(days) {
  const rows = days
    .filter((day) => day.providers.length > 0)
    .map(({ dayTime, total, providers }) => {
      const parts = providers.map((provider) => `${provider.name} ${cost(provider)}`).join(", ");
      return { key: dayTime, cells: [dayName(dayTime), cost(total), tokens(total.spent.tokens), parts] };
    });
  return table(["Day", "Cost", "Tokens", "By provider"], rows.reverse());
}

/**
 * What a budget stood at by the end of each day, under a line for its cap.
 * @param {Budget["history"]} history
 * @param {keyof Amount} unit
 * @param {number} cap
 */
export function historyChart(history, unit, cap) {
  const amounts = history.map((day) => Number(day.spent[unit]));
  const scale = Math.max(1, cap, ...amounts);
  const labels = history.map((day) => `${dayName(day.dayTime)} · ${IN_UNIT[unit](day.spent[unit])}`);
  const columns = amounts.map((amount, day) => {
    const place = { day, days: history.length, top: amount / scale, height: amount / scale };
    return column(amount >= cap ? "bad" : "active", place, labels[day]);
  });
  const asText = labels.filter((_, day) => amounts[day] > 0).join("; ") || "Nothing was spent";
  return svg(
    "svg.history",
    { height: 32, role: "img", "aria-label": asText },
    rule("grid", 0),
    columns,
    rule("cap", cap / scale),
  );
}
