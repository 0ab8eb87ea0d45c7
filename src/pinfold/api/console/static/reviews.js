// On a laptop: changes that were held back from a workspace, with a choice by file.

import { call, get, getText, post } from "./api.js";
import { diffView } from "./changes.js";
import { fill, h } from "./dom.js";
import { counted, printable, shortId, when } from "./format.js";
import { button, confirm, empty, heading, href, table, toast, watch } from "./ui.js";

const EVERY = 3000;
const ROWS = 500;

async function begin({ id, name, runs }) {
  const open = async () => { location.hash = href("reviews", id, (await post(`pinfold/reviews/${id}`)).token); };
  if (runs) await confirm(`Stop ${printable(name)} and review it?`, "Its processes end, so that nothing changes while you look.", "Stop and review", open);
  else await open();
}

export function reviewsView(main, signal) {
  const rows = table("Reviews", [["From"], ["Workspace"], ["Since", "medium"], ["", "end"]], (review) => {
    const name = review.name ? printable(review.name) : `run ${shortId(review.id)}`;
    return [h("span.title", name), h("span.mono.breaks", printable(review.workspace)), when(review.createdAt),
      button({ label: "Review", name: `Review ${name}`, id: review.id }, () => begin(review))];
  });
  const none = empty("diff", "Nothing to review", "A sandbox that is started with --review holds its changes back until you choose.");
  const body = h("section.card");
  fill(main, heading("Reviews", "Changes that have not reached your workspace."), body);
  watch(body, {
    signal,
    every: EVERY,
    load: () => get("pinfold/reviews", {}, signal),
    show: ({ items }) => (rows.show(items), items.length ? rows.element : none),
  });
}

export function reviewView(main, signal, id, token) {
  const path = `pinfold/reviews/${encodeURIComponent(id)}/${encodeURIComponent(token)}`;
  const chosen = new Set(), total = h("h2.grow");
  const [paths, pane] = [h("div.paths", { role: "group", "aria-label": "Changed files" }), h("div.pane", { tabindex: 0, role: "region", "aria-label": "The change" })];
  let items = null, life = null, shown = 0;

  function look(place) {
    for (const each of paths.querySelectorAll("button")) each.ariaCurrent = String(each.dataset.id === String(place));
    life?.abort();
    const { signal: reading } = (life = new AbortController());
    watch(pane, { signal: reading, load: () => getText(`${path}/diff`, { place }, reading), show: (diff) => diffView(items[place].name, diff) });
  }

  const count = () => { total.textContent = `${chosen.size} of ${counted(items.length, "change")} chosen`; };

  function row({ kind, name, notes, careful }, place) {
    const onchange = ({ target }) => { chosen[target.checked ? "add" : "delete"](place); count(); };
    // What needs care is chosen only by hand, and what is not on the page is not chosen.
    if (!careful) chosen.add(place);
    return h("div.choice", h("input", { type: "checkbox", checked: !careful, "aria-label": `Apply ${printable(name)}`, onchange }),
      h("button", { type: "button", "data-id": place, onclick: () => look(place) },
        h("span", printable(name), h(`small.${careful ? "trouble" : ""}`, [kind, ...notes].join("; ")))));
  }

  const more = button({ label: "Show more" }, () => showMore());
  function showMore() {
    more.before(...items.slice(shown, shown + ROWS).map((item, n) => row(item, shown + n)));
    more.hidden = (shown += ROWS) >= items.length;
    count();
  }

  const leave = (text) => { toast(text); location.hash = href("reviews"); };
  async function apply() {
    const { left } = await post(`${path}/apply`, { chosen: [...chosen] }).catch(async (error) => {
      if (error.code === "CONFLICT") location.hash = href("reviews", id, (await post(`pinfold/reviews/${id}`)).token);
      throw error;
    });
    leave(`Applied ${chosen.size} of ${items.length}${left.length ? `, but left ${left.join(", ")} as it was` : ""}`);
  }
  const discard = async () => {
    const drop = () => call("DELETE", path, { query: { discard: true } });
    if (await confirm("Discard every change?", "Your workspace stays as it is, and the sandbox's work is lost.", "Discard", drop)) leave("Discarded");
  };

  const where = h("span.mono"), body = h("section.card");
  const content = h("div.panel", h("div.toolbar", total, button({ label: "Discard all", kind: "risky" }, discard),
    button({ label: "Apply the chosen", kind: "primary" }, apply)), h("div.split", paths, pane));
  const none = empty("diff", "Nothing has changed", "The sandbox has left this workspace as it was.");
  fill(main, heading("Review", ["What you do not choose is kept for later. ", where]), body);
  signal.addEventListener("abort", () => { life?.abort(); call("DELETE", path).catch(() => {}); });
  watch(body, {
    signal,
    every: 10 * EVERY, // Asking keeps it open.
    load: () => get(path, {}, signal),
    show(found) {
      if (!items && (items = found.items).length) {
        where.textContent = printable(found.workspace);
        paths.append(more);
        showMore();
        look(0);
      }
      return items.length ? content : none;
    },
  });
}
