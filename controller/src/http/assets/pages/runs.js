// The front page: the fleet at a glance, and the runs that match the address's filters.

import { parameter, runLink } from "../address.js";
import { call, session } from "../api.js";
import { html } from "../dom.js";
import { cost, elapsed, plural, runCost, runState, tokens, tone, word } from "../format.js";
import { badge, card, empty, filters, meter, pager, table, tile, when } from "../parts.js";

const STATES = ["running", "paused", "succeeded", "failed", "canceled"];

/** The `page` parameter lists the token of each page that led here, which is what makes a way back. */
const pageTokens = () => parameter("page").split(".").filter(Boolean);

/** @returns {Page} */
export function runsPage() {
  /** @type {[Replies["ListRuns"], Overview, Spend]} */
  let loaded;
  return {
    async load() {
      const states = STATES.filter((state) => state === parameter("state"));
      const request = {
        search: parameter("q"),
        project: parameter("project"),
        states: states.map((state) => `RUN_STATE_${state.toUpperCase()}`),
        pageToken: pageTokens().at(-1),
      };
      loaded = await Promise.all([call("ListRuns", request), call("GetOverview"), call("SummarizeSpend", { days: 1 })]);
    },
    view() {
      const [page, overview, spend] = loaded;
      const content = [
        html("h1.unseen", "Runs"),
        tiles(overview, spend.total),
        card("Runs", menus(overview, page.runs), list(page)),
      ];
      return { title: "Runs", content };
    },
  };
}

/** @type {(overview: Overview, today: SpendTotal) => HTMLElement} */
function tiles({ runningRuns, pausedRuns, unfinishedSteps, busySlots, slots, readyNodes, nodes }, today) {
  return html(
    "div.tiles",
    tile("Running", runningRuns, `${plural(unfinishedSteps, "step")} to go`),
    tile("Paused", pausedRuns, html("a", { href: "#/needs" }, "see what needs you")),
    tile("Slots in use", `${busySlots} / ${slots}`, `${readyNodes} of ${plural(nodes, "node")} ready`),
    tile("Spent today (UTC)", cost(today), tokens(today.spent.tokens)),
  );
}

/** @type {(overview: Overview, runs: Run[]) => HTMLElement} */
function menus(overview, runs) {
  const own = session.info?.caller.projects ?? [];
  const projects = new Set([...overview.projects, ...own, ...runs.map((run) => run.project), parameter("project")]);
  /** @type {(all: string, values: string[], text: (value: string) => string) => [string, string][]} */
  const choices = (all, values, text) => ["", ...values].map((value) => [value, value ? text(value) : all]);
  return filters("Search runs", [
    { name: "state", label: "State", choices: choices("Any state", STATES, word) },
    {
      name: "project",
      label: "Project",
      choices: choices("Any project", [...projects].filter(Boolean).sort(), String),
    },
  ]);
}

/** @param {Replies["ListRuns"]} page */
function list({ runs, nextPageToken }) {
  const before = pageTokens();
  const isFiltered = ["q", "state", "project", "page"].some(parameter);
  const nothing = isFiltered
    ? empty(nextPageToken ? "None of the runs searched so far matches. Older ones may." : "No run matches.")
    : empty("No runs yet. Start one with ", html("code", "remuda run PLAN"));
  return [
    runs.length > 0 ? table(["Run", "State", "Steps", "Cost", "Time", "Started"], runs.map(row)) : nothing,
    pager(
      ["Newer", before.length > 0 && before.slice(0, -1).join(".")],
      ["Older", nextPageToken !== "" && [...before, nextPageToken].join(".")],
    ),
  ];
}

/** @param {Run} run */
function row(run) {
  const { id, title, project, stepCount, finishedStepCount } = run;
  const state = runState(run);
  const cells = [
    [html("a.name", { href: runLink(id) }, title || id), html("div.quiet.small", `${project} · ${id}`)],
    badge(state),
    html("div.progress", meter(stepCount, [tone(state), finishedStepCount]), `${finishedStepCount}/${stepCount}`),
    runCost(run),
    elapsed(run.createTime, run.endTime),
    when(run.createTime),
  ];
  return { key: id, cells };
}
