// Chooses the page that the address names, loads it whenever something changes, and draws it.

import { address } from "./address.js";
import { ApiError, call, session } from "./api.js";
import { connection, follow, reconnect, useToken } from "./connection.js";
import { byId, html, show } from "./dom.js";
import { showFrame, signInForm } from "./frame.js";
import { Loader } from "./loader.js";
import { fleetPage } from "./pages/fleet.js";
import { needsPage } from "./pages/needs.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { spendPage } from "./pages/spend.js";
import { stepPage } from "./pages/step.js";
import { empty, prose } from "./parts.js";
import { signals } from "./signals.js";

const PAGE_REST_MS = 700;
const COUNT_REST_MS = 3000;
/** A hidden tab has no stream, and asks this often for the count in its title. */
const HIDDEN_POLL_MS = 30_000;

/** @returns {Page} */
function openPage() {
  const [section, runId, stepId] = address().parts;
  if (section === "runs" && runId) return stepId ? stepPage(runId, stepId) : runPage(runId);
  if (section === "needs") return needsPage();
  if (section === "spend") return spendPage();
  if (section === "fleet") return fleetPage();
  return runsPage();
}

/** A run that is not there yet is loaded when the stream has brought it. */
const awaitsRun = () => Boolean(connection.followed && !connection.followed.run);

/** One stay at a path, with one token. Its query may change meanwhile. */
class Visit {
  path = address().path;
  token = session.token;
  page = openPage();
  /** @type {string | undefined} The address whose data the page has. */
  loadedFor;
  hasOpened = false;
  loader = new Loader(PAGE_REST_MS, async () => {
    if (awaitsRun()) return;
    const wanted = location.hash;
    await this.page.load();
    this.loadedFor = wanted;
  });
}

let concernCount = 0;
const counter = new Loader(COUNT_REST_MS, async () => {
  concernCount = (await call("ListConcerns")).total;
});

/** @type {Visit} */
let visit;
/** @type {Map<number, number>} How far each entry of the history was scrolled when it was left. */
const scrolled = new Map();
let entry = 0;
/** @type {number | "list" | undefined} Where to scroll once the page has loaded. */
let scrollWanted;

/** @param {ApiError} error */
function cannotLoad(error) {
  const content = html("section.card", html("h1", "This page cannot load"), html("p", prose(error.message)));
  return { title: "Cannot load", content };
}

/** @returns {{ title: string, content: Child, isPage?: boolean }} */
function view() {
  if (connection.state === "refused") return { title: "Sign in", content: signInForm() };
  const { followed, state } = connection;
  const error = followed?.error ?? visit.loader.error;
  const hasData = visit.loadedFor !== undefined && session.info && (!followed || followed.run);
  // While a new filter loads, the last one's rows stay. They must not stay if it cannot load.
  if (error?.isLasting || !hasData || visit.loadedFor !== location.hash) {
    if (error && !error.refusesToken) return cannotLoad(error);
    if (state === "stale") return cannotLoad(ApiError.from(undefined));
  }
  return hasData ? { ...visit.page.view(), isPage: true } : { title: "Loading", content: empty("Loading…") };
}

function draw() {
  if (visit.token !== session.token) begin();
  const { title, content, isPage } = view();
  const count = session.info ? concernCount : 0;
  document.title = `${count ? `(${count}) ` : ""}${title} · Remuda`;
  showFrame(count, isPage ? visit.loader.error : undefined);
  show(byId("page"), html("div.page", { key: `${isPage ? "" : "no "}page ${visit.path}` }, content));
  if (!isPage || visit.loadedFor !== location.hash) return;
  if (!visit.hasOpened) visit.page.opened?.();
  visit.hasOpened = true;
  if (scrollWanted === "list") document.querySelector(".pager")?.closest(".card")?.scrollIntoView();
  else if (scrollWanted !== undefined) scrollTo(0, scrollWanted);
  scrollWanted = undefined;
}

function begin() {
  visit?.loader.stop();
  visit = new Visit();
  follow(visit.page.runId);
}

/** @param {HashChangeEvent} [change] */
function onAddress(change) {
  // A local run prints a link with its key, which is then taken out of the address bar.
  const [, key] = location.hash.match(/^#key=(\w+)$/) ?? [];
  if (key) history.replaceState(null, "", "#/");

  scrolled.set(entry, scrollY);
  entry = history.state?.entry ?? Math.random();
  history.replaceState({ entry }, "");
  const pageOf = (/** @type {string} */ url) => url.match(/[?&]page=([^&]*)/)?.[1];
  const isNewPath = address().path !== visit?.path;
  scrollWanted = scrolled.get(entry);
  if (isNewPath) scrollWanted ??= 0;
  else if (pageOf(change?.oldURL ?? "") !== pageOf(location.hash)) scrollWanted ??= "list";

  if (isNewPath) begin();
  if (isNewPath && change) byId("page").focus({ preventScroll: true });
  if (key) useToken(key);
  if (session.info && !awaitsRun()) visit.loader.now();
  draw();
}

signals.addEventListener("redraw", draw);
signals.addEventListener("reload", () => {
  visit.loader.soon();
  counter.soon();
});
signals.addEventListener("tick", () => {
  if (visit.loader.error && !visit.loader.error.isLasting) visit.loader.soon();
  visit.page.tick?.();
});
addEventListener("hashchange", onAddress);
document.addEventListener("visibilitychange", reconnect);
setInterval(() => document.hidden && connection.state !== "refused" && counter.soon(), HIDDEN_POLL_MS);
history.scrollRestoration = "manual";
onAddress();
reconnect();
