// The controller's API, as protobuf JSON: absent fields are zero, and 64-bit numbers are strings.

const ROLES = ["ROLE_VIEWER", "ROLE_SUBMITTER", "ROLE_ADMIN"];
const CALL_TIMEOUT_MS = 20_000;
const MAX_PAGES = 50;

/** The token lasts as long as the tab. It is no cookie, so no other site can make the browser send it. */
export const session = {
  info: null,
  get token() {
    return sessionStorage.getItem("token");
  },
  set token(token) {
    this.info = null;
    if (token) sessionStorage.setItem("token", token);
    else sessionStorage.removeItem("token");
  },
  /** Only decides which buttons are shown; the controller does the refusing. */
  has(role) {
    return ROLES.indexOf(this.info?.caller.role) >= ROLES.indexOf(role);
  },
};

async function post(method, request, signal) {
  const headers = { "content-type": "application/json" };
  if (session.token) headers.authorization = `Bearer ${session.token}`;
  const options = { method: "POST", headers, body: JSON.stringify(request), signal };
  const response = await fetch(`api/${method}`, options).catch(() => {
    throw new Error("The controller cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The controller answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function call(method, request = {}) {
  return (await post(method, request, AbortSignal.timeout(CALL_TIMEOUT_MS))).json();
}

/** The `field` of every page of a list. */
export async function list(method, field, request = {}) {
  const pages = [await call(method, request)];
  while (pages.at(-1).nextPageToken && pages.length < MAX_PAGES) {
    pages.push(await call(method, { ...request, pageToken: pages.at(-1).nextPageToken }));
  }
  return pages.flatMap((page) => page[field] ?? []);
}

/** Calls `onNews` whenever the event log grows, until the stream ends or `signal` aborts it. */
export async function followLog(onNews, signal) {
  const { runs = [] } = await call("ListRuns");
  const afterSequence = Math.max(0, ...runs.map((run) => Number(run.eventSequence ?? 0)));
  const reader = (await post("StreamEvents", { afterSequence, follow: true }, signal)).body.getReader();
  do onNews();
  while (!(await reader.read()).done);
}
