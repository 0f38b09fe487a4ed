// A run's steps from left to right, each in the column after the last one that it waits for.

import { html, svg } from "./dom.js";
import { clip, tone, word } from "./format.js";
import { empty, runLink } from "./parts.js";

const BOX = { width: 184, height: 48 };
const PITCH = { x: 226, y: 60 };
const MARGIN = 3;
const MAX_STEPS = 300;
const MAX_EDGES = 3000;

export function graph(run, steps, chosen) {
  if (steps.length > MAX_STEPS) return empty(`A graph of more than ${MAX_STEPS} steps is not drawn.`);
  const columns = columnsOf(steps);
  const rows = Math.max(...columns.map((column) => column.length));
  const places = new Map();
  columns.forEach((column, x) => {
    const top = (rows - column.length) / 2;
    for (const [y, step] of column.entries()) {
      places.set(step.id, { x: MARGIN + x * PITCH.x, y: MARGIN + (top + y) * PITCH.y });
    }
  });
  const pairs = steps.flatMap((step) => (step.after ?? []).map((id) => [places.get(id), places.get(step.id)]));
  const size = {
    width: 2 * MARGIN + (columns.length - 1) * PITCH.x + BOX.width,
    height: 2 * MARGIN + (rows - 1) * PITCH.y + BOX.height,
  };
  const edges = pairs.filter(([from]) => from).slice(0, MAX_EDGES).map(edge);
  const boxes = steps.map((step) => box(run, step, places.get(step.id), step === chosen));
  return html("div.scroll.tall", svg("svg.graph", size, svg("path.edge", { d: edges.join("") }), boxes));
}

function columnsOf(steps) {
  const byId = new Map(steps.map((step) => [step.id, step]));
  const depths = new Map();
  const depth = (id) => {
    if (!byId.has(id)) return -1;
    if (!depths.has(id)) depths.set(id, 1 + Math.max(-1, ...(byId.get(id).after ?? []).map(depth)));
    return depths.get(id);
  };
  const columns = [];
  for (const step of steps) {
    const x = depth(step.id);
    columns[x] ??= [];
    columns[x].push(step);
  }
  return columns;
}

function edge([from, to]) {
  const [start, bend] = [from.x + BOX.width, to.x - (PITCH.x - BOX.width)];
  const [y1, y2, middle] = [from.y + BOX.height / 2, to.y + BOX.height / 2, (bend + to.x) / 2];
  return `M${start} ${y1}H${bend}C${middle} ${y1} ${middle} ${y2} ${to.x} ${y2}`;
}

function box(run, step, { x, y }, isChosen) {
  return svg(
    `a.box.${tone(step.state)}`,
    { href: runLink(run.id, step.id), transform: `translate(${x} ${y})`, "aria-current": isChosen },
    svg("title", step.title),
    svg("rect", { ...BOX, rx: 8 }),
    svg("circle", { cx: 15, cy: 17, r: 4 }),
    svg(
      "svg",
      { width: BOX.width - 6, height: BOX.height },
      svg("text", { x: 26, y: 21 }, clip(step.title || step.id, 23)),
      svg("text.caption", { x: 26, y: 37 }, `${clip(step.id, 10)} · ${word(step.state)}`),
    ),
  );
}
