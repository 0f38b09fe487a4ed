// Signing in, choosing the page, and keeping it fresh.

import { call, followLog, session } from "./api.js";
import { html, show } from "./dom.js";
import { fleetPage } from "./fleet.js";
import { word } from "./format.js";
import { empty, prose, runLink } from "./parts.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { spendPage } from "./spend.js";

/** Events refresh the page at once. The timers are for progress and clocks, which emit none. */
const REFRESH_MS = { soonest: 200, moving: 1000, still: 10_000, hidden: 30_000, retry: 2000 };
const PAGES = new Map([["runs", runPage], ["spend", spendPage], ["fleet", fleetPage]]);
const TABS = [["", "Runs"], ["spend", "Spend"], ["fleet", "Fleet"]];

const [bar, notice, page] = ["bar", "notice", "page"].map((id) => document.getElementById(id));
let stale = false;
let wake = () => {};
let following = null;

function refresh() {
  stale = true;
  wake();
}

function sleep(milliseconds, { wakeable } = {}) {
  return new Promise((resolve) => {
    setTimeout(resolve, milliseconds);
    if (wakeable) wake = resolve;
  });
}

/** A hidden tab gives its stream up, since a browser allows a host only six connections. */
function followWhileVisible() {
  if (document.hidden || !session.info) return following?.abort();
  if (following) return;
  following = new AbortController();
  // A stream that breaks is opened again by the next refresh.
  followLog(refresh, following.signal)
    .catch(() => {})
    .finally(() => (following = null));
}

function useToken(token) {
  session.token = token;
  following?.abort();
  show(notice);
  refresh();
}

function showBar(section, problem) {
  const current = section === "spend" || section === "fleet" ? section : "";
  const tab = ([path, label]) => html("a", { href: `#/${path}`, "aria-current": path === current && "page" }, label);
  const caller = session.info?.caller;
  show(
    bar,
    html("a.brand", { href: "#/" }, html("img", { src: "icon.svg", alt: "" }), "Remuda"),
    html("nav", caller && TABS.map(tab)),
    caller && html(`span.badge.${problem ? "bad" : "good"}`, { title: problem }, problem ? "reconnecting" : "live"),
    caller && html("span.quiet", [...new Set([caller.name, word(caller.role)])].join(" · ")),
    caller && session.token && html("button", { onclick: () => useToken(null) }, "Sign out"),
  );
}

function signInForm(problem) {
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(event.target.token.value.trim());
  };
  return html(
    "form.card.sign-in",
    { onsubmit },
    html("h1", "Sign in"),
    html("label.quiet", { for: "token" }, "Paste a token from ", html("code", "remuda token create")),
    html("input", { id: "token", type: "password", required: "", pattern: "\\s*[!-~]+\\s*", autofocus: "" }),
    !isSecureContext && html("p.reason.warn", "This page is plain HTTP: the token will travel unencrypted."),
    problem && html("p.failure", prose(problem)),
    html("button.primary", "Sign in"),
  );
}

/** Draws the page that the address names, and says how soon to draw it again. */
async function draw() {
  const [address, token] = [location.hash, session.token];
  const [section = "", ...parts] = address.split("/").slice(1);
  try {
    const info = session.info ?? (await call("GetServerInfo"));
    if (token !== session.token) return REFRESH_MS.soonest;
    session.info = info;
    const { title, content, moving } = await (PAGES.get(section) ?? runsPage)(...parts.map(decodeURIComponent));
    if (address !== location.hash || token !== session.token) return REFRESH_MS.soonest;
    document.title = `${title} · Remuda`;
    showBar(section);
    show(page, content);
    return moving ? REFRESH_MS.moving : REFRESH_MS.still;
  } catch (error) {
    if (token !== session.token) return REFRESH_MS.soonest;
    if (error.status === 401 || error.status === 403) {
      session.info = null;
      document.title = "Remuda";
      showBar(section);
      show(page, signInForm(session.token && error.message));
      return REFRESH_MS.hidden;
    }
    // Through an outage, what was last seen stays up.
    const lasting = error.status === 400 || error.status === 404 || error instanceof URIError;
    showBar(section, !lasting && error.message);
    if (lasting || !session.info || !page.hasChildNodes()) show(page, empty(prose(error.message)));
    return lasting ? REFRESH_MS.still : REFRESH_MS.retry;
  }
}

async function act({ detail: { method, request, question } }) {
  if (question && !confirm(question)) return;
  // Otherwise the next step that needs approval would take this one's place, under a double click.
  if (request.stepId) location.hash = runLink(request.runId, request.stepId);
  try {
    const { run } = await call(method, request);
    show(notice);
    // Going on from a run that has ended makes a new one.
    if (run && run.id !== request.runId) location.hash = runLink(run.id);
  } catch (error) {
    show(notice, html("p.failure", prose(error.message)), html("button", { onclick: () => show(notice) }, "Dismiss"));
  }
  refresh();
}

/** A local run prints a link with its key, which is then taken out of the address bar. */
function onAddress() {
  const [, key] = location.hash.match(/^#key=(\w+)$/) ?? [];
  if (!key) return refresh();
  history.replaceState(null, "", "#/");
  useToken(key);
}

addEventListener("action", act);
addEventListener("hashchange", onAddress);
document.addEventListener("visibilitychange", refresh);
onAddress();

while (true) {
  stale = false;
  const started = performance.now();
  const interval = await draw();
  const took = performance.now() - started;
  followWhileVisible();
  // A page that is slow to load rests for longer, so that it cannot keep the controller busy.
  await sleep(Math.min(Math.max(REFRESH_MS.soonest, took), REFRESH_MS.still));
  if (!stale) await sleep(document.hidden ? REFRESH_MS.hidden : interval, { wakeable: true });
}
