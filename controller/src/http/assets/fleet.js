// Nodes, and the vendor accounts that they use.

import { list, session } from "./api.js";
import { html } from "./dom.js";
import { action, badge, card, chip, empty, failure, meter, table, when } from "./parts.js";

export async function fleetPage() {
  const [nodes, accounts] = await Promise.all([list("ListNodes", "nodes"), list("ListAccounts", "accounts")]);
  const nodeTable = table(["Node", "State", "Slots", "Providers", "Labels", "Heard", ""], nodes.map(nodeRow));
  const accountTable = table(["Account", "State", "Turns", "Limit met", ""], accounts.map(accountRow));
  const content = [
    card("Nodes", nodes.length ? nodeTable : empty("None has joined. Start one with ", html("code", "remuda node"))),
    card("Accounts", accounts.length ? accountTable : empty("No node offers a provider yet.")),
  ];
  return { title: "Fleet", content };
}

const administers = () => session.has("ROLE_ADMIN") && !session.info.caller.projects;

function nodeRow(node) {
  const { name, state, slots, runningAttempts = 0, offers = [], labels = {}, sidelined = {}, containment = [] } = node;
  const troubles = Object.entries(sidelined).map(([binding, why]) => failure(why, chip(binding), " "));
  const resumable = state === "NODE_STATE_DRAINING" || troubles.length > 0;
  return [
    [html("span.name", name), html("div.quiet.small", [node.version, ...containment].join(" · "))],
    [badge(state), node.unavailable && failure(node.unavailable)],
    html("div.progress", meter(slots, ["active", runningAttempts]), `${runningAttempts}/${slots}`),
    [html("div.row", offers.map((offer) => chip(offer.name))), troubles],
    html("div.row", Object.entries(labels).map(([key, value]) => chip(`${key}=${value}`))),
    node.lastSeenTime && when(node.lastSeenTime),
    administers() &&
      html(
        "div.actions",
        resumable && action("Resume", "ResumeNode", { name }),
        state === "NODE_STATE_READY" && action("Drain", "DrainNode", { name }),
      ),
  ];
}

function accountRow({ name, runningAttempts = 0, maxConcurrent, parkedUntilTime, parkedFor }) {
  return [
    html("span.name", name),
    [
      badge(parkedUntilTime ? "parked" : "ready"),
      parkedUntilTime && html("div.quiet.small", "next try ", when(parkedUntilTime)),
    ],
    maxConcurrent ? `${runningAttempts}/${maxConcurrent}` : runningAttempts,
    parkedFor && failure(parkedFor),
    administers() && parkedUntilTime && html("div.actions", action("Resume", "ResumeAccount", { name })),
  ];
}
