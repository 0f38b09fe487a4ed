// A budget against its cap.

import { budgetName, budgetPeriod, raiseBudget, roleToRaise } from "../actions/fleet.js";
import { runLink } from "../address.js";
import { session } from "../api.js";
import { buttons } from "../buttons.js";
import { html } from "../dom.js";
import { IN_UNIT } from "../format.js";
import { badge, meter, table, when } from "../parts.js";
import { historyChart } from "./charts.js";

/** As the event `budget.warning` has it. */
const NEARLY_SPENT = 0.8;

/** @param {Budget} budget */
const unitsOf = ({ limit }) => /** @type {const} */ (["usdMicros", "tokens"]).filter((unit) => unit in limit);

/** @param {Budget} budget */
export function standing(budget) {
  return unitsOf(budget).map((unit) => {
    const [cap, spent, reserved] = [budget.limit, budget.spent, budget.reserved].map((amount) => Number(amount[unit]));
    const write = IN_UNIT[unit];
    const usualTone = spent >= NEARLY_SPENT * cap ? "warn" : "good";
    return html(
      "div.standing",
      meter(cap, [budget.reached ? "bad" : usualTone, spent], ["idle", reserved]),
      html("p.small", `${write(spent)} of ${write(cap)} spent${reserved > 0 ? `, ${write(reserved)} reserved` : ""}`),
    );
  });
}

/** @param {Budget} budget One that is reached. */
export function whatWaits({ scope, waitingRuns, resetTime }) {
  const links = waitingRuns.map(({ id, title }, index) => [
    index > 0 && ", ",
    html("a", { href: runLink(id) }, title || id),
  ]);
  const raiser = roleToRaise(scope) === "ROLE_SUBMITTER" ? "A submitter" : "An administrator";
  return html(
    "p.small",
    links.length > 0 && ["What is left cannot pay for a turn. Waiting: ", links, ". "],
    session.has(roleToRaise(scope)) ? "Raise the cap to go on" : `${raiser} can raise the cap`,
    resetTime ? [", or it resets ", when(resetTime), "."] : ".",
  );
}

/** @param {Budget[]} budgets */
export function budgetTable(budgets) {
  return table(["Covers", "Spent and reserved", "Kind of cap", "Last 31 days", "Resets", "Actions"], budgets.map(row));
}

/** @param {Budget} budget */
function row(budget) {
  const { scope, reached, caps, history, resetTime } = budget;
  const name = budgetName(scope);
  const [unit] = unitsOf(budget);
  const cells = [
    [
      scope.runId ? html("a.name", { href: runLink(scope.runId, scope.stepId) }, name) : html("span.name", name),
      html("div.quiet.small", budgetPeriod(budget)),
    ],
    html("div.stack", reached && badge("reached"), standing(budget), reached && whatWaits(budget)),
    firmness(caps),
    history.length > 0 && historyChart(history, unit, Number(budget.limit[unit])),
    resetTime ? when(resetTime) : "never",
    buttons(raiseBudget(budget)),
  ];
  return { key: JSON.stringify(scope), cells };
}

/** @param {ProviderCap[]} caps */
function firmness(caps) {
  const groups = [...Map.groupBy(caps, (cap) => (cap.hard ? "hard" : "estimated"))];
  const phrases = groups.map(([kind, own]) => `${kind} for ${own.map((cap) => cap.provider).join(", ")}`);
  return phrases.join("; ") || "no node offers what it covers";
}
