// One run: its graph, its timeline, and one step in full.

import { call, list, session } from "./api.js";
import { html } from "./dom.js";
import { count, dollars, elapsed, plural, sum, text, tone, word } from "./format.js";
import { graph } from "./graph.js";
import { action, badge, card, chip, failure, prose, runLink, table, tile, when } from "./parts.js";
import { cost } from "./runs.js";
import { timeline } from "./timeline.js";

/** A longer plan shows the steps that most need a look. */
const STEPS_LISTED = 300;
const URGENCY = ["awaiting approval", "failed", "running", "pending", "blocked", "canceled", "done", "skipped"];

export async function runPage(runId, stepId) {
  const [{ run }, all] = await Promise.all([call("GetRun", { runId }), list("ListSteps", "steps", { runId })]);
  const steps = all.filter((step) => step.kind !== "STEP_KIND_CHORE" || step.state !== "STEP_STATE_DONE");
  const urgency = (step) => URGENCY.indexOf(word(step.state));
  const urgent = steps.toSorted((a, b) => urgency(a) - urgency(b));
  const chosen = all.find((step) => step.id === stepId) ?? urgent[0];
  const listed = steps.length > STEPS_LISTED ? urgent.slice(0, STEPS_LISTED) : steps;
  const listTitle = listed === steps ? "Steps" : `Steps: ${listed.length} of ${steps.length}`;
  const content = [
    heading(run),
    tiles(run, all),
    steps.length > 1 && card("Graph", graph(run, steps, chosen)),
    card("Timeline", timeline(run, all)),
    html("div.columns", card(listTitle, stepTable(run, listed, chosen)), chosen && stepCard(run, chosen)),
  ];
  const title = `${run.finishedStepCount ?? 0}/${run.stepCount ?? 0} ${word(run.state)} · ${run.title || run.id}`;
  return { title, content, moving: run.state === "RUN_STATE_RUNNING" };
}

function heading(run) {
  const request = { runId: run.id };
  const question = "Cancel this run, and stop its turns?";
  const actions = session.has("ROLE_SUBMITTER") && !run.endTime && [
    run.state === "RUN_STATE_PAUSED" ? action("Resume", "ResumeRun", request) : action("Pause", "PauseRun", request),
    action("Cancel", "CancelRun", request, { question }),
  ];
  const facts = [
    [run.project, run.id, run.branch].filter(Boolean).map(chip),
    run.previousRunId && html("a", { href: runLink(run.previousRunId) }, `goes on from ${run.previousRunId}`),
  ];
  const warning = ({ line, message }) => html("p.quiet", prose(line ? `Line ${line}: ${message}` : message));
  return html(
    "div.heading",
    html("div.row", html("h1", run.title || run.id), badge(run.state), html("div.actions", actions)),
    html("div.row", facts),
    run.reason && html(`p.reason.${tone(run.state)}`, prose(run.reason)),
    (run.warnings ?? []).slice(0, 5).map(warning),
  );
}

function tiles(run, steps) {
  const attempts = [...new Map(steps.flatMap((step) => step.attempts ?? []).map((a) => [a.id, a])).values()];
  const failed = attempts.filter((attempt) => attempt.failure).length;
  const verified = steps.filter((step) => step.verified && step.kind !== "STEP_KIND_CHORE").length;
  const costNotes = [
    run.spent?.tokens && `${count(run.spent.tokens)} tokens`,
    run.budget?.usdMicros && `budget ${dollars(run.budget.usdMicros)}`,
    run.costIncomplete && "some has no price",
  ];
  return html(
    "div.tiles",
    tile("Steps", `${run.finishedStepCount ?? 0} / ${run.stepCount ?? 0}`, `${verified} verified by checks`),
    tile("Attempts", attempts.length, `${failed} failed`),
    tile("Cost", cost(run), costNotes.filter(Boolean).join(" · ") || "no budget of its own"),
    tile("Time", elapsed(run.createTime, run.endTime), ["started ", when(run.createTime)]),
  );
}

function stepTable(run, steps, chosen) {
  const row = (step) => [
    html("span.quiet", step.id),
    html("a.name", { href: runLink(run.id, step.id), "aria-current": step === chosen }, step.title || step.id),
    badge(step.state),
    step.attempts?.length,
  ];
  return table(["Id", "Step", "State", "Tries"], steps.map(row));
}

function stepCard(run, step) {
  const request = { runId: run.id, stepId: step.id };
  const [awaits, failed] = ["awaiting approval", "failed"].map((state) => word(step.state) === state);
  const actions = session.has("ROLE_SUBMITTER") && [
    awaits && action("Approve", "ApproveStep", request, { primary: true }),
    failed && action("Retry", "RetryStep", request, { primary: true }),
    (awaits || failed) && action("Skip", "SkipStep", request, { question: "Go on without this step?" }),
  ];
  const { wait, output, checks = [], attempts = [] } = step;
  const state = [badge(step.state), word(step.state) === "done" && !step.verified && chip("unverified")];
  return html(
    "section.card",
    { id: `step-${step.id}` },
    html("div.row", html("h2", `Step ${step.id}`), state, html("div.actions", actions)),
    html("p.title", step.title),
    step.reason && html("p.quiet", prose(step.reason)),
    wait && html("p.quiet", prose(`Waits for ${wait.detail}`), wait.endTime && [" (", when(wait.endTime), ")"]),
    checks.length > 0 && [html("h3", "Checks"), html("div.row", checks.map(check))],
    output?.inline && [html("h3", "Output"), html("pre", text(output.inline))],
    output?.blob && html("p.quiet", "The output is long; see ", html("code", `remuda status ${run.id} --json`)),
    attempts.map(attemptEntry).reverse(),
  );
}

const check = ({ command, file }) => html("code", command ?? `${file} exists`);

function attemptEntry(attempt, index) {
  const { progress, failedCheck, checkOutput, conflictingFiles, retryTime, costUsdMicros } = attempt;
  const tokens = sum(attempt.usage?.models ?? [], (model) => sum(Object.values(model.tokens ?? {}), Number));
  const facts = [
    [attempt.provider, attempt.model].filter(Boolean).join(" "),
    `on ${attempt.node}`,
    elapsed(attempt.startTime, attempt.endTime),
    costUsdMicros > 0 && dollars(costUsdMicros),
    tokens > 0 && `${count(tokens)} tokens`,
    progress && word(progress.phase),
    progress?.toolCalls && plural(progress.toolCalls, "tool call"),
  ];
  return html(
    "div.attempt",
    html("div.row", html("h3", `Attempt ${index + 1}`), html("span.quiet", facts.filter(Boolean).join(" · "))),
    attempt.failure && failure(attempt.failure),
    failedCheck && html("p", "Failed: ", check(failedCheck)),
    checkOutput && html("pre", text(checkOutput)),
    conflictingFiles && html("div.row", "Clashed in", conflictingFiles.map(chip)),
    Date.parse(retryTime) > Date.now() && html("p.quiet", "Next try ", when(retryTime)),
  );
}
