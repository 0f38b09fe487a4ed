// A run's steps from left to right, in the places that the controller has given them.

import { runLink } from "../address.js";
import { svg } from "../dom.js";
import { clip, stepState, tone } from "../format.js";
import { scrolling } from "../parts.js";

/** The tones of the boxes that the graph opens on, most pressing first. */
const PRESSING = [".bad", ".warn", ".active", ""];

/** @type {(runId: string, layout: Graph, steps: StepSummary[]) => HTMLElement} */
export function graph(runId, { width, height, boxes, lines }, steps) {
  const byId = new Map(steps.map((step) => [step.id, step]));
  const shapes = boxes.map((place) => {
    const step = byId.get(place.stepId);
    return step ? box(runId, step, place) : junction(place);
  });
  const paths = lines.map(({ points }) => svg("path.edge", { d: path(points) }));
  return scrolling("div.scroll.tall", "The graph of the steps", svg("svg.graph", { width, height }, paths, shapes));
}

/** Scrolls the graph, and not the page, to the step that most needs a look. */
export function scrollToPressingStep() {
  const box = PRESSING.map((tone) => document.querySelector(`.graph .box${tone}`)).find(Boolean);
  const frame = box?.closest(".scroll");
  if (!box || !frame) return;
  const [inner, outer] = [box, frame].map((element) => element.getBoundingClientRect());
  frame.scrollBy(
    inner.x - outer.x - (outer.width - inner.width) / 2,
    inner.y - outer.y - (outer.height - inner.height) / 2,
  );
}

/** @param {Point[]} points Each curve leaves and arrives level, and stays between its two points. */
function path(points) {
  const pieces = points.map(({ x, y }, index) => {
    const before = points[index - 1];
    if (!before) return `M${x} ${y}`;
    const middle = (before.x + x) / 2;
    return `C${middle} ${before.y} ${middle} ${y} ${x} ${y}`;
  });
  return pieces.join("");
}

/** @param {GraphBox} place */
function junction({ x, y, width, height }) {
  return svg("circle.junction", { cx: x + width / 2, cy: y + height / 2, r: width / 2 });
}

/** @type {(runId: string, step: StepSummary, place: GraphBox) => SVGElement} */
function box(runId, step, { x, y, width, height }) {
  const state = stepState(step);
  return svg(
    `a.box.${tone(state)}`,
    // The list of steps has the same links, so the keyboard need not pass through these too.
    { href: runLink(runId, step.id), transform: `translate(${x} ${y})`, tabindex: -1 },
    svg("title", step.title),
    svg("rect", { width, height, rx: 8 }),
    svg("circle", { cx: 15, cy: 17, r: 4 }),
    svg(
      "svg",
      { width: width - 6, height },
      svg("text", { x: 26, y: 21 }, clip(step.title || step.id, 22)),
      svg("text.caption", { x: 26, y: 37 }, `${clip(step.id, 9)} · ${state}`),
    ),
  );
}
