// Nodes with what they run, and the vendor accounts that they use.

import { drainNode, resumeAccount, resumeNode } from "../actions/fleet.js";
import { runLink } from "../address.js";
import { allPages } from "../api.js";
import { buttons } from "../buttons.js";
import { html } from "../dom.js";
import { word } from "../format.js";
import { badge, card, chip, empty, failure, meter, table, when } from "../parts.js";

/** @returns {Page} */
export function fleetPage() {
  /** @type {FleetNode[]} */
  let nodes;
  /** @type {Account[]} */
  let accounts;
  return {
    async load() {
      const [nodePages, accountPages] = await Promise.all([allPages("ListNodes"), allPages("ListAccounts")]);
      nodes = nodePages.flatMap((page) => page.nodes);
      accounts = accountPages.flatMap((page) => page.accounts);
    },
    view() {
      const nodeTable = table(["Node", "State", "Running", "Providers", "Isolation", "Actions"], nodes.map(nodeRow));
      const accountTable = table(["Account", "State", "Turns", "Actions"], accounts.map(accountRow));
      const content = [
        html("h1.unseen", "Fleet"),
        card(
          "Nodes",
          nodes.length > 0 ? nodeTable : empty("None has joined. Start one with ", html("code", "remuda node")),
        ),
        card("Accounts", accounts.length > 0 ? accountTable : empty("No node offers a provider yet.")),
      ];
      return { title: "Fleet", content };
    },
  };
}

/** @param {FleetNode} node */
function nodeRow(node) {
  const { name, version, slots, runningAttempts, work, offers, sidelined, sidelinedUntil } = node;
  const labels = Object.entries(node.labels).map(([key, value]) => `${key}=${value}`);
  const steps = work.map(({ attemptId, runId, stepId, title }) =>
    html(
      "li",
      { key: attemptId },
      html("a", { href: runLink(runId, stepId) }, stepId ? title : `A merge for ${title}`),
    ),
  );
  const troubles = Object.keys(sidelined)
    .sort()
    .map((binding) =>
      failure(
        sidelined[binding],
        html("p", html("b", binding), " is sidelined, and is tried again ", when(sidelinedUntil[binding]), "."),
      ),
    );
  const canResume = !node.stopping && (node.drained || troubles.length > 0);
  const cells = [
    [html("span.name", name), html("div.quiet.small", `version ${version}`), html("div.row", labels.sort().map(chip))],
    html("div.stack.tight", stateOf(node)),
    html(
      "div",
      html("div.progress", meter(slots, ["active", runningAttempts]), `${runningAttempts}/${slots}`),
      html("ul.small", steps),
    ),
    html(
      "div.stack.tight",
      html(
        "div.row",
        offers.map((offer) => chip(offer.name)),
      ),
      node.signedOut.map((binding) => html("p.quiet.small", `${binding} has no login or key`)),
      troubles,
    ),
    isolationOf(node),
    buttons(canResume && resumeNode(name), node.state === "NODE_STATE_READY" && drainNode(name)),
  ];
  return { key: name, cells };
}

/** @param {FleetNode} node */
function stateOf({ state, stopping, drained, unavailable, lastSeenTime }) {
  if (state === "NODE_STATE_DRAINING" && stopping) {
    return [badge("stopping"), html("p.quiet.small", "It was told to stop on its host, and ends once its turns have.")];
  }
  const isAway = state === "NODE_STATE_SILENT" || state === "NODE_STATE_OFFLINE";
  const note = isAway && html("p.quiet.small", "last heard ", when(lastSeenTime), drained && ", and drained");
  return [badge(word(state)), note, unavailable && failure(unavailable)];
}

/** @param {FleetNode} node */
function isolationOf({ containment, system }) {
  const has = (/** @type {string} */ name) => containment.includes(name);
  const withoutSandbox =
    has("landlock") || has("mount_namespace") ? "can confine, but not sandbox" : "cannot isolate turns";
  const mechanisms = [system, ...containment.filter((name) => name !== "sandbox").map(word)];
  return html("div", has("sandbox") ? "can sandbox" : withoutSandbox, html("p.quiet.small", mechanisms.join(", ")));
}

/** @param {Account} account */
function accountRow({ name, runningAttempts, maxConcurrent, parkedUntilTime, parkedFor, hasReadyNode }) {
  const state = parkedUntilTime
    ? [badge("parked"), html("p.quiet.small", "next try ", when(parkedUntilTime)), parkedFor && failure(parkedFor)]
    : badge(hasReadyNode ? "ready" : "no node is ready");
  const cells = [
    html("span.name", name),
    html("div.stack.tight", state),
    maxConcurrent ? `${runningAttempts}/${maxConcurrent}` : runningAttempts,
    buttons(parkedUntilTime !== undefined && resumeAccount(name)),
  ];
  return { key: name, cells };
}
