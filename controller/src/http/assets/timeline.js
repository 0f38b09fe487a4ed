// A run's attempts against time, with a lane for each slot that a node used at once.

import { html, svg } from "./dom.js";
import { duration, elapsed, endOf, word } from "./format.js";
import { empty, runLink } from "./parts.js";

const LANE = 26;
const TICKS = [0, 0.25, 0.5, 0.75, 1];
const MAX_ATTEMPTS = 1000;

export function timeline(run, steps) {
  const entries = steps.flatMap((step) => (step.attempts ?? []).map((attempt) => ({ ...attempt, step })));
  // Under fan-out several steps list the same attempt.
  const attempts = [...new Map(entries.map((attempt) => [attempt.id, attempt])).values()]
    .map((attempt) => ({ ...attempt, start: Date.parse(attempt.startTime), end: endOf(attempt.endTime) }))
    .sort((a, b) => a.start - b.start)
    .slice(-MAX_ATTEMPTS);
  if (!attempts.length) return empty("Nothing has started yet.");
  const start = attempts[0].start;
  const span = Math.max(1, ...attempts.map((attempt) => attempt.end - start));
  const percent = (milliseconds) => `${Math.max(0, (100 * milliseconds) / span)}%`;

  const place = (attempt, lane) => ({
    x: percent(attempt.start - start),
    y: lane * LANE + 2,
    width: percent(Math.max(attempt.end - attempt.start, span / 300)),
    height: LANE - 4,
  });
  const bar = (attempt, lane) =>
    svg(
      `a.bar.${attempt.failure ? "bad" : attempt.endTime ? "good" : "active"}`,
      { href: runLink(run.id, attempt.step.id) },
      svg("title", describe(attempt)),
      svg(
        "svg",
        place(attempt, lane),
        svg("rect", { width: "100%", height: "100%", rx: 5 }),
        attempt.end - attempt.start > span / 25 && svg("text", { x: 8, y: 15 }, attempt.step.title),
      ),
    );
  const grid = () => TICKS.map((at) => svg("line.grid", { x1: `${100 * at}%`, x2: `${100 * at}%`, y2: "100%" }));
  const nodes = [...Map.groupBy(attempts, (attempt) => attempt.node)].sort(([a], [b]) => a.localeCompare(b));
  const rows = nodes.map(([node, own]) => {
    const lanes = lanesOf(own);
    const bars = lanes.map((lane, index) => lane.map((attempt) => bar(attempt, index)));
    return [html("span.node", { title: node }, node), svg("svg", { height: lanes.length * LANE + 4 }, grid(), bars)];
  });
  const axis = html("div.axis", TICKS.map((at) => html("span", duration(at * span))));
  return html("div.scroll.tall", html("div.timeline", rows, html("span"), axis));
}

function lanesOf(attempts) {
  const lanes = [];
  for (const attempt of attempts) {
    const free = lanes.find((lane) => lane.at(-1).end <= attempt.start);
    if (free) free.push(attempt);
    else lanes.push([attempt]);
  }
  return lanes;
}

function describe({ step, startTime, endTime, failure }) {
  return [step.title, elapsed(startTime, endTime), word(failure?.category)].filter(Boolean).join(" · ");
}
