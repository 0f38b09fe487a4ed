// What surrounds every page: the bar, the word that the page is stale, and signing in.

import { address } from "./address.js";
import { session } from "./api.js";
import { connection, useToken } from "./connection.js";
import { byId, html, show } from "./dom.js";
import { timeOfDay, word } from "./format.js";
import { prose } from "./parts.js";

const TABS = { runs: "Runs", needs: "Needs you", spend: "Spend", fleet: "Fleet" };
const TONES = { connecting: "idle", live: "good", stale: "bad", refused: "idle" };

/**
 * @param {number} concernCount
 * @param {Error} [error] Why the page that is shown could not be read again.
 */
export function showFrame(concernCount, error) {
  const [section] = address().parts;
  const tabs = Object.entries(TABS).map(([path, label]) => {
    const isCurrent = path === (Object.hasOwn(TABS, section) ? section : "runs");
    const count = path === "needs" && concernCount > 0 && [" ", html("span.count", concernCount)];
    return html("a.tab", { href: `#/${path}`, "aria-current": isCurrent && "page" }, label, count);
  });
  const caller = session.info?.caller;
  const state = connection.state === "live" && error ? "stale" : connection.state;
  show(
    byId("bar"),
    html("a.brand", { href: "#/" }, html("img", { src: "icon.svg", alt: "" }), "Remuda"),
    caller && [
      html("nav", tabs),
      html(`span.badge.${TONES[state]}`, { id: "connection" }, state),
      html("span.quiet.caller", describe(caller)),
      session.token && !session.info?.local && html("button", { onclick: () => useToken(null) }, "Sign out"),
    ],
  );
  show(byId("outage"), connection.state === "stale" ? outage() : error && ["Not current. ", prose(error.message)]);
}

/** @param {Token} caller */
function describe({ name, role, projects }) {
  const scope = projects.length > 0 && `${projects.length > 1 ? "projects" : "project"} ${projects.join(", ")}`;
  return [...new Set([name, word(role), scope])].filter(Boolean).join(" · ");
}

function outage() {
  const cause = session.info?.local
    ? "The command that served this page has ended, or does not answer."
    : "The controller does not answer.";
  return connection.heardAt ? `${cause} This is how things stood at ${timeOfDay(connection.heardAt)}.` : cause;
}

export function signInForm() {
  const { refusal } = connection;
  if (refusal?.wantsLink) {
    const advice = [
      "Open the link that ",
      html("code", "remuda"),
      " printed in your terminal. It holds this page's key.",
    ];
    return html("section.card.sign-in", html("h1", "Sign in"), html("p", advice));
  }
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(String(new FormData(/** @type {HTMLFormElement} */ (event.target)).get("token")).trim());
  };
  const field = {
    id: "token",
    name: "token",
    type: "password",
    required: "",
    pattern: "\\s*[!-~]+\\s*",
    autofocus: "",
  };
  return html(
    "form.card.sign-in",
    { onsubmit },
    html("h1", "Sign in"),
    html("label.quiet", { for: "token" }, "Paste a token from ", html("code", "remuda token create")),
    html("input", field),
    !isSecureContext && html("p.reason.warn", "This page is plain HTTP: the token will travel unencrypted."),
    html("div", { role: "alert" }, session.token && refusal && html("p.failure", prose(refusal.message))),
    html("button.primary", "Sign in"),
  );
}
