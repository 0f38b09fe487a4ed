// A run's attempts against time, with a lane for each slot that a node used at once.

import { runLink } from "../address.js";
import { html, svg } from "../dom.js";
import { duration, elapsed, endOf, tone, word } from "../format.js";
import { empty, scrolling } from "../parts.js";

const LANE = 26;
const TICKS = [0, 0.25, 0.5, 0.75, 1];
const MAX_ATTEMPTS = 300;

/** @typedef {AttemptSummary & { step: StepSummary, start: number, end: number }} Bar */

/** @type {(runId: string, steps: StepSummary[]) => Child} */
export function timeline(runId, steps) {
  /** @type {Map<string, Bar>} Under fan-out several steps list the same attempt. */
  const all = new Map();
  for (const step of steps) {
    for (const attempt of step.attempts) {
      all.set(attempt.id, { ...attempt, step, start: Date.parse(attempt.startTime), end: endOf(attempt.endTime) });
    }
  }
  const bars = [...all.values()].sort((a, b) => a.start - b.start).slice(-MAX_ATTEMPTS);
  if (!bars.length) return empty("Nothing has started yet.");
  const start = bars[0].start;
  const span = Math.max(1, ...bars.map((bar) => bar.end - start));

  const grid = () => TICKS.map((at) => svg("line.grid", { x1: `${100 * at}%`, x2: `${100 * at}%`, y2: "100%" }));
  const nodes = [...Map.groupBy(bars, (bar) => bar.node)].sort(([a], [b]) => a.localeCompare(b));
  const rows = nodes.map(([node, own]) => {
    const lanes = lanesOf(own);
    const shapes = lanes.map((lane, index) => lane.map((bar) => shape(runId, bar, index, { start, span })));
    const drawing = svg("svg", { key: node, height: lanes.length * LANE + 4 }, grid(), shapes);
    return [html("span.node", { key: node, title: node }, node), drawing];
  });
  const axis = html(
    "div.axis",
    TICKS.map((at) => html("span", duration(at * span))),
  );
  return [
    all.size > bars.length && html("p.quiet.small", `The latest ${bars.length} attempts.`),
    scrolling("div.scroll.tall", "The attempts on each node", html("div.timeline", rows, html("span"), axis)),
  ];
}

/** @param {Bar[]} bars */
function lanesOf(bars) {
  /** @type {Bar[][]} */
  const lanes = [];
  for (const bar of bars) {
    const free = lanes.find((lane) => lane[lane.length - 1].end <= bar.start);
    if (free) free.push(bar);
    else lanes.push([bar]);
  }
  return lanes;
}

/** @type {(runId: string, bar: Bar, lane: number, whole: { start: number, span: number }) => SVGElement} */
function shape(runId, bar, lane, { start, span }) {
  const percent = (/** @type {number} */ milliseconds) => `${Math.max(0, (100 * milliseconds) / span)}%`;
  const length = bar.end - bar.start;
  const place = {
    x: percent(bar.start - start),
    y: lane * LANE + 2,
    width: percent(Math.max(length, span / 300)),
    height: LANE - 4,
  };
  return svg(
    `a.bar.${tone(word(bar.state))}`,
    { key: bar.id, href: runLink(runId, bar.step.id), tabindex: -1 },
    svg("title", [bar.step.title, elapsed(bar.startTime, bar.endTime), word(bar.state)].join(" · ")),
    svg(
      "svg",
      place,
      svg("rect", { width: "100%", height: "100%", rx: 5 }),
      length > span / 25 && svg("text", { x: 8, y: 15 }, bar.step.title),
    ),
  );
}
