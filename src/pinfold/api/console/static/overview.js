// A sandbox's settings, its ports, its events, and what its entrypoint wrote.

import { hasEnded } from "./actions.js";
import { get, getText, laptop, post, sandboxPath } from "./api.js";
import { fill, h, icon, slot } from "./dom.js";
import { printable, readable, when } from "./format.js";
import { button, card, watch } from "./ui.js";

const EVERY = 3000;
const COLOURS = /\x1b\[[0-9;]*m/g;
const LINK_SECONDS = 3600;

const date = (value) => new Date(value).toLocaleString();

function details({ entrypoint, metadata = {}, extensions = {}, createdAt, expiresAt, status }) {
  const ended = hasEnded(status.state);
  const pairs = [
    ["Entrypoint", entrypoint.map((word) => (/^[\w./=:-]+$/.test(word) ? word : JSON.stringify(word))).join(" ")],
    ["Created", date(createdAt)],
    ended ? ["Ended", date(status.lastTransitionAt)] : ["Expires", expiresAt && date(expiresAt)],
    ["Reason", status.reason],
    ...Object.entries(metadata),
    ...Object.entries(extensions),
  ].filter(([, value]) => value != null);
  return h("dl.pairs", pairs.map(([name, value]) => [h("dt", printable(name)), h("dd.mono", printable(value))]));
}

const events = (all) => h("ol.events", { tabindex: 0, "aria-label": "Events" },
  all.toReversed().map(({ time, text }) => h("li", h("span", printable(text)), when(time))));

/** Each with its `url`, if it has one. A server's is signed for that one port, and lapses. */
function portLoader(id, signal) {
  const links = new Map();
  async function link({ port, hostPort }) {
    if (laptop) return hostPort && `http://127.0.0.1:${hostPort}/`;
    const now = Math.floor(Date.now() / 1000);
    if (!(links.get(port)?.made > now - LINK_SECONDS / 2)) {
      const { endpoint } = await get(sandboxPath(id, `/endpoints/${port}`), { expires: now + LINK_SECONDS }, signal);
      links.set(port, { made: now, url: `${location.protocol}//${endpoint}/` });
    }
    return links.get(port).url;
  }
  return async () => {
    const { items } = await get(sandboxPath(id, "/pinfold/ports"), {}, signal);
    const refused = (error) => (error.status === 400 ? null : Promise.reject(error)); // One of the server's own.
    return Promise.all(items.map(async (each) => ({ port: each.port, url: await link(each).catch(refused) })));
  };
}

function portsCard(id, signal) {
  const [body, holder] = [h("div"), h("div")];
  const publish = async (port) => { await post(sandboxPath(id, "/pinfold/ports"), { port }); await refresh(); };
  const showPorts = slot(holder, (ports) => (ports.length
    ? h("ul.ports", ports.map(({ port, url }) => h("li", url
      ? h("a.button", { href: url, target: "_blank", rel: "noopener noreferrer", "data-id": port }, icon("link"), `Open port ${port}`)
      : laptop ? button({ label: `Publish port ${port}`, id: port }, () => publish(port)) : `Port ${port}`)))
    : h("p.blank", "Nothing is listening.")));
  const refresh = watch(body, { signal, every: EVERY, load: portLoader(id, signal), show: (ports) => (showPorts(ports), holder) });
  return card("Listening ports", body);
}

export function overviewTab(panel, signal, { id, status }, follow) {
  const [facts, history, output] = [h("div"), h("div"), h("div")];
  fill(panel, h("div.stack", status.state === "Running" && portsCard(id, signal),
    h("div.columns", card("Details", facts), card("Events", history)), card("Output of the entrypoint", output)));
  const [showDetails, showEvents] = [slot(facts, details), slot(history, events)];
  follow((sandbox) => { showDetails({ ...sandbox, events: null }); showEvents(sandbox.events); });

  const text = h("pre.output", { tabindex: 0, "aria-label": "Output" });
  const none = h("p.blank", "It has written nothing.");
  const showText = slot(text, (value) => readable(value.replace(COLOURS, "")));
  watch(output, {
    signal,
    every: EVERY,
    load: () => getText(sandboxPath(id, "/pinfold/logs"), {}, signal),
    show(value) {
      const following = text.scrollTop + text.clientHeight >= text.scrollHeight - 4;
      showText(value);
      if (following) queueMicrotask(() => { text.scrollTop = text.scrollHeight; });
      return value ? text : none;
    },
  });
}
