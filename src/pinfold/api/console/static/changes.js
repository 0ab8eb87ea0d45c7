// What the sandbox changed, as a list of paths beside the diff of one.

import { get, getText, sandboxPath } from "./api.js";
import { snapshotName } from "./create.js";
import { fill, h } from "./dom.js";
import { counted, printable } from "./format.js";
import { button, empty, input, options, watch } from "./ui.js";

const PATHS = 500;
const LINES = 2000;
const MARKS = { added: "A", changed: "M", removed: "D" };
const KINDS = { "+": "added", "-": "removed", " ": "same" };

/** A diff in git's format as rows: a kind, the old and the new line's number, and text. */
function parse(diff) {
  const rows = [];
  let old = 0, now = 0, inHunk = false;
  for (const line of diff.split("\n")) {
    const hunk = /^@@ -(\d+)\S* \+(\d+)/.exec(line), kind = inHunk && KINDS[line[0]];
    if (hunk) {
      [old, now, inHunk] = [+hunk[1], +hunk[2], true];
      rows.push(["hunk", "", "", line]);
    } else if (kind) {
      rows.push([kind, kind === "added" ? "" : old++, kind === "removed" ? "" : now++, line.slice(1)]);
    } else if (line.startsWith("\\")) {
      rows.push(["note", "", "", line.slice(2)]);
    } else {
      inHunk = false;
      if (line && !/^(diff|index|---|\+\+\+|(new|deleted) file mode 100644)/.test(line)) rows.push(["note", "", "", line]);
    }
  }
  return rows;
}

export function diffView(path, diff) {
  const rows = parse(diff), body = h("tbody");
  const count = (wanted) => rows.filter(([kind]) => kind === wanted).length;
  const left = h("span.muted.grow");
  const foot = h("div.toolbar.foot", left, button({ label: "Show more" }, () => more()));
  function more() {
    const from = body.children.length;
    body.append(...rows.slice(from, from + LINES).map(([kind, old, now, text]) =>
      h(`tr.${kind}`, h("td.n", old), h("td.n", now),
        h("td.sign", { added: "+", removed: "−" }[kind]), h("td", text.replace(/\r$/, "␍").replace(/[^\t]+/g, printable)))));
    left.textContent = `${body.children.length} of ${counted(rows.length, "line")}`;
    foot.hidden = body.children.length === rows.length;
  }
  more();
  return h("div",
    h("div.diff-head", h("span.mono.grow", printable(path)),
      h("span.added", `+${count("added")}`), h("span.removed", `−${count("removed")}`)),
    rows.length
      ? h("table.diff", { "aria-label": "Diff" }, body)
      : h("p.blank", diff ? "The file is empty." : "There is no difference to show."),
    foot);
}

/** Without the folders that only hold other changes. */
function leaves(changes) {
  const parents = new Set(changes.map(({ path }) => path.slice(0, Math.max(0, path.lastIndexOf("/")))));
  const kept = changes.filter(({ path, kind }) => kind === "changed" || !parents.has(path));
  // The workspace's paths, which are the relative ones, come first.
  return kept.sort((a, b) => a.path.startsWith("/") - b.path.startsWith("/"));
}

export function changesTab(panel, signal, { id, changesSince }) {
  let changes = [], chosen = null, life = null;
  const since = h("select", { "aria-label": "Compare with", onchange: () => refresh() }, options([["", `Since ${printable(changesSince)}`]]));
  const filter = input({ type: "search", placeholder: "Filter paths", "aria-label": "Filter paths", oninput: () => showPaths() });
  const [total, body] = [h("h2.grow", "Changes"), h("div")];
  const paths = h("div.paths", { role: "group", "aria-label": "Changed paths", onkeydown: step });
  const pane = h("div.pane", { tabindex: 0, role: "region", "aria-label": "The change" });
  const split = h("div.split", paths, pane);
  const query = () => ({ since: since.value || null });

  function step(event) {
    const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
    if (!next?.matches("button")) return;
    event.preventDefault();
    next.focus();
    next.click();
  }

  function choose(path) {
    chosen = path;
    for (const each of paths.querySelectorAll("button")) {
      each.ariaCurrent = String(each.path === path);
      each.tabIndex = each.path === path ? 0 : -1;
    }
    life?.abort();
    const { signal: reading } = (life = new AbortController());
    if (path === undefined) return fill(pane, empty("search", "No path matches"));
    watch(pane, {
      signal: reading,
      load: () => getText(sandboxPath(id, "/pinfold/diff"), { path, ...query() }, reading),
      show: (diff) => diffView(path, diff),
    });
  }

  function showPaths() {
    const found = changes.filter(({ path }) => path.toLowerCase().includes(filter.value.toLowerCase()));
    const shown = found.slice(0, PATHS);
    fill(paths, shown.map(({ path, kind }) => Object.assign(
      h("button", { type: "button", onclick: () => choose(path) },
        h(`span.mark.${kind}`, { role: "img", "aria-label": kind, title: kind }, MARKS[kind]), h("span", printable(path))),
      { path })),
    found.length > PATHS && h("p.blank", `${counted(found.length - PATHS, "more path")}. Filter to find them.`));
    choose((shown.find(({ path }) => path === chosen) ?? shown[0])?.path);
  }

  async function load() {
    const [found, snapshots] = await Promise.all([
      get(sandboxPath(id, "/pinfold/changes"), query(), signal),
      get("snapshots", { sandboxId: id, state: "Ready", pageSize: 200 }, signal),
    ]);
    const known = new Set([...since.options].map(({ value }) => value));
    since.append(...options(snapshots.items.filter((each) => !known.has(each.id)).map((each) => [each.id, `Since ${snapshotName(each)}`])));
    return found.changes;
  }

  function show(found) {
    changes = leaves(found);
    total.textContent = counted(changes.length, "change");
    showPaths();
    return changes.length ? split : empty("diff", "Nothing has changed", "Files that the sandbox adds, edits or removes appear here.");
  }

  fill(panel, h("section.card", h("div.toolbar", total, filter, since, button({ name: "Reload", icon: "refresh" }, () => refresh())), body));
  signal.addEventListener("abort", () => life?.abort());
  const refresh = watch(body, { signal, load, show });
}
