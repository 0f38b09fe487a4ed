// What a person can do to a step.

import { call } from "../api.js";
import { buttons } from "../buttons.js";
import { html } from "../dom.js";
import { clip, plural } from "../format.js";
import { passage } from "../parts.js";

const FILES_NAMED = 20;
const IN_A_NEW_RUN = " Its run has ended, so a new one goes on with all the unfinished steps.";

/** @typedef {{ id: string, title: string, hasEnded: boolean }} RunOfStep */

/**
 * The buttons for a step as it stands.
 * @param {RunOfStep} run
 * @param {Step} step
 */
export function stepButtons(run, step) {
  const actions = new StepActions(run, step);
  const waitsFor = (/** @type {string} */ reason) => step.wait?.reason === `WAIT_REASON_${reason}`;
  switch (step.state) {
    case "STEP_STATE_AWAITING_APPROVAL":
      return waitsFor("SIGN_OFF")
        ? buttons(actions.signOff(), step.hasAgent && actions.sendBack(), actions.skip())
        : buttons(actions.approve(), step.hasAgent && actions.tell(), actions.skip());
    case "STEP_STATE_PENDING":
      return buttons(waitsFor("ANSWER") ? actions.answer() : step.hasAgent && actions.tell(), actions.skip());
    case "STEP_STATE_RUNNING":
      if (waitsFor("MERGE") || step.kind === "STEP_KIND_CHORE") return false;
      return buttons(step.hasAgent && actions.tell(), actions.stop());
    case "STEP_STATE_FAILED":
    case "STEP_STATE_CANCELED":
      return buttons(actions.retry(), actions.skip());
    default:
      return false;
  }
}

/** @type {(name: string, label: string, attributes?: Attributes) => HTMLElement} */
const textField = (name, label, attributes) => html("label", label, html("input", { name, ...attributes }));

/** @type {(label: string, isRequired: boolean) => HTMLElement} */
function messageField(label, isRequired) {
  return html("label", label, html("textarea", { name: "text", rows: 4, required: isRequired && "", autofocus: "" }));
}

/**
 * The same words sent twice, as after a timeout, are given to the agent once.
 * @returns {(text: string) => string}
 */
function idempotencyKeys() {
  const known = new Map();
  return (text) => {
    if (!known.has(text)) known.set(text, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    return known.get(text);
  };
}

class StepActions {
  /**
   * @param {RunOfStep} run
   * @param {Step} step
   */
  constructor(run, step) {
    this.run = run;
    this.step = step;
    this.ids = { runId: run.id, stepId: step.id };
    /** The controller refuses an approval or an answer if the step has moved on since this attempt. */
    this.seenAttemptId = step.attempts.at(-1)?.id ?? "";
    this.keyFor = idempotencyKeys();
  }

  /**
   * @param {string} label
   * @param {Pick<Action, "method" | "done" | "dialog" | "isPrimary">} rest
   * @param {(form: FormData) => object} fields
   * @returns {Action}
   */
  #action(label, rest, fields = () => ({})) {
    return {
      ...rest,
      key: JSON.stringify([label, this.ids]),
      label,
      target: `step ${this.step.id}, “${clip(this.step.title, 80)}”, of ${clip(this.run.title || this.run.id, 40)}`,
      role: "ROLE_SUBMITTER",
      request: (form) => ({ ...this.ids, ...fields(form) }),
    };
  }

  /** @param {FormData} form */
  #message(form) {
    const text = String(form.get("text") ?? "").replaceAll("\r\n", "\n");
    return { text, idempotencyKey: this.keyFor(text) };
  }

  approve() {
    const details = async () => passage("The step's text", (await call("GetStep", this.ids)).text || this.step.title);
    const dialog = { text: "It starts as soon as a slot is free.", details };
    const action = { method: "ApproveStep", done: "Approved", isPrimary: true, dialog };
    return this.#action("Approve", action, () => ({ seenAttemptId: this.seenAttemptId }));
  }

  signOff() {
    const details = async () => {
      const { step, reply } = await call("GetStep", this.ids);
      const paths = step.changedFiles.slice(0, FILES_NAMED).map((file) => file.path);
      const list =
        paths.length > 0 ? `: ${paths.join(", ")}${step.changedFileCount > paths.length ? " and more" : ""}` : "";
      return [
        reply && passage("The agent's reply", reply),
        html("p", `It changed ${plural(step.changedFileCount, "file")}${list}.`),
      ];
    };
    const dialog = { text: "Its work has passed its checks, and will be merged into the run's branch.", details };
    const action = { method: "ApproveStep", done: "Signed off", isPrimary: true, dialog };
    return this.#action("Sign off", action, () => ({ seenAttemptId: this.seenAttemptId }));
  }

  sendBack() {
    const fields = () => messageField("What should the agent change?", true);
    const dialog = { text: "The agent goes on from this work, which then needs a new sign-off.", fields };
    return this.#action("Send back", { method: "TellStep", done: "Sent back", dialog }, (form) => this.#message(form));
  }

  tell() {
    const text = "A running turn is interrupted, and goes on with your message. Otherwise the next turn gets it.";
    const dialog = { text, fields: () => messageField("Message", true) };
    return this.#action("Tell", { method: "TellStep", done: "Sent your message to", dialog }, (form) =>
      this.#message(form),
    );
  }

  answer() {
    const fields = () => [passage("The question", this.step.question), messageField("Your answer", true)];
    const dialog = { text: "The agent asks:", fields };
    const action = { method: "AnswerStep", done: "Answered", isPrimary: true, dialog };
    return this.#action("Answer", action, (form) => ({ ...this.#message(form), seenAttemptId: this.seenAttemptId }));
  }

  stop() {
    const dialog = { text: "Its work is saved and it counts as failed. The run's other steps go on." };
    return this.#action("Stop", { method: "StopStep", done: "Stopping", dialog });
  }

  skip() {
    const dialog = { text: `The steps after it go on without its work.${this.run.hasEnded ? IN_A_NEW_RUN : ""}` };
    return this.#action("Skip", { method: "SkipStep", done: "Skipped", dialog });
  }

  retry() {
    const asBefore = { placeholder: "as before", autocapitalize: "off", spellcheck: "false" };
    const checksOnly = html("input", { type: "checkbox", name: "checksOnly" });
    const fields = () => [
      messageField("A note for the agent, if you have one", false),
      html("div.columns", textField("model", "Model", asBefore), textField("provider", "Provider", asBefore)),
      html("label.row", checksOnly, "Only run the checks again, with no agent and no cost"),
    ];
    const text = `It gets new attempts, which start from its saved work.${this.run.hasEnded ? IN_A_NEW_RUN : ""}`;
    const dialog = this.step.hasAgent ? { text, fields } : { text };
    return this.#action("Retry", { method: "RetryStep", done: "Retrying", isPrimary: true, dialog }, (form) => {
      const { text: note, idempotencyKey } = this.#message(form);
      const [model, provider] = ["model", "provider"].map((name) => String(form.get(name) ?? "").trim());
      return { note: note.trim(), idempotencyKey, model, provider, checksOnly: form.has("checksOnly") };
    });
  }
}
