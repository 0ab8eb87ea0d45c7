// One sandbox: its state and charts, above a tab.

import { actions, hasEnded, hasFiles, recordOf, stateBadge } from "./actions.js";
import { laptop } from "./api.js";
import { changesTab } from "./changes.js";
import { CPU, EVERY, MEMORY, chart, sample } from "./charts.js";
import { fill, h, icon, slot } from "./dom.js";
import { filesTab } from "./files.js";
import { nameOf, printable, sourceOf, when } from "./format.js";
import { networkTab } from "./network.js";
import { overviewTab } from "./overview.js";
import { terminalTab } from "./terminal.js";
import { copyButton, empty, failure, href, poll, watch } from "./ui.js";

const running = (state) => state === "Running";

const TABS = new Map([
  ["overview", { title: "Overview", picture: "pulse", open: overviewTab, works: () => true }],
  ["terminal", { title: "Terminal", picture: "terminal", open: terminalTab, works: running }],
  ["files", { title: "Files", picture: "folder", open: filesTab, works: running }],
  ["changes", { title: "Changes", picture: "diff", open: changesTab, works: hasFiles }],
  ["network", { title: "Network", picture: "globe", open: networkTab, works: hasFiles }],
]);

function unavailable(state) {
  if (state === "Paused") return empty("pause", "The sandbox is paused", "Resume it to use this tab.");
  if (state === "Stopped") return empty("pause", "The sandbox is stopped", "Start it to use this tab.");
  if (hasEnded(state)) return empty("box", "The sandbox has ended", "The overview has its events and its last output.");
  return empty("refresh", `The sandbox is ${state === "Pending" ? "starting" : state.toLowerCase()}`, "This tab opens when it is running.");
}

function header(sandbox, changed) {
  const { id, status, expiresAt } = sandbox;
  const ended = hasEnded(status.state);
  return [
    h("header.heading",
      h("div",
        h("div.named", h("h1", nameOf(sandbox)), stateBadge(sandbox)),
        h("div.facts",
          h("span.mono", id, copyButton("Copy the id", id)),
          h("span", icon("layers"), printable(sourceOf(sandbox))),
          h("span", "Created", when(sandbox.createdAt)),
          ended ? h("span", "Ended", when(status.lastTransitionAt)) : !laptop && h("span", expiresAt ? ["Expires", when(expiresAt)] : "Never expires"))),
      h("div.actions", actions(sandbox, changed))),
    ended && status.message && h(`p.notice.${status.state === "Failed" ? "bad" : ""}`,
      icon("alert"), `${status.state}: ${printable(status.message)}`),
  ];
}

/** Gives a function that opens a tab. What follows the tab's name in the address is the tab's. */
export function sandboxView(main, signal, id) {
  let sandbox = null, wanted = ["overview"], open = null;
  const [top, panel] = [h("div"), h("div.panel", { tabindex: -1 })];
  const charts = [CPU, MEMORY].map((gauge) => chart(gauge, id));
  const links = new Map([...TABS].map(([name, { title, picture }]) =>
    [name, h("a", { href: href("sandboxes", id, name) }, icon(picture), title)]));
  const figures = h("div.charts", charts.map(({ element }) => element));
  const page = h("div.sandbox", top, figures, h("nav.tabs", { "aria-label": "Sandbox" }, [...links.values()]), panel);
  const showHeader = slot(top, (value) => header(value, () => refresh()));

  function showTab() {
    if (!sandbox) return;
    const [name, ...rest] = wanted, tab = TABS.get(name), { state } = sandbox.status;
    // The overview has ports only while it runs, and a rollback replaces what any other tab shows.
    const key = JSON.stringify([name, name === "overview" ? running(state) : tab.works(state) || state, sandbox.changesSince]);
    if (open?.key === key) return open.go?.(...rest);
    open?.life.abort();
    open = { key, life: new AbortController() };
    for (const [each, link] of links) link.ariaCurrent = each === name ? "page" : null;
    if (!tab.works(state)) return fill(panel, h("div.card", unavailable(state)));
    open.go = tab.open(panel, open.life.signal, sandbox, (update) => (open.update = update)(sandbox));
    open.go?.(...rest);
  }

  function closeTab() {
    open?.life.abort();
    open = null;
  }

  function show(found) {
    const changed = found.status.state !== sandbox?.status.state || found.changesSince !== sandbox.changesSince;
    showHeader({ ...(sandbox = found), events: null });
    open?.update?.(found);
    figures.hidden = hasEnded(found.status.state) || found.status.state === "Stopped";
    document.title = `${nameOf(sandbox)} · Pinfold`;
    if (changed) queueMicrotask(() => { showTab(); measure(); }); // Once the page is in place.
    return page;
  }

  function failed(error, retry) {
    closeTab();
    sandbox = null;
    if (error.status !== 404) return failure(error, retry);
    return empty("search", "There is no such sandbox", laptop ? "It has ended, or was removed." : "It was removed, or it belongs to another key.",
      h("a.button", { href: href("sandboxes") }, "All sandboxes"));
  }

  signal.addEventListener("abort", closeTab);
  const refresh = watch(main, { signal, every: EVERY, load: () => recordOf(id, signal), show, failed });
  const measure = poll(signal, EVERY / 2, async () => {
    if (running(sandbox?.status.state)) await sample(id, signal);
    for (const { update } of charts) update(running(sandbox?.status.state));
  });
  return (name, ...rest) => {
    wanted = TABS.has(name) ? [name, ...rest] : ["overview"];
    showTab();
  };
}
