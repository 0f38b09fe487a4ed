// What a step changed, a file at a time.

import { stream } from "../api.js";
import { html, show } from "../dom.js";
import { decode } from "../format.js";
import { Loader } from "../loader.js";
import { empty, prose } from "../parts.js";

/** A node makes the patch from a running turn's files, which is too much work to ask for each second. */
const REST_MS = 5000;
/** Files are open until they have this many lines together. The others are drawn when they are opened. */
const LINES_OPEN = 1500;
/** @type {Record<string, string>} */
const LINE_KINDS = { "+": ".added", "-": ".removed", "@": ".hunk", "\\": ".hunk" };

/** @typedef {{ name: string, lines: string[], version: number }} File */

export class Diff {
  /** @type {File[] | undefined} */
  #files;
  #isCut = false;
  #isOutdated = false;
  #versions = 0;
  loader;

  /** @param {{ runId: string, stepId: string }} ids */
  constructor(ids) {
    this.loader = new Loader(REST_MS, async () => {
      /** @type {Patch[]} */
      const patches = [];
      await stream("ReadDiff", ids, (patch) => patches.push(patch));
      this.#isCut = patches.some((patch) => patch.truncated);
      this.#isOutdated = patches.some((patch) => patch.outdated);
      const texts = patches.flatMap(({ patch }) => decode(patch).split(/(?<=\n)(?=diff --git )/));
      this.#files = texts.filter(Boolean).map((text) => this.#fileOf(text));
    });
  }

  /**
   * A file that has not changed keeps its version, and so its element.
   * @param {string} text
   */
  #fileOf(text) {
    const all = text.replace(/\n$/, "").split("\n");
    const firstHunk = all.findIndex((line) => line.startsWith("@@"));
    const header = firstHunk < 0 ? all : all.slice(0, firstHunk);
    const isPlumbing = (/** @type {string} */ line) => /^(diff --git|index|---|\+\+\+) /.test(line);
    const remarks = header
      .filter((line) => !isPlumbing(line) && line !== "new file mode 100644")
      .map((line) => `\\ ${line}`);
    const lines = [...remarks, ...all.slice(header.length)];
    const name = nameIn(header);
    const same = this.#files?.find((file) => file.name === name && file.lines.join("\n") === lines.join("\n"));
    return same ?? { name, lines, version: ++this.#versions };
  }

  view() {
    if (this.loader.error) return html("p.quiet", prose(this.loader.error.message));
    if (!this.#files) return empty("Loading…");
    if (!this.#files.length && !this.#isOutdated) return empty("No file has changed.");
    let linesSoFar = 0;
    const files = this.#files.map((file) => {
      linesSoFar += file.lines.length;
      const isOpen = linesSoFar <= LINES_OPEN;
      return html("div", { key: file.version, once: () => fileView(file, isOpen) });
    });
    return [
      this.#isOutdated && html("p.reason.warn", "Its node is not answering, so only its saved work can be shown."),
      files,
      this.#isCut && html("p.reason.warn", "The patch is cut at 2 MiB. Fetch the branch to see the rest."),
    ];
  }
}

/** @param {string[]} header The lines before a file's first hunk. */
function nameIn(header) {
  const named = header.findLast((line) => /^(\+\+\+|---) "?[ab]\//.test(line));
  if (named)
    return named
      .slice(4)
      .replace(/[ab]\//, "")
      .trimEnd();
  // A binary file, a new mode or a plain move has no such line.
  return header[0].replace(/^.* ("?)b\//, "$1");
}

/** @type {(file: File, isOpen: boolean) => HTMLElement} */
function fileView({ name, lines }, isOpen) {
  const count = (/** @type {string} */ sign) => lines.filter((line) => line.startsWith(sign)).length;
  const body = html("div.lines");
  const fill = () => body.hasChildNodes() || show(body, numbered(lines));
  if (isOpen) fill();
  const summary = html("summary", html("b", visible(name)), " ", html("span.quiet", `+${count("+")} −${count("-")}`));
  return html("details.file", { open: isOpen && "", ontoggle: fill }, summary, body);
}

/** @param {string[]} lines Each is numbered as in the new file. */
function numbered(lines) {
  let next = 0;
  return lines.map((line) => {
    const hunk = line.match(/^@@ \S+ \+(\d+)/);
    if (hunk) next = Number(hunk[1]);
    const number = /^[ +]/.test(line) && next++;
    return html(`div.line${LINE_KINDS[line[0]] ?? ""}`, html("span.number", number), html("span", visible(line)));
  });
}

/** @param {string} text Control characters, and those that turn text around, are spelled out for a reviewer. */
function visible(text) {
  return text.replaceAll(
    /(?![\t\r])[\p{Control}\p{Bidi_Control}]/gu,
    (hidden) => `⟨U+${hidden.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`,
  );
}
