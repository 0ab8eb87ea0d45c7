// What can be done to a sandbox, from the list or from its own page.

import { get, laptop, post, remove, sandboxPath } from "./api.js";
import { LIFETIMES, snapshotName } from "./create.js";
import { h } from "./dom.js";
import { nameOf } from "./format.js";
import { badge, button, confirm, dialog, field, href, input, options, toast } from "./ui.js";

export const hasEnded = (state) => ["Terminated", "Failed"].includes(state);
export const hasFiles = (state) => ["Running", "Paused", "Stopped"].includes(state);
export const stateBadge = ({ status, hibernated }) => badge(hibernated ? "Hibernated" : status.state, status.message);
export const recordOf = (id, signal) => get(sandboxPath(id, "/pinfold/record"), {}, signal);

/** The first of NAME-fork, NAME-fork-2 and so on that no sandbox has. */
async function forkName(name) {
  const taken = new Set();
  for (let page = 1, more = true; more; page++) {
    const { items, pagination } = await get("pinfold/sandboxes", { page, pageSize: 200 });
    for (const each of items) taken.add(each.metadata?.name);
    more = pagination.hasNextPage;
  }
  const first = `${name.replace(/-fork(-\d+)?$/, "").slice(0, 52)}-fork`;
  let free = first;
  for (let n = 2; taken.has(free); n++) free = `${first}-${n}`;
  return free;
}

async function fork(sandbox) {
  const given = sandbox.metadata?.name ?? (laptop ? "run" : "");
  const name = given && (await forkName(given));
  const json = laptop ? { name } : { metadata: name ? { ...sandbox.metadata, name } : undefined };
  const made = await post(sandboxPath(sandbox.id, "/pinfold/fork"), json);
  toast(`Forked ${nameOf(sandbox)}`);
  location.hash = href("sandboxes", made.id);
}

function snapshot(sandbox) {
  const name = input({ placeholder: "Optional" });
  const content = field("Name", name, "A snapshot holds files, but not processes or variables.");
  return dialog({ title: `Snapshot ${nameOf(sandbox)}`, label: "Take snapshot" }, content, async () => {
    const taken = await post(sandboxPath(sandbox.id, "/snapshots"), { name: name.value.trim() || undefined });
    const { state, message } = taken.status;
    if (state === "Failed") throw new Error(message ?? "The snapshot failed.");
    toast(state === "Ready" ? "Snapshot taken" : "Taking a snapshot");
  });
}

/** `chosen` is the snapshot that is offered first. */
export async function rollBack(sandbox, chosen) {
  const { items } = await get("snapshots", { sandboxId: sandbox.id, state: "Ready", pageSize: 200 });
  if (!items.length) throw new Error(`${nameOf(sandbox)} has no snapshot to go back to. Take one first.`);
  const which = h("select", options(items.map((each) =>
    [each.id, `${snapshotName(each)}, ${new Date(each.createdAt).toLocaleString()}`])));
  if (chosen) which.value = chosen;
  const shared = sandbox.extensions?.workspace && laptop ? " So do those of your workspace, whoever has changed them." : "";
  const content = [field("To the snapshot", which), h("p", `Every process in it ends, and its files become the snapshot's.${shared}`)];
  return dialog({ title: `Roll back ${nameOf(sandbox)}?`, label: "Roll back", kind: "danger" }, content, async () => {
    await post(sandboxPath(sandbox.id, "/pinfold/rollback"), { snapshotId: which.value });
    toast(`Rolled back to ${snapshotName(items[which.selectedIndex])}`);
  });
}

function extend(sandbox) {
  const more = h("select", options(LIFETIMES));
  more.value = 3600;
  return dialog({ title: `Extend ${nameOf(sandbox)}`, label: "Extend" }, field("By", more), async () => {
    const { expiresAt } = await recordOf(sandbox.id);
    const later = new Date(Date.parse(expiresAt) + 1000 * more.value);
    await post(sandboxPath(sandbox.id, "/renew-expiration"), { expiresAt: later.toISOString() });
    toast(`It now expires on ${later.toLocaleString()}`);
  });
}

/** Ask, do, and say so. */
async function ending(verb, done, sandbox, consequence, path) {
  const name = nameOf(sandbox);
  if (await confirm(`${verb} ${name}?`, consequence, verb, () => post(sandboxPath(sandbox.id, path)))) toast(`${done} ${name}`);
}

const kill = (sandbox) =>
  ending("Kill", "Killed", sandbox, "Its processes end and its files are deleted. Snapshots and volumes stay.", "/pinfold/kill");

const stop = (sandbox) => ending("Stop", "Stopped", sandbox,
  sandbox.lasts ? "Its processes end, and its files stay." : "Its command ends, and only its workspace stays.", "/pinfold/stop");

async function discard(sandbox, compact) {
  const forget = () => remove(sandboxPath(sandbox.id, "/pinfold/record"));
  if (!laptop) await forget();
  else if (!(await confirm(`Remove ${nameOf(sandbox)}?`, "Its own files are deleted. Your workspace stays.", "Remove", forget))) return;
  if (!compact) location.hash = href("sandboxes");
}

/** The buttons for its present state. `changed` is awaited after each. */
export function actions(sandbox, changed, compact = false) {
  const { id, status: { state } } = sandbox;
  const make = (slot, label, icon, work, kind) => button(
    compact ? { name: `${label} ${nameOf(sandbox)}`, icon, quiet: true, id: slot + id } : { label, icon, kind, id: slot },
    async () => { await work(); await changed(); });
  const over = hasEnded(state) || state === "Stopped";
  return [
    state === "Running" && make("hold", "Pause", "pause", () => post(sandboxPath(id, "/pause"))),
    state === "Paused" && make("hold", "Resume", "play", () => post(sandboxPath(id, "/resume"))),
    state === "Stopped" && make("hold", "Start", "play", () => post(sandboxPath(id, "/pinfold/start"))),
    hasFiles(state) && make("fork", "Fork", "fork", () => fork(sandbox)),
    !compact && [
      ["Running", "Stopped"].includes(state) && make("snapshot", "Snapshot", "camera", () => snapshot(sandbox)),
      hasFiles(state) && sandbox.lasts !== false && make("back", "Roll back", "undo", () => rollBack(sandbox)),
      hasFiles(state) && sandbox.expiresAt && make("extend", "Extend", "clock", () => extend(sandbox)),
    ],
    over ? make("remove", "Remove", "trash", () => discard(sandbox, compact), "risky")
      : laptop ? make("kill", "Stop", "stop", () => stop(sandbox), "risky")
        : make("kill", "Kill", "stop", () => kill(sandbox), "risky"),
  ];
}
