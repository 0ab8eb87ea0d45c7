// The gateway's verdicts, and the policy behind them.

import { call, get, post, sandboxPath } from "./api.js";
import { checkedHost } from "./create.js";
import { h, slot } from "./dom.js";
import { counted, printable, when } from "./format.js";
import { badge, button, dialog, empty, form, input, options, table, toast, watch } from "./ui.js";

const EVERY = 2000;
const ROWS = 200;
const COLUMNS = [["Host"], ["Verdict"], ["Why", "wide"], ["Times", "number.wider"], ["Last", "medium"], ["", "end"]];
const REASONS = new Map([
  ["private_address", "A private address"],
  ["local_address", "An address of the server itself"],
  ["unusable_address", "An address that cannot be dialled"],
  ["name_mismatch", "It then named another host"],
  ["revoked", "The policy changed"],
  ["too_many_connections", "Too many connections"],
]);
const BY_POLICY = ["default", "rule", "revoked", "private_address", "local_address"];

const endpoint = ({ host, port }) => (port ? `${host.includes(":") ? `[${host}]` : host}:${port}` : host);

/**
 * The narrowest rule that would let this through, or null. The sandbox chose `host`, so one that
 * a rule would read as a wildcard, a range or a URL gets none.
 */
export function ruleFor(event) {
  const plain = /^[\w-]+(\.[\w-]+)*$/.test(event.host) || /^[\da-f]*(:[\da-f.]*){2,}$/i.test(event.host);
  const byName = event.reason === "local_address" && event.address && event.address !== event.host;
  return plain && !byName && !event.allowed && BY_POLICY.includes(event.reason) ? endpoint(event) : null;
}

function why({ reason, rule, allowed }) {
  if (reason === "default") return allowed ? "Allowed by default" : "No rule allows it";
  return printable(reason === "rule" ? `Rule: ${rule}` : (REASONS.get(reason) ?? reason.replaceAll("_", " ")));
}

/** One for each host, port and verdict, the latest first. */
function grouped(events) {
  const groups = new Map();
  for (const event of events) {
    const key = JSON.stringify([event.host, event.port, event.allowed, event.reason]);
    groups.set(key, { ...event, key, times: (groups.get(key)?.times ?? 0) + 1 });
  }
  return [...groups.values()].sort((a, b) => b.time - a.time);
}

export function networkTab(panel, signal, { id }) {
  async function change(json, done) {
    await call("PATCH", sandboxPath(id, "/pinfold/network-policy"), { json });
    toast(done);
    await refresh();
  }
  const add = (action, target) =>
    change({ rules: [{ action, target }] }, `${action === "allow" ? "Allowed" : "Denied"} ${printable(target)}`);
  // It asks first, as the sandbox can move another row under the pointer.
  const allow = (target) => dialog({ title: `Allow ${target}?`, label: "Allow" },
    h("p", "It can then receive anything that this sandbox can read."), () => add("allow", target));

  const rows = table("Network log", COLUMNS, (event) => [
    h("span.mono.breaks", printable(endpoint(event))),
    badge(event.allowed ? "Allowed" : "Blocked"),
    why(event),
    event.times,
    when(event.time * 1000),
    event.mended ? h("span.muted", "Now allowed") : ruleFor(event) &&
      button({ label: "Allow this host", id: event.key }, () => allow(ruleFor(event))),
  ]);
  const [foot, log, rules] = [h("div"), h("div"), h("div")];
  const showFoot = slot(foot, (left) => left && h("p.toolbar.foot.muted", "Earlier verdicts are not shown."));
  const listing = h("div", rows.element, foot);
  const quiet = empty("globe", "Nothing to show", "Each host that the sandbox tries to reach appears here, with its verdict.");
  const showLog = slot(log, (any) => (any ? listing : quiet));

  const showRules = slot(rules, ({ defaultAction, egress }) => h("ul.rules", { "aria-label": "Rules" },
    egress.map(({ action, target }) => h("li", h(`span.verb.${action}`, action), h("span.mono.grow.breaks", printable(target)),
      button({ name: `Remove the rule for ${printable(target)}`, icon: "close", quiet: true, id: target },
        () => change({ remove: [target] }, `Removed the rule for ${printable(target)}`)))),
    h("li", h(`span.verb.${defaultAction}`, defaultAction),
      h("span.muted", defaultAction === "allow" ? "any other public host" : "everything else"))));
  const verb = h("select", { "aria-label": "Action" }, options([["allow", "Allow"], ["deny", "Deny"]]));
  const target = input({ required: true, placeholder: "example.com", "aria-label": "Host" });
  const adder = form(h("div.inline", verb, target), h("button.button", "Add rule"), async () => {
    await add(verb.value, checkedHost(target.value.trim()));
    target.value = "";
  });

  const only = h("select", { "aria-label": "Verdicts", onchange: () => refresh() }, options([["", "All verdicts"], ["blocked", "Blocked only"]]));
  const total = h("h2.grow"), showTotal = slot(total, (count) => counted(count, "verdict"));
  const page = h("div.columns.uneven",
    h("section.card", h("div.toolbar", total, only), log),
    h("section.card.policy", h("div.toolbar", h("h2.grow", "Policy"), h("span.muted", "The first match decides")), rules, adder));

  async function load() {
    const [{ events, dropped }, { policy }] = await Promise.all(
      ["/pinfold/network-log", "/networkpolicy"].map((rest) => get(sandboxPath(id, rest), {}, signal)));
    const groups = grouped(events).filter((event) => !only.value || !event.allowed);
    const blocked = groups.slice(0, ROWS).filter(ruleFor);
    const targets = blocked.map(({ host, port, address }) => ({ host, port, address }));
    const unjudged = (error) => (error.status === 409 ? {} : Promise.reject(error)); // It is stopped.
    const { allowed } = blocked.length ? await post(sandboxPath(id, "/pinfold/verdicts"), { targets }).catch(unjudged) : {};
    blocked.forEach((event, n) => { event.mended = allowed?.[n]; });
    return { events, dropped, policy, groups };
  }

  const refresh = watch(panel, {
    signal,
    every: EVERY,
    load,
    show({ events, dropped, policy, groups }) {
      rows.show(groups.slice(0, ROWS));
      showFoot(groups.length > ROWS || dropped > 0);
      showLog(groups.length > 0);
      showTotal(events.length + dropped);
      showRules(policy);
      return page;
    },
  });
}
