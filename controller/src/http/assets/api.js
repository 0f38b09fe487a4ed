// The controller's API, as protobuf JSON, and the token that it is called with.

const ROLES = ["ROLE_VIEWER", "ROLE_SUBMITTER", "ROLE_ADMIN"];
const CALL_TIMEOUT_MS = 20_000;
const MAX_PAGES = 50;
/** gRPC's status codes. */
const CODES = { invalid: 3, notFound: 5, forbidden: 7, unavailable: 14, unauthenticated: 16 };

/** The token lasts as long as the tab. It is no cookie, so no other site can make the browser send it. */
export const session = {
  /** @type {ServerInfo | null} */
  info: null,
  get token() {
    return sessionStorage.getItem("token");
  },
  set token(token) {
    this.info = null;
    if (token) sessionStorage.setItem("token", token);
    else sessionStorage.removeItem("token");
  },
  /**
   * Only decides which buttons are shown; the controller does the refusing.
   * @param {string} role One of `ROLES`, or `fleet` for an administrator of all projects.
   * @returns {boolean}
   */
  has(role) {
    if (role === "fleet") return this.has("ROLE_ADMIN") && !this.info?.caller.projects.length;
    return ROLES.indexOf(this.info?.caller.role ?? "") >= ROLES.indexOf(role);
  },
};

export class ApiError extends Error {
  /**
   * @param {{ code: number, message: string }} status
   * @param {boolean} wantsLink Only the link that a local command printed can sign in, and no token can.
   */
  constructor({ code, message }, wantsLink = false) {
    super(message);
    this.wantsLink = wantsLink;
    this.refusesToken = code === CODES.unauthenticated || code === CODES.forbidden;
    /** Asking again would give the same answer. */
    this.isLasting = code === CODES.invalid || code === CODES.notFound;
  }

  /** @param {unknown} error Anything that is no answer of the controller's counts as its being out of reach. */
  static from(error) {
    if (error instanceof ApiError) return error;
    return new ApiError({ code: CODES.unavailable, message: "The controller cannot be reached." });
  }
}

/**
 * @param {string} method
 * @param {object} request
 * @param {AbortSignal} signal
 */
async function post(method, request, signal) {
  const headers = new Headers({ "content-type": "application/json" });
  if (session.token) headers.set("authorization", `Bearer ${session.token}`);
  const response = await fetch(`api/${method}`, { method: "POST", headers, body: JSON.stringify(request), signal });
  if (response.ok) return response;
  const { error } = await response.json();
  throw new ApiError(error, response.headers.get("www-authenticate")?.includes("link"));
}

/**
 * Makes a call that changes something.
 * @param {string} method
 * @param {object} request
 * @returns {Promise<{ run?: Run }>}
 */
export async function command(method, request) {
  try {
    return await (await post(method, request, AbortSignal.timeout(CALL_TIMEOUT_MS))).json();
  } catch (error) {
    throw ApiError.from(error);
  }
}

/**
 * @template {keyof Replies} M
 * @param {M} method
 * @param {object} request
 */
export const call = (method, request = {}) => /** @type {Promise<Replies[M]>} */ (command(method, request));

/**
 * Every page of a list.
 * @template {"ListNodes" | "ListAccounts" | "ListBudgets"} M
 * @param {M} method
 * @param {object} request
 */
export async function allPages(method, request = {}) {
  /** @type {Replies[M][]} */
  const pages = [];
  let pageToken = "";
  do {
    const page = await call(method, { ...request, pageToken });
    pages.push(page);
    pageToken = page.nextPageToken;
  } while (pageToken && pages.length < MAX_PAGES);
  return pages;
}

/**
 * Gives each message of a stream to `onMessage`, until it ends or `signal` aborts it.
 * @template {keyof Replies} M
 * @param {M} method
 * @param {object} request
 * @param {(message: Replies[M]) => void} onMessage
 * @param {AbortSignal} signal
 */
export async function stream(method, request, onMessage, signal = AbortSignal.timeout(3 * CALL_TIMEOUT_MS)) {
  const unreachable = (/** @type {unknown} */ error) => Promise.reject(ApiError.from(error));
  const { body } = await post(method, request, signal).catch(unreachable);
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (reader) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const message of lines.map((line) => JSON.parse(line))) {
      if (message.error) throw new ApiError(message.error);
      onMessage(message);
    }
  }
}
