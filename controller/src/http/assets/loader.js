// Repeats a read whenever it is asked to, but never so often that it keeps the controller busy.

import { ApiError } from "./api.js";
import { redraw } from "./signals.js";

/** After a read, it rests for this many times as long as the read took. */
const REST_FACTOR = 4;
const LONGEST_REST_MS = 5000;

export class Loader {
  /** @type {ApiError | undefined} From the latest read. */
  error;
  /** @type {"idle" | "reading" | "resting" | "stopped"} */
  #state = "idle";
  /** @type {"no" | "soon" | "now"} */
  #wanted = "no";
  #restTimer = 0;
  #restMs;
  #read;

  /**
   * @param {number} restMs The shortest rest between two reads.
   * @param {() => Promise<void>} read
   */
  constructor(restMs, read) {
    this.#restMs = restMs;
    this.#read = read;
  }

  /** Reads again once the rest is over. */
  soon() {
    if (this.#state === "idle") this.#run();
    else if (this.#wanted === "no") this.#wanted = "soon";
  }

  /** Reads again with no rest, since a person is waiting. */
  now() {
    if (this.#state === "idle" || this.#state === "resting") this.#run();
    else this.#wanted = "now";
  }

  stop() {
    clearTimeout(this.#restTimer);
    this.#state = "stopped";
  }

  async #run() {
    clearTimeout(this.#restTimer);
    this.#state = "reading";
    this.#wanted = "no";
    const began = performance.now();
    try {
      await this.#read();
      this.error = undefined;
    } catch (error) {
      if (!(error instanceof ApiError)) reportError(error);
      this.error = ApiError.from(error);
    }
    this.#rest(performance.now() - began);
  }

  /** @param {number} tookMs */
  #rest(tookMs) {
    if (this.#state === "stopped") return;
    this.#state = "resting";
    const restMs = Math.min(Math.max(this.#restMs, REST_FACTOR * tookMs), LONGEST_REST_MS);
    const wake = () => {
      this.#state = "idle";
      if (this.#wanted !== "no") this.#run();
    };
    this.#restTimer = setTimeout(wake, this.#wanted === "now" ? 0 : restMs);
    redraw();
  }
}
