// What has been spent, and each budget against its cap.

import { parameter, withParameters } from "../address.js";
import { allPages, call } from "../api.js";
import { html } from "../dom.js";
import { cost, dollars, plural, tokens } from "../format.js";
import { card, empty, table, tile } from "../parts.js";
import { budgetTable } from "../views/budgets.js";
import { spendChart } from "../views/charts.js";

/** By the number of days. */
const PERIODS = new Map([
  ["1", "Today (UTC)"],
  ["7", "Last 7 days"],
  ["31", "Last 31 days"],
]);

/** @returns {Page} */
export function spendPage() {
  /** @type {Spend[]} For each of `PERIODS`. */
  let periods;
  /** @type {Budget[]} */
  let budgets;
  return {
    async load() {
      const sums = Promise.all([...PERIODS.keys()].map((days) => call("SummarizeSpend", { days: Number(days) })));
      const [pages, summed] = await Promise.all([allPages("ListBudgets", { detailed: true }), sums]);
      budgets = pages.flatMap((page) => page.budgets);
      periods = summed;
    },
    view() {
      const month = periods[periods.length - 1];
      const chosen = periods[[...PERIODS.keys()].indexOf(parameter("days"))] ?? month;
      const tiles = [...PERIODS.values()].map((label, index) =>
        tile(label, cost(periods[index].total), tokens(periods[index].total.spent.tokens)),
      );
      const noBudget = empty("There are none. Add one with ", html("code", "remuda budget set"));
      const content = [
        html("h1.unseen", "Spend"),
        html("div.tiles", tiles),
        card("Budgets", budgets.length > 0 ? budgetTable(budgets) : noBudget),
        card("By day", month.providers.length > 0 ? spendChart(month) : empty("Nothing has been spent.")),
        month.providers.length > 0 && card("Totals", periodLinks(chosen), totals(chosen)),
      ];
      return { title: "Spend", content };
    },
  };
}

/** @param {Spend} chosen */
function periodLinks(chosen) {
  const links = [...PERIODS].map(([days, label]) =>
    html("a", { href: withParameters({ days }), "aria-current": Number(days) === chosen.days.length && "true" }, label),
  );
  return html("div.row.choices", links);
}

/** @param {Spend} spend */
function totals({ providers, models, projects, caps }) {
  /** @type {(heading: string, sums: SpendTotal[], note?: (name: string) => Child) => HTMLElement} */
  const breakdown = (heading, sums, note) => {
    const rows = sums.map((sum) => {
      const { name, estimatedUsdMicros, spent, requests } = sum;
      const cells = [
        [html("span.name", name || "no model named"), note?.(name)],
        cost({ ...sum, estimatedUsdMicros: "0" }),
        Number(estimatedUsdMicros) > 0 ? dollars(estimatedUsdMicros) : "none",
        Number(spent.tokens) > 0 && `${tokens(spent.tokens)} · ${plural(requests, "request")}`,
      ];
      return { key: name, cells };
    });
    return html("div.totals", { key: heading }, table([heading, "Cost", "Of it estimated", "Used"], rows));
  };
  /** @param {string} name */
  const firmness = (name) => {
    const cap = caps.find(({ provider }) => provider === name);
    const text = cap?.hard ? "hard cap: paid for before it is sent" : "estimated cap: read after it is billed";
    return cap && html("div.quiet.small", text);
  };
  return [breakdown("Provider", providers, firmness), breakdown("Model", models), breakdown("Project", projects)];
}
