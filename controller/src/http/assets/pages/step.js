// One step: its text, what its agent did and said, its checks and its changes.

import { stepButtons } from "../actions/steps.js";
import { parameter, runLink, withParameters } from "../address.js";
import { call, session } from "../api.js";
import { followedRun } from "../connection.js";
import { html } from "../dom.js";
import { cost, decode, elapsed, plural, stepState, tokens, tone, word } from "../format.js";
import { badge, card, checkName, chip, empty, failure, output, passage, prose, when } from "../parts.js";
import { Feed } from "../views/activity.js";
import { Diff } from "../views/diff.js";

const PREREQUISITES_NAMED = 20;

/** @type {(runId: string, stepId: string) => Page} */
export function stepPage(runId, stepId) {
  /** @type {WholeStep} */
  let whole;
  /** The step as the stream had it when it was last read. */
  let readAt = "";
  /** @type {Map<string, Feed>} */
  const feeds = new Map();
  const diff = new Diff({ runId, stepId });
  const readsContent = () => session.has("ROLE_SUBMITTER");
  const hasChanges = () => readsContent() && followedRun().run.branch !== "" && whole.step.kind !== "STEP_KIND_CHORE";

  /** @param {string} attemptId */
  const feedOf = (attemptId) => {
    const feed = feeds.get(attemptId) ?? new Feed(attemptId);
    feeds.set(attemptId, feed);
    return feed;
  };
  const readActivity = () => {
    const attempt = readsContent() && whole && chosenAttempt(whole.step);
    if (!attempt) return;
    feedOf(attempt.id).update(attempt.endTime !== undefined);
    if (attempt.mergeAttemptId) feedOf(attempt.mergeAttemptId).update(whole.step.state !== "STEP_STATE_RUNNING");
  };
  return {
    runId,
    async load() {
      const { run, steps } = followedRun();
      const summary = JSON.stringify(steps.find((step) => step.id === stepId));
      const hasMoved = summary !== readAt;
      // A step of an ended run never changes, and reading one means reading the whole run.
      if (hasMoved || !run.endTime) whole = await call("GetStep", { runId, stepId });
      readAt = summary;
      if (hasMoved && hasChanges()) diff.loader.now();
      readActivity();
    },
    tick() {
      readActivity();
      if (whole?.step.state !== "STEP_STATE_RUNNING" && !diff.loader.error) return;
      if (whole && hasChanges()) diff.loader.soon();
    },
    view() {
      const { run } = followedRun();
      const { step } = whole;
      const activity = readsContent()
        ? activityOf(run, step, feedOf)
        : empty("A viewer's token cannot read what agents say or do.");
      const content = [
        heading(run, step),
        trouble(step),
        html(
          "div.columns",
          html("div.stack", words(whole), checks(whole)),
          html("div.stack", card("Activity", activity), attempts(step)),
        ),
        hasChanges() && hasStarted(step) && card("Changes", remarks(step), diff.view()),
      ];
      return { title: `Step ${step.id} · ${run.title || run.id}`, content };
    },
  };
}

/** @param {Step} step Also in an earlier run, whose attempts this run does not hold. */
const hasStarted = ({ attempts, state, savedWork }) =>
  attempts.length > 0 || state === "STEP_STATE_DONE" || savedWork !== undefined;

/** @param {Step} step The latest, unless the address names another. */
function chosenAttempt({ attempts }) {
  return attempts.find((attempt) => attempt.id === parameter("attempt")) ?? attempts.at(-1);
}

/** @type {(run: Run, step: Step) => HTMLElement} */
function heading(run, step) {
  const { wait } = step;
  const state = stepState({ state: step.state, waitReason: wait?.budgetIsReserved ? "" : wait?.reason });
  const isSteerable = !run.nextRunId && !run.ending;
  const earlier = step.after.slice(0, PREREQUISITES_NAMED).map((id) => html("a", { href: runLink(run.id, id) }, id));
  const facts = [
    chip(`step ${step.id}`),
    state === "done" && chip(step.verified ? "verified" : "unverified"),
    earlier.length > 0 && ["after", earlier, step.after.length > earlier.length && "and others"],
    run.nextRunId && html("a", { href: runLink(run.nextRunId) }, `its run goes on in ${run.nextRunId}`),
  ];
  const actions = isSteerable && stepButtons({ ...run, hasEnded: run.endTime !== undefined }, step);
  // Its state and its buttons say all that there is to say of a wait for a person's word.
  const why =
    wait && !state.startsWith("awaiting") && prose(state.startsWith("held") ? wait.detail : `waits for ${wait.detail}`);
  return html(
    "div.heading",
    html("p", html("a", { href: runLink(run.id) }, `← ${run.title || run.id}`)),
    html("div.row", html("h1", step.title || step.id), badge(state), actions),
    html("div.row", facts),
    step.reason && html(`p.reason.${tone(state)}`, prose(step.reason)),
    why && html(`p.reason.${tone(state)}`, why, wait.endTime && [" (", when(wait.endTime), ")"]),
  );
}

/** @param {Step} step */
function trouble(step) {
  if (step.question) return card("The agent asks", passage("The question", step.question));
  const attempt = chosenAttempt(step);
  if (!attempt?.failure || attempt.state !== "ATTEMPT_STATE_FAILED") return false;
  const { failedCheck, checkOutput, conflictingFiles } = attempt;
  const isExplained = step.reason.includes(attempt.failure.summary);
  const evidence = [
    !isExplained && failure(attempt.failure),
    failedCheck && html("p", "Failed: ", checkName(failedCheck)),
    checkOutput && output("The end of the check's output", decode(checkOutput)),
    conflictingFiles.length > 0 && html("div.row", "Conflicts in", conflictingFiles.map(chip)),
  ];
  return evidence.some(Boolean) && card(`Why attempt ${step.attempts.indexOf(attempt) + 1} failed`, evidence);
}

/** @param {WholeStep} whole */
function words({ text, script, reply, messages }) {
  const told = messages.map(({ question, text }) =>
    html("li", question && html("p.quiet.speech", question), html("p.speech", text)),
  );
  return [
    reply.trim() && card("The agent's reply", passage("The reply", reply)),
    (text || script) &&
      card("Text", text && passage("The step's text", text), script && passage("The step's script", script)),
    told.length > 0 && card("What it has been told", html("ol.divided", told)),
  ];
}

/** @param {WholeStep} whole */
function checks({ step, projectChecks }) {
  const failed = JSON.stringify(chosenAttempt(step)?.failedCheck);
  const havePassed = step.verified || step.wait?.reason === "WAIT_REASON_SIGN_OFF";
  const items = [...step.checks, ...projectChecks.map((command) => ({ command }))].map((check) => {
    const outcome =
      JSON.stringify(check) === failed ? badge("failed") : havePassed && html("span.badge.good", "passed");
    return html("li.row", checkName(check), outcome);
  });
  return card(
    "Checks",
    items.length > 0 ? html("ul.stack.tight", items) : empty("It has none, so nothing proves its work."),
  );
}

/** @type {(run: Run, step: Step, feedOf: (attemptId: string) => Feed) => Child} */
function activityOf({ previousRunId }, step, feedOf) {
  const attempt = chosenAttempt(step);
  if (!attempt && previousRunId && hasStarted(step)) {
    return empty("Its work so far comes from ", html("a", { href: runLink(previousRunId) }, "the run before"), ".");
  }
  if (!attempt) return empty("It has not started.");
  const name = `Attempt ${step.attempts.indexOf(attempt) + 1}`;
  return [
    step.attempts.length > 1 && html("h3", name),
    feedOf(attempt.id).view(name),
    attempt.mergeAttemptId && [html("h3", "Its merge"), feedOf(attempt.mergeAttemptId).view("Its merge")],
  ];
}

/** @param {Step} step */
function attempts(step) {
  const items = step.attempts.map((attempt, index) => {
    const isChosen = attempt === chosenAttempt(step);
    const href = withParameters({ attempt: attempt === step.attempts.at(-1) ? "" : attempt.id });
    const name = html("a.name", { key: "name", href, "aria-current": isChosen && "true" }, `Attempt ${index + 1}`);
    const summary = attempt.state === "ATTEMPT_STATE_FAILED" && html("span", prose(attempt.failure?.summary));
    return html(
      "li.attempt",
      { key: attempt.id },
      html("div.row", name, badge(word(attempt.state)), summary),
      html("p.quiet.small", facts(attempt)),
    );
  });
  return items.length > 0 && card("Attempts", html("ol.divided", items.reverse()));
}

/** @param {Attempt} attempt */
function facts({ provider, model, node, startTime, endTime, usage, costUsdMicros, progress }) {
  const used = usage.models.flatMap((own) => Object.values(own.tokens)).reduce((sum, part) => sum + Number(part), 0);
  const charge = {
    spent: { usdMicros: costUsdMicros ?? "0", tokens: String(used) },
    estimatedUsdMicros: usage.estimate?.usdMicros ?? "0",
    costIncomplete: costUsdMicros === undefined,
  };
  const all = [
    `${[provider, model].filter(Boolean).join(" ")} on ${node}`.trim(),
    elapsed(startTime, endTime),
    provider && `cost ${cost(charge)}`,
    used > 0 && tokens(used),
    Number(progress?.toolCalls) > 0 && plural(progress?.toolCalls ?? 0, "tool call"),
  ];
  return all.filter(Boolean).join(" · ");
}

/** @param {Step} step What to know before trusting its work. */
function remarks({ changedFiles, notes }) {
  const tests = changedFiles.filter((file) => file.existingTest).map((file) => file.path);
  return [
    tests.length > 0 && html("p.reason.warn", `It changed existing tests: ${tests.join(", ")}`),
    notes.map((note) => html("p.quiet", prose(note.message))),
  ];
}
