// Numbers, times and states as people read them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const cents = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const UNITS = [["d", 86_400], ["h", 3600], ["m", 60], ["s", 1]];

export const count = (number = 0) => compact.format(Number(number));
export const plural = (number, noun) => `${number} ${noun}${Number(number) === 1 ? "" : "s"}`;
export const sum = (items, value) => items.reduce((total, item) => total + Number(value(item) ?? 0), 0);
export const moment = (time) => clock.format(new Date(time));

export function dollars(micros = 0) {
  return micros > 0 && micros < 5000 ? "<$0.01" : cents.format(micros / 1e6);
}

/** The two largest units, such as `3h 20m`. */
export function duration(milliseconds) {
  if (milliseconds > 0 && milliseconds < 950) return `${Math.round(milliseconds)}ms`;
  if (milliseconds < 9950) return `${Number((Math.max(0, milliseconds) / 1000).toFixed(1))}s`;
  const seconds = Math.round(milliseconds / 1000);
  const first = UNITS.findIndex(([, size]) => seconds >= size);
  const [[unit, size], [restUnit, restSize] = []] = UNITS.slice(first);
  const rest = Math.floor((seconds % size) / restSize);
  return `${Math.floor(seconds / size)}${unit}${rest ? ` ${rest}${restUnit}` : ""}`;
}

/** What has not ended ends now. */
export const endOf = (time) => (time ? Date.parse(time) : Date.now());
export const elapsed = (start, end) => duration(endOf(end) - Date.parse(start));

export function relative(time) {
  const ahead = Date.parse(time) - Date.now();
  if (Math.abs(ahead) < 10_000) return ahead > 0 ? "in a moment" : "just now";
  const [largest] = duration(Math.abs(ahead)).split(" ");
  return ahead > 0 ? `in ${largest}` : `${largest} ago`;
}

/** `STEP_STATE_AWAITING_APPROVAL` as `awaiting approval`. */
export function word(value = "") {
  const prefix = /^(\w+?_STATE|FAILURE_CATEGORY|FAILURE_CAUSE|PHASE|PERIOD|ROLE)_/;
  return value.replace(prefix, "").toLowerCase().replaceAll("_", " ");
}

const TONES = {
  active: ["running"],
  good: ["succeeded", "done", "ready"],
  warn: ["paused", "awaiting approval", "draining", "silent", "parked"],
  bad: ["failed", "unavailable"],
};

/** The CSS class that colours a state. */
export const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(word(state))) ?? "idle";

/** Protobuf `bytes` as text, without terminal colours. */
export function text(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  // biome-ignore lint/suspicious/noControlCharactersInRegex: a colour code begins with ESC.
  return new TextDecoder().decode(bytes).replaceAll(/\x1b\[[0-9;?]*[A-Za-z]/g, "");
}

export const clip = (string, length) => {
  const characters = [...string];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : string;
};
