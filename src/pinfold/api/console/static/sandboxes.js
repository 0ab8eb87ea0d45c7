// The list of sandboxes.

import { actions, stateBadge } from "./actions.js";
import { get, laptop } from "./api.js";
import { CPU, EVERY, MEMORY, sample, sparkline } from "./charts.js";
import { createSandbox } from "./create.js";
import { fill, h, slot } from "./dom.js";
import { counted, nameOf, printable, sourceOf, when } from "./format.js";
import { button, empty, heading, href, loadPage, options, pager, poll, remembered, rememberedPage, table, watch } from "./ui.js";

const PAGE_SIZE = 20;
const ENDED = ["Stopping", "Terminated", "Failed"];
const FILTERS = new Map([
  ["All states", []],
  ["Running", ["Running"]],
  ["Paused", ["Pausing", "Paused", "Resuming"]],
  ...(laptop ? [["Stopped", ["Stopped"]]] : [["Starting", ["Pending"]], ["Ended", ENDED]]),
]);
const COLUMNS = [
  ["Sandbox"], ["State"], ["Source", "wide"], ["CPU", "medium"], ["Memory", "medium"],
  ["Created", laptop ? "wide" : "wider"], ["Expires", laptop ? "absent" : "wide"], ["", "end"],
];

export function sandboxesView(main, signal) {
  let page = rememberedPage(), items = [];
  const sparks = new Map();
  const create = (kind) => !laptop && button({ label: "New sandbox", icon: "plus", kind }, () => createSandbox());

  const rows = table("Sandboxes", COLUMNS, (sandbox) => {
    const { id, status, expiresAt } = sandbox;
    sparks.set(id, [CPU, MEMORY].map((gauge) => sparkline(gauge, id)));
    return [
      h("a.title", { href: href("sandboxes", id), "data-id": id, title: nameOf(sandbox) }, nameOf(sandbox)),
      stateBadge(sandbox),
      h("span.mono.clip", printable(sourceOf(sandbox))),
      ...sparks.get(id).map((spark) => spark.element),
      when(sandbox.createdAt),
      ENDED.includes(status.state) ? "–" : expiresAt ? when(expiresAt) : "never",
      h("div.actions", actions(sandbox, () => refresh(), true)),
    ];
  });
  const pages = pager((wanted) => { page = wanted; return refresh(); });
  const listing = h("div", rows.element, pages.element);
  const none = empty("box", "No sandboxes yet",
    laptop ? "Those of pinfold agent and pinfold run appear in this list." : "Those that you start here, or through an SDK, appear in this list.", create(""));
  const noMatch = empty("search", "No sandbox is in that state");
  const filter = h("select", { "aria-label": "State", onchange: () => { page = 1; refresh(); } },
    options([...FILTERS.keys()].map((name) => [name, name])));
  if (FILTERS.has(remembered().get("state"))) filter.value = remembered().get("state");
  const [total, body] = [h("h2.grow"), h("div")];
  const showTotal = slot(total, (count) => counted(count, "sandbox", "sandboxes"));

  function draw() {
    const states = new Map(items.map(({ id, status }) => [id, status.state]));
    for (const [id, pair] of sparks) {
      if (states.has(id)) pair.forEach((spark) => spark.update(states.get(id) === "Running"));
      else sparks.delete(id);
    }
  }

  const load = () => loadPage(
    (wanted) => get("pinfold/sandboxes", { page: wanted, pageSize: PAGE_SIZE, state: FILTERS.get(filter.value) }, signal),
    page, signal, { state: filter.selectedIndex > 0 && filter.value });

  function show(found) {
    const first = !items.length;
    rows.show((items = found.items));
    pages.show(found.pagination);
    showTotal(found.pagination.totalItems);
    draw();
    if (first) measure();
    return items.length ? listing : filter.selectedIndex ? noMatch : none;
  }

  fill(main, heading("Sandboxes", laptop ? "Your agents and named sandboxes, and each pinfold run." : "What runs under this key, and what ended lately.", create("primary")),
    h("section.card", h("div.toolbar", total, filter), body));
  const refresh = watch(body, { signal, every: EVERY, load, show });
  const measure = poll(signal, EVERY, async () => {
    await Promise.all(items.filter(({ status }) => status.state === "Running").map(({ id }) => sample(id, signal)));
    draw();
  });
}
