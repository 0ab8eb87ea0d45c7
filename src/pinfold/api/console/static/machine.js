// On a laptop: hosts that wait for approval, networks, and disk use.

import { call, get, post } from "./api.js";
import { fill, h, slot } from "./dom.js";
import { bytes, nameOf, printable, when } from "./format.js";
import { button, card, dialog, empty, heading, href, table, toast, watch } from "./ui.js";

export const APPROVALS_EVERY = 1000;
const ANSWERS = [
  ["once", "Once", "for the next minute"],
  ["sandbox", "For this sandbox", "for this sandbox"],
  ["always", "Always", "for every sandbox that asks"],
];

const link = (sandbox) => h("a.title", { href: href("sandboxes", sandbox.id) }, nameOf(sandbox));

/** A table, or `blank` while it has no rows. */
function tableOr(blank, ...definition) {
  const [rows, element] = [table(...definition), h("div")];
  const showAny = slot(element, (any) => (any ? rows.element : blank));
  return { element, show(items) { rows.show(items); showAny(items.length > 0); } };
}

function page(main, head, signal, every, path, cards, show) {
  const [body, stack] = [h("div"), h("div.stack", cards)];
  fill(main, heading(...head), body);
  return watch(body, { signal, every, load: () => get(path, {}, signal), show: (found) => (show(found), stack) });
}

export function approvalsView(main, signal) {
  const waiting = tableOr(empty("globe", "Nothing is waiting", "When an agent tries a host that is not allowed, it waits here for you."),
    "Waiting", [["Host"], ["Asked by"], ["Since", "medium"], ["", "end"]], ({ id, target, label, time }) => {
      const give = async (answer) => { await post(`pinfold/approvals/${id}`, { answer }); await refresh(); };
      // It asks first, as a sandbox can move another row under the pointer.
      const allow = (answer, scope) => dialog({ title: `Allow ${printable(target)} ${scope}?`, label: "Allow" },
        h("p", `It can then receive anything that ${printable(label)} can read.`), () => give(answer));
      return [h("span.mono.breaks", printable(target)), h("span.breaks", printable(label)), when(time), h("div.actions",
        ANSWERS.map(([answer, name, scope]) => button({ label: name, id: id + answer }, () => allow(answer, scope))),
        button({ label: "Refuse", kind: "risky", id }, () => give("no")))];
    });
  const always = tableOr(h("p.blank", "None."), "Always allowed", [["Host"], ["", "end"]], (target) => [
    h("span.mono.breaks", printable(target)),
    button({ label: "Take back", name: `Take back ${printable(target)}`, id: target }, async () => {
      await call("DELETE", "pinfold/approvals", { query: { target } });
      toast(`Sandboxes will ask for ${printable(target)} again`);
      await refresh();
    })]);
  const refresh = page(main, ["Approvals", "Hosts that your sandboxes want to reach."], signal, APPROVALS_EVERY, "pinfold/approvals",
    [card("Waiting", waiting.element), card("Always allowed", always.element)],
    (found) => { waiting.show(found.waiting); always.show(found.always); });
}

export function networksView(main, signal) {
  const own = tableOr(h("p.blank", "No sandbox is running."), "Ways out and in", [["Sandbox"], ["Reaches"], ["Published ports"]], (sandbox) => [
    link(sandbox),
    h("span.breaks", printable(sandbox.reaches)),
    h("span.mono.breaks", sandbox.ports.map(([port, at, host]) => `${host}:${at} → ${port}`).join(", ") || "None")]);
  const shared = tableOr(h("p.blank", "None. Docker's clients make them, as Compose does for a project."),
    "Networks", [["Network"], ["Subnet", "medium"], ["Members"]], ({ name, subnet, internal, members }) => [
      [h("span.title", printable(name)), internal && h("small", "Internal")],
      h("span.mono", subnet),
      h("span.breaks", members.length ? members.map((each, n) => [n > 0 && ", ", link(each)]) : "None")]);
  page(main, ["Networks", "What each running sandbox can reach, and what can reach it."], signal, 3000, "pinfold/networks",
    [card("Ways out and in", own.element), card("Between sandboxes", shared.element)],
    (found) => { own.show(found.sandboxes); shared.show(found.networks); });
}

export function diskView(main, signal) {
  const rows = table("Disk use", [["What"], ["Size", "number"]], ([name, size]) =>
    [name[0].toUpperCase() + name.slice(1).replaceAll("_", " "), bytes(size)]);
  const note = h("p.toolbar.foot.muted");
  const again = button({ label: "Measure again", icon: "refresh" }, () => refresh());
  const refresh = page(main, ["Disk", "What Pinfold keeps on this machine.", again], signal, 0, "pinfold/disk",
    h("section.card", rows.element, note), ({ parts, saved }) => {
      rows.show(Object.entries(parts));
      note.textContent = `Sharing files between images has saved ${bytes(saved)}.`;
    });
}
