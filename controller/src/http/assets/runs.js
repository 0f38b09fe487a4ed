// The front page: the fleet at a glance, what needs a person, and the latest runs.

import { call, list } from "./api.js";
import { html } from "./dom.js";
import { count, dollars, elapsed, plural, sum, tone } from "./format.js";
import { badge, card, empty, meter, prose, runLink, table, tile, when } from "./parts.js";
import { spendByDay } from "./spend.js";

export async function runsPage(pageToken = "") {
  const [page, { runs: open = [], nextPageToken: more }, nodes, spend] = await Promise.all([
    call("ListRuns", { pageToken }),
    call("ListRuns", { unfinished: true, pageSize: 200 }),
    list("ListNodes", "nodes"),
    list("ListSpend", "days", { window: "86400s" }),
  ]);
  const paused = open.filter((run) => run.state === "RUN_STATE_PAUSED");
  const ready = nodes.filter((node) => node.state === "NODE_STATE_READY");
  const [today] = spendByDay(spend, 1);
  const stepsLeft = sum(open, (run) => (run.stepCount ?? 0) - (run.finishedStepCount ?? 0));
  const slots = `${sum(nodes, (node) => node.runningAttempts)} / ${sum(ready, (node) => node.slots)}`;
  const content = [
    html(
      "div.tiles",
      tile("Running", `${open.length - paused.length}${more ? "+" : ""}`, `${plural(stepsLeft, "step")} to go`),
      tile("Paused", paused.length, "until someone acts"),
      tile("Slots in use", slots, `${ready.length} of ${plural(nodes.length, "node")} ready`),
      tile("Spent today", dollars(today.usdMicros), `${count(today.tokens)} tokens`),
    ),
    paused.length > 0 && card("Needs you", paused.map(pausedRun)),
    card(
      "Runs",
      page.runs ? runTable(page.runs) : empty("No runs yet. Start one with ", html("code", "remuda run PLAN")),
      page.nextPageToken && html("a.more", { href: `#/older/${encodeURIComponent(page.nextPageToken)}` }, "Older"),
    ),
  ];
  return { title: paused.length ? `(${paused.length}) Runs` : "Runs", content, moving: open.length > paused.length };
}

const name = (run) => html("a.name", { href: runLink(run.id) }, run.title || run.id);

const pausedRun = (run) => html("p.needs", name(run), html("span.quiet", prose(run.reason)));

export const cost = (run) => `${dollars(run.spent?.usdMicros)}${run.costIncomplete ? "+" : ""}`;

function runTable(runs) {
  const row = (run) => {
    const { stepCount: total = 0, finishedStepCount: finished = 0 } = run;
    return [
      [name(run), html("div.quiet.small", `${run.project} · ${run.id}`)],
      badge(run.state),
      html("div.progress", meter(total, [tone(run.state), finished]), `${finished}/${total}`),
      cost(run),
      elapsed(run.createTime, run.endTime),
      when(run.createTime),
    ];
  };
  return table(["Run", "State", "Steps", "Cost", "Time", "Started"], runs.map(row));
}
