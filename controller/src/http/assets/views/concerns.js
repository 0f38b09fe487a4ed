// What waits for a person, each with its action.

import { budgetName, budgetPeriod, raiseBudget, resumeNode, resumeRun } from "../actions/fleet.js";
import { stepButtons } from "../actions/steps.js";
import { runLink } from "../address.js";
import { buttons } from "../buttons.js";
import { html } from "../dom.js";
import { decode, plural } from "../format.js";
import { checkName, output, passage, prose } from "../parts.js";
import { standing, whatWaits } from "./budgets.js";

/** @type {Record<string, [string, string]>} Each kind's name and tone. */
const KINDS = {
  CONCERN_KIND_APPROVAL: ["approval", "warn"],
  CONCERN_KIND_SIGN_OFF: ["sign-off", "warn"],
  CONCERN_KIND_QUESTION: ["question", "warn"],
  CONCERN_KIND_FAILURE: ["failed", "bad"],
  CONCERN_KIND_BUDGET: ["cap reached", "bad"],
  CONCERN_KIND_LOGIN: ["login", "bad"],
  CONCERN_KIND_REPAIR: ["held", "bad"],
  CONCERN_KIND_PAUSE: ["paused", "warn"],
};

/**
 * @param {Concerns} list
 * @param {{ namesRun: boolean }} options
 */
export function concernList({ concerns, total }, { namesRun }) {
  const left = total - concerns.length;
  return [
    html(
      "ul.concerns",
      concerns.map((concern) => item(concern, namesRun)),
    ),
    left > 0 && html("p.quiet", `And ${plural(left, "other")}, which will appear as you deal with these.`),
  ];
}

/** @type {(concern: Concern, namesRun: boolean) => HTMLElement} */
function item(concern, namesRun) {
  const { kind, runId, runTitle, project, step, budget, node, provider, detail } = concern;
  const [name, tone] = KINDS[kind] ?? KINDS.CONCERN_KIND_REPAIR;
  const key = JSON.stringify([kind, runId, step?.id ?? detail, budget?.scope, node, provider]);
  const origin = namesRun && runId && [html("a", { href: runLink(runId) }, runTitle || runId), ` · ${project}`];
  return html(
    "li.concern",
    { key },
    html("div.row", html(`span.badge.${tone}`, name), html("h3", subject(concern))),
    origin && html("p.quiet.small", origin),
    detail && html("p", prose(detail)),
    step && evidence(step),
    budget && [standing(budget), whatWaits(budget)],
    actions(concern),
  );
}

/** @param {Concern} concern */
function subject({ runId, runTitle, step, budget, node, provider }) {
  if (step) return html("a.name", { href: runLink(runId, step.id) }, `Step ${step.id}: ${step.title}`);
  if (budget) return `The cap on ${budgetName(budget.scope)}, ${budgetPeriod(budget)}`;
  return node ? `${provider} on node ${node}` : runTitle || runId;
}

/** @param {Step} step */
function evidence(step) {
  const attempt = step.attempts.at(-1);
  const failedCheck = step.state === "STEP_STATE_FAILED" && attempt?.failedCheck;
  const words = step.question || step.lastReply;
  return [
    words && passage(`What the agent of step ${step.id} said`, words),
    failedCheck && html("p", "Failed: ", checkName(failedCheck)),
    failedCheck && attempt.checkOutput && output(`The output of step ${step.id}'s check`, decode(attempt.checkOutput)),
  ];
}

/** @param {Concern} concern */
function actions({ kind, runId, runTitle, step, budget, node, runHasEnded }) {
  const run = { id: runId, title: runTitle, hasEnded: runHasEnded };
  if (step) return stepButtons(run, step);
  if (budget) return buttons(raiseBudget(budget));
  if (kind === "CONCERN_KIND_FAILURE") return html("div.actions", html("a", { href: runLink(runId) }, "Open the run"));
  return buttons({ ...(runId ? resumeRun(run) : resumeNode(node)), isPrimary: true });
}
