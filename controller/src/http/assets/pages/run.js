// One run: what needs a person, its graph, its timeline and its steps.

import { cancelRun, pauseRun, resumeRun } from "../actions/fleet.js";
import { parameter, runLink } from "../address.js";
import { call } from "../api.js";
import { buttons } from "../buttons.js";
import { followedRun } from "../connection.js";
import { html } from "../dom.js";
import { dollars, elapsed, plural, runCost, runState, stepState, tokens, tone } from "../format.js";
import { badge, card, chip, empty, filters, pager, prose, table, tile, when } from "../parts.js";
import { concernList } from "../views/concerns.js";
import { graph, scrollToPressingStep } from "../views/graph.js";
import { timeline } from "../views/timeline.js";

const STEPS_PER_PAGE = 100;
const WARNINGS_SHOWN = 5;

/** @type {(runId: string) => Page} */
export function runPage(runId) {
  /** @type {Concerns} */
  let concerns;
  /** @type {Graph} */
  let layout;
  let stepsLaidOut = -1;
  let standstill = "";
  return {
    runId,
    async load() {
      const stepCount = followedRun().steps.length;
      const graphRead = stepCount === stepsLaidOut ? layout : call("GetGraph", { runId });
      [concerns, layout, standstill] = await Promise.all([call("ListConcerns", { runId }), graphRead, whyIdle(runId)]);
      stepsLaidOut = stepCount;
    },
    view() {
      const { run, counts, steps } = followedRun();
      const content = [
        heading(run, concerns.total > 0),
        standstill && html("p.reason.warn", prose(standstill)),
        concerns.total > 0 && card("Needs you", concernList(concerns, { namesRun: false })),
        tiles(run, counts),
        layout.boxes.length > 1 && card("Graph", graph(runId, layout, steps)),
        card("Timeline", timeline(runId, steps)),
        card("Steps", stepList(runId, steps)),
      ];
      return { title: `${run.finishedStepCount}/${run.stepCount} ${runState(run)} · ${run.title || run.id}`, content };
    },
    opened: scrollToPressingStep,
  };
}

/**
 * Why a run that is called running has no turn under way, if no person is the cause.
 * @param {string} runId
 */
async function whyIdle(runId) {
  const { run, steps } = followedRun();
  if (runState(run) !== "running" || steps.some((step) => stepState(step) === "running")) return "";
  const next = steps.find((step) => stepState(step) === "pending");
  const wait = next && (await call("GetStep", { runId, stepId: next.id })).step.wait;
  return wait && wait.reason !== "WAIT_REASON_STEPS" ? `Step ${next.id} waits for ${wait.detail}` : "";
}

/** @type {(run: Run, hasConcerns: boolean) => HTMLElement} */
function heading(run, hasConcerns) {
  const state = runState(run);
  // Resume undoes only a pause. Whatever else holds a run has its own action, under "Needs you".
  const toggle = run.pauseRequested || run.interrupted ? resumeRun(run) : state === "running" && pauseRun(run);
  const facts = [
    [run.project, run.id, run.branch].filter(Boolean).map(chip),
    run.previousRunId && html("a", { href: runLink(run.previousRunId) }, `goes on from ${run.previousRunId}`),
    run.nextRunId && html("a", { href: runLink(run.nextRunId) }, `goes on in ${run.nextRunId}`),
  ];
  const reason =
    state === "pausing" ? "Its running turns will finish, and no more will start." : !hasConcerns && run.reason;
  const warnings = run.warnings.map(({ line, message }) =>
    html("p.quiet", prose(line ? `Line ${line}: ${message}` : message)),
  );
  const others = warnings.splice(WARNINGS_SHOWN);
  return html(
    "div.heading",
    html(
      "div.row",
      html("h1", run.title || run.id),
      badge(state),
      !run.endTime && !run.ending && buttons(toggle, cancelRun(run)),
    ),
    html("div.row", facts),
    reason && html(`p.reason.${tone(state)}`, prose(reason)),
    warnings,
    others.length > 0 && html("details", html("summary", plural(others.length, "more warning")), others),
  );
}

/** @type {(run: Run, counts: RunCounts) => HTMLElement} */
function tiles(run, { verifiedSteps, attempts, failedAttempts, canceledAttempts }) {
  const costNotes = [
    Number(run.spent.tokens) > 0 && tokens(run.spent.tokens),
    run.budget?.usdMicros && `budget ${dollars(run.budget.usdMicros)}`,
    run.budget?.tokens && `budget ${tokens(run.budget.tokens)}`,
  ];
  const outcomes = [`${failedAttempts} failed`, canceledAttempts > 0 && `${canceledAttempts} cancelled`];
  return html(
    "div.tiles",
    tile("Steps", `${run.finishedStepCount} / ${run.stepCount}`, `${verifiedSteps} verified by checks`),
    tile("Attempts", attempts, outcomes.filter(Boolean).join(" · ")),
    tile("Cost", runCost(run), costNotes.filter(Boolean).join(" · ") || "no budget of its own"),
    tile("Time", elapsed(run.createTime, run.endTime), ["started ", when(run.createTime)]),
  );
}

/** @type {(runId: string, steps: StepSummary[]) => Child} */
function stepList(runId, steps) {
  const byState = Map.groupBy(steps, stepState);
  const states = new Set([...byState.keys(), parameter("state")].filter(Boolean).sort());
  /** @type {[string, string][]} */
  const choices = [...states].map((state) => [state, `${state} (${byState.get(state)?.length ?? 0})`]);
  const search = parameter("q").toLowerCase();
  const inState = parameter("state") ? (byState.get(parameter("state")) ?? []) : steps;
  const found = inState.filter(({ id, title }) => `${id} ${title}`.toLowerCase().includes(search));

  const pages = Math.ceil(found.length / STEPS_PER_PAGE);
  const page = Math.max(1, Math.min(Number.parseInt(parameter("page"), 10) || 1, pages));
  const rows = found.slice((page - 1) * STEPS_PER_PAGE, page * STEPS_PER_PAGE).map((step) => {
    const link = html("a.name", { href: runLink(runId, step.id) }, step.title || step.id);
    return { key: step.id, cells: [link, step.id, badge(stepState(step)), step.attemptCount] };
  });
  return [
    steps.length > 10 &&
      filters("Search steps", [{ name: "state", label: "State", choices: [["", "Any state"], ...choices] }]),
    pages > 1 && html("p.quiet.small", `Page ${page} of ${pages}, of ${plural(found.length, "step")}.`),
    rows.length > 0 ? table(["Step", "Id", "State", "Attempts"], rows) : empty("No step matches."),
    pager(["Previous", page > 1 && String(page - 1)], ["Next", page < pages && String(page + 1)]),
  ];
}
