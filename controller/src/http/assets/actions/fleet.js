// What a person can do to a run, a node, an account or a budget.

import { html } from "../dom.js";
import { clip, dollars, tokens, word } from "../format.js";

/** @typedef {{ id: string, title: string }} NamedRun */

/** @type {(run: NamedRun, label: string, method: string, done: string) => Action} */
function onRun({ id, title }, label, method, done) {
  const target = `run ${clip(title || id, 60)}`;
  return {
    key: `${method} ${id}`,
    label,
    target,
    role: "ROLE_SUBMITTER",
    method,
    done,
    request: () => ({ runId: id }),
  };
}

/** @param {NamedRun} run */
export const pauseRun = (run) => onRun(run, "Pause", "PauseRun", "Pausing");
/** @param {NamedRun} run */
export const resumeRun = (run) => onRun(run, "Resume", "ResumeRun", "Resumed");

/** @type {(run: NamedRun) => Action} */
export function cancelRun(run) {
  const dialog = { text: "Its turns are stopped and their work is saved. Finished steps stay on its branch." };
  return { ...onRun(run, "Cancel run", "CancelRun", "Cancelled"), target: clip(run.title || run.id, 60), dialog };
}

/**
 * @param {string} kind
 * @param {string} name
 * @param {{ label: string, method: string, done: string, text: string }} action
 * @returns {Action}
 */
function onNamed(kind, name, { text, ...action }) {
  const request = () => ({ name });
  return {
    ...action,
    key: `${action.method} ${name}`,
    target: `${kind} ${name}`,
    role: "fleet",
    request,
    dialog: { text },
  };
}

/** @param {string} name */
export function drainNode(name) {
  const text = "It finishes its running turns and gets no more.";
  return onNamed("node", name, { label: "Drain", method: "DrainNode", done: "Draining", text });
}

/** @param {string} name */
export function resumeNode(name) {
  const text = "It takes work again, and its sidelined providers get another try.";
  return onNamed("node", name, { label: "Resume", method: "ResumeNode", done: "Resumed", text });
}

/** @param {string} name */
export function resumeAccount(name) {
  const text = "Turns use it again at once, before the vendor's limit is due to lift.";
  return onNamed("account", name, { label: "Resume", method: "ResumeAccount", done: "Resumed", text });
}

/** @param {Budget["scope"]} scope */
export function budgetName({ project, provider, batch, runId, stepId }) {
  const parts = Object.entries({ project, provider, batch, run: runId, step: stepId }).filter(([, name]) => name);
  return parts.map((part) => part.join(" ")).join(", ") || "the whole fleet";
}

/** @param {Budget} budget */
export const budgetPeriod = ({ scope, resetTime }) => (resetTime ? `each ${word(scope.period)}` : "in total");

/** @param {Budget["scope"]} scope */
export function roleToRaise({ runId, batch, project }) {
  if (runId || batch) return "ROLE_SUBMITTER";
  return project ? "ROLE_ADMIN" : "fleet";
}

const HELD_RUNS =
  "The runs that it holds go on by themselves. The amount below is the least that starts one more turn.";

/** @type {(budget: Budget) => Action} */
export function raiseBudget(budget) {
  const { scope, limit, spent, needed } = budget;
  /** @param {"usdMicros" | "tokens"} unit The lowest cap that is no lower than today's, and lets a held turn start. */
  const least = (unit) => Math.max(Number(limit[unit]), Number(spent[unit]) + Number(needed?.[unit] ?? 0));
  /** @type {(name: string, label: string, cap: number, step: string) => HTMLElement} */
  const field = (name, label, cap, step) =>
    html("label", label, html("input", { name, type: "number", min: cap, step, value: cap, required: "" }));
  const fields = () => [
    limit.usdMicros &&
      field("usd", `New cap in dollars (${dollars(spent.usdMicros)} is spent)`, least("usdMicros") / 1e6, "any"),
    limit.tokens && field("tokens", `New cap in tokens (${tokens(spent.tokens)} are spent)`, least("tokens"), "1"),
  ];
  /** @param {FormData} form */
  const request = (form) => {
    const whole = (/** @type {number} */ amount) => BigInt(Math.round(amount)).toString();
    const usdMicros = limit.usdMicros && whole(Number(form.get("usd")) * 1e6);
    return { scope, limit: { usdMicros, tokens: limit.tokens && whole(Number(form.get("tokens"))) } };
  };
  return {
    key: `SetBudget ${JSON.stringify(scope)}`,
    label: "Raise",
    target: `the cap on ${budgetName(scope)}, ${budgetPeriod(budget)}`,
    role: roleToRaise(scope),
    method: "SetBudget",
    done: "Set",
    isPrimary: budget.reached,
    request,
    dialog: { text: needed ? HELD_RUNS : "It holds no run now.", fields },
  };
}
