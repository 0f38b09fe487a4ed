// Buttons that act, and the dialog that names an action's target before it is taken.

import { address, runLink } from "./address.js";
import { ApiError, command, session } from "./api.js";
import { connection } from "./connection.js";
import { byId, html, rememberFocus, show } from "./dom.js";
import { prose } from "./parts.js";
import { redraw, reload, sleep } from "./signals.js";

/** An action often puts its opposite under the pointer, which a second click must not take. */
const SETTLE_MS = 600;
const NOTICE_MS = 8000;

let isBusy = false;
let noticeTimer = 0;

const canAct = () => !isBusy && connection.state === "live";

/** @param {(Action | false | undefined)[]} actions Those that the token's role does not allow are left out. */
export function buttons(...actions) {
  const allowed = actions.flatMap((action) => (action && session.has(action.role) ? [action] : []));
  return allowed.length > 0 && html("div.actions", allowed.map(button));
}

/** @param {Action} action */
function button(action) {
  const onclick = () => canAct() && (action.dialog ? ask(action, action.dialog) : takeAtOnce(action));
  const attributes = {
    key: action.key,
    onclick,
    "data-call": action.method,
    "aria-label": `${action.label}: ${action.target}`,
    // A button that is really disabled would drop the focus.
    "aria-disabled": !canAct() && "true",
  };
  return html(action.isPrimary ? "button.primary" : "button", attributes, action.label);
}

/** @param {Child} message */
function notify(message) {
  clearTimeout(noticeTimer);
  show(byId("notice"), message);
  noticeTimer = setTimeout(() => show(byId("notice")), NOTICE_MS);
}

/**
 * @param {Action} action
 * @param {object} request
 */
async function take(action, request) {
  isBusy = true;
  redraw();
  try {
    const { run } = await command(action.method, request);
    notify(html("p", `${action.done} ${action.target}.`));
    // Going on from a run that has ended makes a new one.
    const [section, shownRun] = address().parts;
    if (run && section === "runs" && shownRun === run.previousRunId) location.hash = runLink(run.id);
  } finally {
    reload();
    sleep(SETTLE_MS).then(() => {
      isBusy = false;
      redraw();
    });
  }
}

/** @param {unknown} error */
const refusal = (error) => html("p.failure", prose(ApiError.from(error).message));

/** @param {Action} action */
function takeAtOnce(action) {
  take(action, action.request(new FormData())).catch((error) => notify(refusal(error)));
}

/**
 * The dialog is no part of the page, so that neither its target nor what is typed in it can change.
 * @param {Action} action
 * @param {NonNullable<Action["dialog"]>} content
 */
function ask(action, { text, fields, details }) {
  const restoreFocus = rememberFocus();
  const dialog = document.createElement("dialog");
  const [detailsBox, problem] = [html("div.details"), html("div", { role: "alert" })];
  let isSending = false;
  /** @param {Event} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    try {
      await take(action, action.request(new FormData(/** @type {HTMLFormElement} */ (event.target))));
      dialog.close();
    } catch (error) {
      show(problem, refusal(error));
    }
    isSending = false;
  };
  const choices = html(
    "div.actions",
    html("button", { type: "button", onclick: () => dialog.close(), autofocus: !fields && "" }, "Back"),
    // The second half of a double click may land here, before anything has been read.
    html("button.primary", { onclick: (event) => /** @type {UIEvent} */ (event).detail < 2 }, action.label),
  );
  const title = html("h2", { id: "dialog-title" }, `${action.label}: ${action.target}`);
  dialog.append(html("form", { onsubmit }, title, html("p.quiet", text), detailsBox, fields?.(), problem, choices));
  dialog.setAttribute("aria-labelledby", title.id);
  dialog.onclose = () => {
    dialog.remove();
    restoreFocus();
  };
  document.body.append(dialog);
  dialog.showModal();
  details?.()
    .catch(refusal)
    .then((found) => show(detailsBox, found));
}
