// Spend by day, and each budget against its cap.

import { list } from "./api.js";
import { html, svg } from "./dom.js";
import { count, dollars, sum, word } from "./format.js";
import { card, empty, meter, runLink, table, tile, when } from "./parts.js";

const DAY_MS = 86_400_000;
const DAYS = 31;
const COLOURS = 6;
const UNITS = { usdMicros: dollars, tokens: (tokens) => `${count(tokens)} tokens` };
const dayName = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

const total = (entries, unit) => sum(entries, (entry) => entry.spent?.[unit]);

/** The last `length` UTC days, oldest first, with no gaps. */
export function spendByDay(entries, length = DAYS) {
  const byDay = Map.groupBy(entries, (entry) => Date.parse(entry.dayTime));
  const today = Date.now() - (Date.now() % DAY_MS);
  return Array.from({ length }, (_, index) => {
    const time = today - (length - 1 - index) * DAY_MS;
    const own = byDay.get(time) ?? [];
    return { time, entries: own, usdMicros: total(own, "usdMicros"), tokens: total(own, "tokens") };
  });
}

export async function spendPage() {
  const [entries, budgets] = await Promise.all([list("ListSpend", "days"), list("ListBudgets", "budgets")]);
  const days = spendByDay(entries);
  const period = (label, length) => {
    const own = days.slice(-length).flatMap((day) => day.entries);
    return tile(label, dollars(total(own, "usdMicros")), UNITS.tokens(total(own, "tokens")));
  };
  const caps = budgets.flatMap((budget) =>
    Object.keys(budget.limit ?? {}).map((unit) => budgetRow(budget, unit, entries)),
  );
  const content = [
    html("div.tiles", period("Today (UTC)", 1), period("Last 7 days", 7), period(`Last ${DAYS} days`, DAYS)),
    card("By day and provider", entries.length ? chart(days) : empty("Nothing has been spent.")),
    card(
      "Budgets",
      caps.length
        ? table(["Covers", "Spent and reserved", "Each period against the cap", "Resets"], caps)
        : empty("There are none. Add one with ", html("code", "remuda budget set")),
    ),
  ];
  return { title: "Spend", content };
}

function chart(days) {
  // With no prices there are still tokens.
  const unit = days.some((day) => day.usdMicros > 0) ? "usdMicros" : "tokens";
  const providers = [...new Set(days.flatMap((day) => day.entries.map((entry) => entry.provider)))].sort();
  const top = roundUp(Math.max(1, ...days.map((day) => day[unit])));
  const colour = (provider) => `series-${providers.indexOf(provider) % COLOURS}`;
  const stack = (day, index) => {
    let stacked = 0;
    return providers.map((provider) => {
      const amount = total(day.entries.filter((entry) => entry.provider === provider), unit);
      stacked += amount;
      const label = `${dayName.format(day.time)} · ${provider} · ${UNITS[unit](amount)}`;
      return amount > 0 && column(colour(provider), index, stacked / top, amount / top, label);
    });
  };
  const levels = [1, 0.5, 0];
  return [
    html(
      "div.chart",
      html("div.scale", levels.map((level) => html("span", UNITS[unit](level * top)))),
      svg("svg", { height: 180 }, levels.map((level) => rule("grid", level)), days.map(stack)),
      html("span"),
      html("div.axis", [0, 10, 20, 30].map((index) => html("span", dayName.format(days[index].time)))),
    ),
    html("div.row", providers.map((provider) => html(`span.legend.${colour(provider)}`, provider))),
  ];
}

/** Up to 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

const percent = (share) => `${100 * share}%`;
const rule = (kind, level) => svg(`line.${kind}`, { x2: "100%", y1: percent(1 - level), y2: percent(1 - level) });

function column(colour, index, top, height, label) {
  const place = { x: percent((index + 0.15) / DAYS), y: percent(1 - top), width: percent(0.7 / DAYS) };
  return svg(`rect.${colour}`, { ...place, height: percent(height) }, svg("title", label));
}

function budgetRow({ scope = {}, limit, spent = {}, reserved = {}, resetTime }, unit, entries) {
  const [cap, used, held] = [limit, spent, reserved].map((amount) => Number(amount[unit] ?? 0));
  const covers = scope.runId
    ? html("a.name", { href: runLink(scope.runId, scope.stepId) }, `run ${scope.runId} ${scope.stepId ?? ""}`)
    : html("span.name", [scope.project, scope.provider].filter(Boolean).join(" · ") || "The whole fleet");
  const colour = used >= cap ? "bad" : used >= 0.8 * cap ? "warn" : "good";
  return [
    [covers, html("div.quiet.small", resetTime ? `each ${word(scope.period)}` : "in total")],
    [meter(cap, [colour, used], ["idle", held]), html("div.small", `${UNITS[unit](used)} of ${UNITS[unit](cap)}`)],
    !scope.runId && history(scope, unit, cap, used, entries),
    resetTime ? when(resetTime) : html("span.quiet", "never"),
  ];
}

/** What the budget stood at by the end of each day, under a line for its cap. */
function history({ project, provider, period }, unit, cap, used, entries) {
  const covered = (entry) => (!project || entry.project === project) && (!provider || entry.provider === provider);
  const days = spendByDay(entries.filter(covered));
  const startsPeriod = {
    day: () => true,
    week: (date) => date.getUTCDay() === 1,
    month: (date) => date.getUTCDate() === 1,
  }[word(period)];
  let level = startsPeriod ? 0 : Math.max(0, used - sum(days, (day) => day[unit]));
  const levels = days.map((day) => (level = day[unit] + (startsPeriod?.(new Date(day.time)) ? 0 : level)));
  const top = Math.max(1, cap, ...levels);
  const columns = levels.map((amount, index) => {
    const label = `${dayName.format(days[index].time)} · ${UNITS[unit](amount)}`;
    return column(amount >= cap ? "bad" : "active", index, amount / top, amount / top, label);
  });
  return svg("svg.history", { height: 32 }, rule("grid", 0), columns, rule("cap", cap / top));
}
