// The address, which holds all that says what is on the screen: `#/runs/RUN/STEP?name=value`.

/** The parts of the path, and the query. A part that is not validly escaped stands for itself. */
export function address() {
  const [path, query = ""] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  const decode = (/** @type {string} */ part) => new URLSearchParams(`part=${part}`).get("part") ?? "";
  return { path, parts: path.split("/").map(decode), query: new URLSearchParams(query) };
}

/** @param {string} name */
export const parameter = (name) => address().query.get(name) ?? "";

/**
 * A link to this page with some parameters changed. An empty value removes one.
 * @param {Record<string, string>} changes
 */
export function withParameters(changes) {
  const { path, query } = address();
  for (const [name, value] of Object.entries(changes)) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  return `#/${path}${query.size ? `?${query}` : ""}`;
}

/**
 * @param {string} run
 * @param {string} [step]
 */
export function runLink(run, step) {
  return `#/runs/${encodeURIComponent(run)}${step ? `/${encodeURIComponent(step)}` : ""}`;
}
