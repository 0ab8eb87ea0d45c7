// What sandboxes start from: images, snapshots and pools.

import { hasFiles, recordOf, rollBack } from "./actions.js";
import { call, get, laptop, remove } from "./api.js";
import { capacityFields, createPool, createSandbox, snapshotName } from "./create.js";
import { fill, h } from "./dom.js";
import { bytes, nameOf, printable, shortId, when } from "./format.js";
import { badge, button, confirm, dialog, empty, heading, href, loadPage, pager, rememberedPage, table, watch } from "./ui.js";

const EVERY = 3000;

const start = (source, name) =>
  button({ label: "Start", name: `Start a sandbox from ${name}`, icon: "play", id: source }, () => createSandbox(source));

function frame(main, ...head) {
  const body = h("section.card");
  fill(main, heading(...head), body);
  return body;
}

export function imagesView(main, signal) {
  const columns = [["Image"], ["Id", "wide"], ["Platform", "wide"], ["Layers", "number.wider"], ["Size", "number"], ["Added", "medium"], ["", "end"]];
  const rows = table("Images", columns, ({ name, id, platform, layers, size, addedAt }) => [
    [h("span.title", printable(name)), !id && h("small", "This machine's programs, read-only")],
    h("span.mono", id && shortId(id)),
    platform && printable(platform),
    layers,
    id && bytes(size),
    id ? when(addedAt) : "built in",
    start(`image:${name}`, printable(name)),
  ]);
  const other = button({ label: "Start from another", icon: "plus" }, () => createSandbox("image:"));
  watch(frame(main, "Images", "Those on this server. Any other is pulled when a sandbox first names it.", other), {
    signal,
    every: 5 * EVERY,
    load: () => get("pinfold/images", {}, signal),
    show({ items }) {
      rows.show([{ name: "host" }, ...items]);
      return rows.element;
    },
  });
}

export function snapshotsView(main, signal) {
  let page = rememberedPage();
  const columns = [["Snapshot"], ["State", "medium"], ["Of sandbox", "wide"], ["Taken", "medium"], ["", "end"]];
  const rows = table("Snapshots", columns, (snapshot) => {
    const { id, sandbox, status } = snapshot, name = snapshotName(snapshot), ready = status.state === "Ready";
    const discard = () => confirm(`Delete ${name}?`, "Sandboxes that were started from it keep running.", "Delete",
      () => remove(`snapshots/${encodeURIComponent(id)}`)).then(refresh);
    return [
      [h("span.title", name), h("small.mono", status.state === "Failed" ? printable(status.message ?? "Failed") : id)],
      badge(status.state),
      sandbox ? h("a", { href: href("sandboxes", sandbox.id) }, nameOf(sandbox)) : laptop ? "–" : "One that is gone",
      when(snapshot.createdAt),
      h("div.actions", ready && !laptop && start(`snapshot:${id}`, name),
        ready && sandbox?.lives &&
          button({ label: "Roll back", name: `Roll ${nameOf(sandbox)} back to ${name}`, icon: "undo", id: `back${id}` }, () => rollBack(sandbox, id)),
        button({ name: `Delete ${name}`, icon: "trash", quiet: true, id }, discard)),
    ];
  });
  const pages = pager((wanted) => { page = wanted; return refresh(); });
  const listing = h("div", rows.element, pages.element);
  const none = empty("camera", "No snapshots yet", "Open a sandbox and choose Snapshot to keep its files as they are.");

  async function ownerOf(id) {
    const found = await recordOf(id, signal).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
    return [id, found && { id, metadata: found.metadata, lives: hasFiles(found.status.state) }];
  }

  async function load() {
    const found = await loadPage((wanted) => get("snapshots", { page: wanted, pageSize: 20 }, signal), page, signal);
    const ids = new Set(found.items.map(({ sandboxId }) => sandboxId).filter(Boolean));
    const owners = new Map(await Promise.all([...ids].map(ownerOf)));
    return { ...found, items: found.items.map((each) => ({ ...each, sandbox: owners.get(each.sandboxId) })) };
  }
  const refresh = watch(frame(main, "Snapshots", "A sandbox's files at one moment, to start from or to go back to."), {
    signal,
    every: EVERY,
    load,
    show({ items, pagination }) {
      rows.show(items);
      pages.show(pagination);
      return items.length ? listing : none;
    },
  });
}

export function poolsView(main, signal) {
  const columns = [["Pool"], ["Warm"], ["In use", "medium"], ["Created", "wide"], ["", "end"]];
  const rows = table("Pools", columns, ({ name, capacitySpec: spec, status, createdAt }) => {
    const path = `pools/${encodeURIComponent(name)}`;
    const warm = Math.max(spec.bufferMin, Math.min(spec.poolMin, spec.bufferMax));
    const resize = () => {
      const capacity = capacityFields({ ...spec, bufferMin: warm });
      return dialog({ title: `Resize ${name}`, label: "Save" }, capacity.element,
        () => call("PUT", path, { json: { capacitySpec: capacity.read() } })).then(refresh);
    };
    const discard = () => confirm(`Delete ${name}?`, "Its warm sandboxes end. Those in use keep running.", "Delete", () => remove(path)).then(refresh);
    return [
      [h("span.title", name), status.message && h("small.trouble", printable(status.message))],
      h("div.spark", h("span", `${status.available} of ${warm}`),
        h("progress.medium", { max: warm || 1, value: status.available, "aria-label": "Warm" })),
      `${status.allocated} of ${spec.poolMax}`,
      when(createdAt),
      h("div.actions", start(`pool:${name}`, name),
        button({ label: "Resize", name: `Resize ${name}`, id: `size${name}` }, resize),
        button({ name: `Delete ${name}`, icon: "trash", quiet: true, id: name }, discard)),
    ];
  });
  const create = (kind) => button({ label: "New pool", icon: "plus", kind }, () => createPool().then(refresh));
  const none = empty("grid", "No pools yet", "A pool keeps sandboxes started, so that a request never waits for one.", create(""));
  const refresh = watch(frame(main, "Pools", "Sandboxes that are started ahead of time.", create("primary")), {
    signal,
    every: EVERY,
    load: () => get("pools", {}, signal),
    show({ items }) {
      rows.show(items);
      return items.length ? rows.element : none;
    },
  });
}
