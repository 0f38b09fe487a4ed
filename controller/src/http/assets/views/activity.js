// What one attempt said and did, read on from where the last read ended.

import { stream } from "../api.js";
import { html } from "../dom.js";
import { clip, plain, plural } from "../format.js";
import { Loader } from "../loader.js";
import { empty, output, prose, scrolling } from "../parts.js";
import { redraw } from "../signals.js";

const REST_MS = 500;
const ENTRIES_AT_FIRST = 300;
const CALLS = ["ACTIVITY_KIND_TOOL", "ACTIVITY_KIND_COMMAND"];

export class Feed {
  /** @type {Activity[]} A call's result takes the place of its start. */
  #entries = [];
  #offset = "0";
  #shown = ENTRIES_AT_FIRST;
  #hasEnded = false;
  /** All of it has been read, and no more will come. */
  #isComplete = false;
  #loader = new Loader(REST_MS, () => this.#read());
  #attemptId;

  /** @param {string} attemptId */
  constructor(attemptId) {
    this.#attemptId = attemptId;
  }

  /** @param {boolean} hasEnded Whether the attempt has. */
  update(hasEnded) {
    const isHopeless = this.#hasEnded && this.#loader.error?.isLasting;
    this.#hasEnded = hasEnded;
    if (!this.#isComplete && !isHopeless) this.#loader.soon();
  }

  async #read() {
    const hadEnded = this.#hasEnded;
    await stream("ReadActivity", { attemptId: this.#attemptId, offset: this.#offset }, ({ entries, nextOffset }) => {
      for (const entry of entries) this.#add(entry);
      this.#offset = nextOffset;
    });
    this.#isComplete = hadEnded;
  }

  /** @param {Activity} entry */
  #add(entry) {
    const isItsStart = (/** @type {Activity} */ other) =>
      other.result === undefined && other.kind === entry.kind && other.tool === entry.tool && other.text === entry.text;
    const start = entry.result === undefined ? -1 : this.#entries.findLastIndex(isItsStart);
    if (start < 0) this.#entries.push(entry);
    else this.#entries[start] = entry;
  }

  /** @param {string} label */
  view(label) {
    const { error } = this.#loader;
    const problem = error && html("p.quiet", prose(error.message));
    if (!this.#entries.length) return problem || empty(this.#isComplete ? "It said and did nothing." : "Nothing yet.");
    const first = Math.max(0, this.#entries.length - this.#shown);
    const onclick = () => {
      this.#shown *= 4;
      redraw();
    };
    const items = this.#entries.slice(first).map((entry, place) => {
      const isRunning = entry.result === undefined && !this.#hasEnded;
      const key = `${this.#attemptId} ${first + place} ${entry.result === undefined} ${isRunning}`;
      return html("li", { key, once: () => item(entry, isRunning) });
    });
    const earlier = first > 0 && html("button", { onclick }, `Show more of the ${plural(first, "earlier line")}`);
    return [scrolling("div.feed.from-end", label, html("div", earlier, html("ol", items))), problem];
  }
}

/** @type {(entry: Activity, isRunning: boolean) => HTMLElement} */
function item({ kind, tool, text, result, failed }, isRunning) {
  if (kind === "ACTIVITY_KIND_SPEECH") return html("p.speech", plain(text));
  if (kind === "ACTIVITY_KIND_NOTICE") return html("p.reason.warn", plain(text));
  if (!CALLS.includes(kind)) return html("pre", plain(text));

  const call = [html("b", kind === "ACTIVITY_KIND_TOOL" ? plain(tool) : "$"), " ", plain(text)];
  const printed = plain(result ?? "").trim();
  if (!printed) {
    const ending = result === undefined ? isRunning && html("span.badge.active", "running") : outcome(failed, "ok");
    return html("p.call", call, " ", ending);
  }
  const lastLine = clip(printed.slice(printed.lastIndexOf("\n") + 1), 80);
  return html(
    "details.call",
    { open: failed && "" },
    html("summary", call, " ", outcome(failed, lastLine)),
    output("Its result", printed),
  );
}

/** @type {(failed: boolean, summary: string) => HTMLElement} */
const outcome = (failed, summary) => (failed ? html("span.badge.bad", "failed") : html("span.quiet", `→ ${summary}`));
