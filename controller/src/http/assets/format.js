// Numbers, times and states as people read them.

import { now } from "./connection.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const dateAndTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const day = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });
/** @type {[string, number][]} */
const UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];

/** @param {string | number} number */
export const tokens = (number) => `${compact.format(Number(number))} tokens`;
/** @type {(number: string | number, noun: string) => string} */
export const plural = (number, noun) => `${number} ${noun}${Number(number) === 1 ? "" : "s"}`;
/** @param {string} time */
export const moment = (time) => dateAndTime.format(new Date(time));
/** @param {number} time */
export const timeOfDay = (time) => clock.format(time);
/** @param {string} time */
export const dayName = (time) => day.format(new Date(time));

/**
 * As the command line prints them: cents, with two more places for small amounts that need them.
 * @param {string | number} micros
 */
export function dollars(micros) {
  const amount = Number(micros);
  return `$${(amount / 1e6).toFixed(amount < 1e6 && amount % 1e4 !== 0 ? 4 : 2)}`;
}

/** How to write an amount in each unit of a budget. */
export const IN_UNIT = { usdMicros: dollars, tokens };

/** @param {Cost} cost */
export function cost({ spent, estimatedUsdMicros, costIncomplete }) {
  if (costIncomplete && Number(spent.usdMicros) === 0) return "unknown";
  const estimate = Number(estimatedUsdMicros) > 0 ? ` (${dollars(estimatedUsdMicros)} estimated)` : "";
  return `${dollars(spent.usdMicros)}${estimate}${costIncomplete ? " + unknown" : ""}`;
}

/** @param {Run} run */
export const runCost = (run) => cost({ ...run, estimatedUsdMicros: run.estimated.usdMicros });

/**
 * The two largest units, such as `3h 20m`.
 * @param {number} milliseconds
 */
export function duration(milliseconds) {
  if (milliseconds > 0 && milliseconds < 950) return `${Math.round(milliseconds)}ms`;
  if (milliseconds < 9950) return `${Number((Math.max(0, milliseconds) / 1000).toFixed(1))}s`;
  const seconds = Math.round(milliseconds / 1000);
  const [[unit, size], smaller] = UNITS.filter(([, size]) => seconds >= size);
  const rest = smaller && Math.floor((seconds % size) / smaller[1]);
  return `${Math.floor(seconds / size)}${unit}${rest ? ` ${rest}${smaller[0]}` : ""}`;
}

/** @param {string} [time] What has not ended ends now. */
export const endOf = (time) => (time ? Date.parse(time) : now());
/** @type {(start: string, end?: string) => string} */
export const elapsed = (start, end) => duration(endOf(end) - Date.parse(start));

/** @param {string} time */
export function relative(time) {
  const ahead = Date.parse(time) - now();
  if (Math.abs(ahead) < 10_000) return ahead > 1000 ? "in a moment" : "just now";
  // Seconds that tick beside minutes only distract.
  const span = duration(Math.abs(ahead)).replace(/ \d+s$/, "");
  return ahead > 0 ? `in ${span}` : `${span} ago`;
}

/** `STEP_STATE_AWAITING_APPROVAL` as `awaiting approval`. */
export function word(value = "") {
  const prefix = /^([A-Z]+_(STATE|KIND|REASON)|PHASE|PERIOD|ROLE)_/;
  return value.replace(prefix, "").toLowerCase().replaceAll("_", " ").replace("canceled", "cancelled");
}

/** @param {Run} run */
export function runState(run) {
  if (run.ending) return "ending";
  return run.pauseRequested && run.state === "RUN_STATE_RUNNING" ? "pausing" : word(run.state);
}

/** @type {Record<string, string>} */
const WAITS = {
  WAIT_REASON_SIGN_OFF: "awaiting sign-off",
  WAIT_REASON_ANSWER: "awaiting an answer",
  WAIT_REASON_BUDGET: "held by a budget",
  WAIT_REASON_OPERATOR: "held",
};

/** @param {{ state: string, waitReason?: string }} step */
export const stepState = ({ state, waitReason = "" }) => WAITS[waitReason] ?? word(state);

const TONES = {
  active: /^running/,
  good: /^(succeeded|done|ready)/,
  warn: /^(paus|ending|awaiting|held|asked|draining|stopping|silent|parked|no node)/,
  bad: /^(failed|unavailable|reached|sidelined)/,
};

/** @param {string} state In words. The result is the CSS class that colours it. */
export const tone = (state) => Object.entries(TONES).find(([, words]) => words.test(state))?.[0] ?? "idle";

/** @param {string} base64 Protobuf `bytes`. */
export function decode(base64) {
  return new TextDecoder().decode(Uint8Array.from(atob(base64), (character) => character.charCodeAt(0)));
}

/** @param {string} text What a program printed. The result has no colour codes or other escape sequences. */
export function plain(text) {
  // biome-ignore lint/suspicious/noControlCharactersInRegex: these sequences are made of them.
  return text.replaceAll(/\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*\x07?)|[\x00-\x08\x0b-\x1f]/g, "");
}

/** @type {(text: string, length: number) => string} */
export function clip(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}
