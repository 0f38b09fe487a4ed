// The tab's one stream from the controller. It alone says whether the screen is current, and what time it is.

import { ApiError, call, session, stream } from "./api.js";
import { redraw, reload, sleep, tick } from "./signals.js";

/** The controller speaks at least once a second. */
const STALE_AFTER_MS = 3000;
const GIVE_UP_AFTER_MS = 20_000;
const RETRY_MS = 1000;

/** What the stream has said of one run. */
class FollowedRun {
  /** @type {Run | undefined} Absent until all of its steps have come. */
  run;
  /** @type {RunCounts | undefined} */
  counts;
  /** @type {StepSummary[]} */
  steps = [];
  /** @type {ApiError | undefined} Why it cannot be followed. */
  error;

  /** @param {string} id */
  constructor(id) {
    this.id = id;
  }

  /** @param {Changes} changes */
  apply({ run, counts, steps }) {
    for (const step of steps) this.steps[step.index] = step;
    this.run = run ?? this.run;
    this.counts = counts ?? this.counts;
  }
}

export const connection = {
  /** @type {"connecting" | "live" | "stale" | "refused"} */
  state: "connecting",
  /** @type {ApiError | undefined} Why the token was refused. */
  refusal: undefined,
  /** @type {FollowedRun | undefined} */
  followed: undefined,
  /** The controller's clock in its latest message, or zero. */
  heardAt: 0,
};

/** The run that is followed. `app.js` draws a page only once all of this is there. */
export const followedRun = () =>
  /** @type {{ run: Run, counts: RunCounts, steps: StepSummary[] }} */ (connection.followed);

/** The browser's own clock may be wrong, so it only measures the time since the controller last spoke. */
let clockOffset = 0;
export const now = () => Date.now() + clockOffset;

let current = new AbortController();

/** @param {typeof connection.state} state */
function enter(state) {
  connection.state = state;
  redraw();
}

/** @param {string | undefined} runId */
export function follow(runId) {
  if (runId === connection.followed?.id && !connection.followed?.error) return;
  connection.followed = runId === undefined ? undefined : new FollowedRun(runId);
  reconnect();
}

/** @param {string | null} token */
export function useToken(token) {
  session.token = token;
  connection.refusal = undefined;
  connection.followed &&= new FollowedRun(connection.followed.id);
  // The sign-in form stays until the controller has answered, and the focus in it.
  if (!token || connection.state !== "refused") enter("connecting");
  reconnect();
}

/** A hidden tab gives its stream up, since a browser allows a host only six connections. */
export async function reconnect() {
  current.abort();
  current = new AbortController();
  const { signal } = current;
  if (document.hidden) return enter("connecting");
  while (!signal.aborted) {
    const error = await listen(signal).catch(ApiError.from);
    if (signal.aborted) return;
    if (error?.refusesToken) {
      session.info = null;
      connection.refusal = error;
      return enter("refused");
    }
    if (error?.isLasting && connection.followed && !connection.followed.error) {
      connection.followed.error = error;
      redraw();
    } else {
      enter("stale");
      await sleep(RETRY_MS);
    }
  }
}

/**
 * Reads one stream to its end.
 * @param {AbortSignal} signal
 * @returns {Promise<undefined>}
 */
async function listen(signal) {
  const silence = new AbortController();
  /** @type {number[]} */
  let timers = [];
  const expectWord = () => {
    timers.forEach(clearTimeout);
    timers = [
      setTimeout(() => signal.aborted || enter("stale"), STALE_AFTER_MS),
      setTimeout(() => silence.abort(), GIVE_UP_AFTER_MS),
    ];
  };
  const followed = connection.followed?.error ? undefined : connection.followed;
  /** @param {Changes} changes */
  const onChanges = (changes) => {
    expectWord();
    connection.heardAt = Date.parse(changes.time);
    clockOffset = connection.heardAt - Date.now();
    followed?.apply(changes);
    if (changes.more) return;
    enter("live");
    if (changes.changed) reload();
    tick();
  };
  expectWord();
  try {
    const info = await call("GetServerInfo");
    signal.throwIfAborted();
    session.info = info;
    await stream("WatchChanges", { runId: followed?.id }, onChanges, AbortSignal.any([signal, silence.signal]));
  } finally {
    timers.forEach(clearTimeout);
  }
}
