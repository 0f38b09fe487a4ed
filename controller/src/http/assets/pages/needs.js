// Everything that waits for a person, across runs.

import { call } from "../api.js";
import { html } from "../dom.js";
import { card, empty } from "../parts.js";
import { concernList } from "../views/concerns.js";

/** @returns {Page} */
export function needsPage() {
  /** @type {Concerns} */
  let list;
  return {
    async load() {
      list = await call("ListConcerns");
    },
    view() {
      const items = list.total > 0 ? concernList(list, { namesRun: true }) : empty("Nothing needs you.");
      return { title: "Needs you", content: [html("h1.unseen", "Needs you"), card("Needs you", items)] };
    },
  };
}
