// The file browser. A file is shown as text or as a bitmap, and never as a document.

import { execdPath, get, request, sandboxPath } from "./api.js";
import { fill, h, icon, slot } from "./dom.js";
import { bytes, counted, printable, readable, when } from "./format.js";
import { button, empty, href, poll, table, toast, watch } from "./ui.js";
import { upload } from "./uploads.js";

const MAX_TEXT = 512 << 10;
const MAX_PICTURE = 16 << 20;
const ROWS = 500;
const EVERY = 3000;
const MAX_FOLLOWED = 5000; // A larger folder is listed again only on request.
const PICTURES = new Map([["png", "png"], ["jpg", "jpeg"], ["jpeg", "jpeg"], ["gif", "gif"], ["webp", "webp"]]);
const ICONS = new Map([["directory", "folder"], ["symlink", "link"]]);
const COLUMNS = [["Name"], ["Size", "number"], ["Modified", "medium"], ["Owner", "wide"], ["Mode", "wide"], ["", "end"]];

const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);
const join = (folder, name) => `${folder.replace(/\/$/, "")}/${name}`;
const partsOf = (path) => path.split("/").filter(Boolean);
const linkTo = (id, path) => href("sandboxes", id, "files", ...(path === "/" ? [""] : partsOf(path)));
const isFolder = (entry) => entry.type === "directory";

/** Up to `most` bytes. Files under /proc misstate their sizes, so this counts what arrives. */
async function read(id, path, most, signal) {
  const reply = await request("GET", execdPath(id, "/files/download"), { query: { path }, signal });
  const reader = reply.body.getReader(), pieces = [];
  for (let size = 0; size <= most;) {
    const { done, value } = await reader.read();
    if (done) return { data: new Blob(pieces), whole: true };
    pieces.push(value);
    size += value.length;
  }
  await reader.cancel();
  return { data: new Blob(pieces).slice(0, most), whole: false };
}

async function download(id, path) {
  const reply = await request("GET", execdPath(id, "/files/download"), { query: { path } });
  // Such an address has the console's origin, so it must never have a type that a browser renders.
  const url = URL.createObjectURL(new Blob([await reply.blob()], { type: "application/octet-stream" }));
  h("a", { href: url, download: baseName(path) }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

async function preview(id, path, signal) {
  const picture = PICTURES.get(path.split(".").at(-1).toLowerCase());
  const { data, whole } = await read(id, path, picture ? MAX_PICTURE : MAX_TEXT, signal);
  const opaque = (title) => empty("file", title, "Download it to open it.");
  if (!data.size) return empty("file", "This file is empty");
  if (picture) {
    if (!whole) return opaque(`This picture is over ${bytes(MAX_PICTURE)}`);
    const src = URL.createObjectURL(new Blob([data], { type: `image/${picture}` }));
    signal.addEventListener("abort", () => URL.revokeObjectURL(src));
    const onerror = () => fill(frame, opaque("This is not a picture that can be shown"));
    const frame = h("div.picture", h("img", { src, alt: printable(baseName(path)), onerror }));
    return frame;
  }
  const content = new Uint8Array(await data.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[content.subarray(0, 2)] ?? "utf-8";
  const decoded = new TextDecoder(encoding).decode(content);
  if (decoded.includes("\0")) return opaque("This is a binary file");
  const text = readable(decoded).replace(/\n$/, "");
  const numbers = text.split("\n").map((_, n) => n + 1).join("\n");
  return h("div",
    !whole && h("p.notice", icon("alert"), `Only the first ${bytes(MAX_TEXT)} are shown.`),
    h("div.source", { tabindex: 0, role: "region", "aria-label": "The file's text" },
      h("pre.numbers", { "aria-hidden": "true" }, numbers), h("pre", text)));
}

/** A folder's `entries`, or a file's `content`. */
async function look(id, path, signal) {
  try {
    // With "/." after it, a link to a folder is followed.
    const entries = await get(execdPath(id, "/directories/list"), { path: join(path, ".") }, signal);
    return { path, entries: entries.map((entry) => ({ ...entry, path: join(path, baseName(entry.path)) })) };
  } catch (error) {
    if (error.code !== "NOT_A_DIRECTORY") throw error;
    return { path, content: await preview(id, path, signal) };
  }
}

/** `state.shown` is how many rows there are, which a new listing of the same folder keeps. */
function listing(id, entries, state) {
  if (!entries.length) return empty("folder", "This folder is empty", "Drop files here to upload them.");
  const collator = new Intl.Collator(undefined, { numeric: true });
  entries.sort((a, b) => isFolder(b) - isFolder(a) || collator.compare(a.path, b.path));
  const rows = table("Files", COLUMNS, (entry) => {
    const name = printable(baseName(entry.path)), plain = entry.type === "file";
    return [
      h(`a.entry.${isFolder(entry) ? "folder" : ""}`, { href: linkTo(id, entry.path), "data-id": entry.path },
        icon(ICONS.get(entry.type) ?? "file"), h("span", name)),
      plain ? bytes(entry.size) : "",
      when(entry.modified_at),
      printable(entry.owner),
      h("span.mono", String(entry.mode).padStart(3, "0")),
      plain && button({ name: `Download ${name}`, icon: "download", quiet: true, id: `get${entry.path}` }, () => download(id, entry.path)),
    ];
  });
  const left = h("span.muted.grow");
  const foot = h("div.toolbar.foot", left, button({ label: "Show more", id: "more" }, () => showRows(state.shown + ROWS)));
  function showRows(shown) {
    rows.show(entries.slice(0, (state.shown = shown)));
    left.textContent = `${shown} of ${counted(entries.length, "entry", "entries")}`;
    foot.hidden = shown >= entries.length;
  }
  showRows(state.shown);
  return h("div", rows.element, foot);
}

function crumbs(id, path) {
  const parts = partsOf(path);
  return [h("a", { href: linkTo(id, "/"), "aria-label": "Root", "data-id": "/" }, "/"), parts.map((part, n) => {
    const place = `/${parts.slice(0, n + 1).join("/")}`;
    const attributes = { href: linkTo(id, place), "data-id": place, "aria-current": place === path && "location" };
    return [n > 0 && h("span", "/"), h("a", attributes, printable(part))];
  })];
}

export function filesTab(panel, signal, { id }) {
  let life = null, here = null, refresh = null;
  const [trail, tools, body] = [h("nav.crumbs.grow", { "aria-label": "Path" }), h("div.actions"), h("div", { tabindex: -1 })];

  async function send(files) {
    if (!here?.entries || !files.length) return;
    choose.ariaBusy = "true";
    await upload(id, here.path, files, () => refresh());
    choose.ariaBusy = null;
    picker.value = "";
  }
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: () => send([...picker.files]) });
  const choose = button({ label: "Upload", icon: "upload", id: "upload" }, () => picker.click());
  const reload = button({ name: "Reload", icon: "refresh", id: "reload" }, () => refresh());
  const card = h("section.card.files", {
    ondragover(event) {
      event.preventDefault();
      card.classList.toggle("dropping", Boolean(here?.entries));
    },
    ondragleave: () => card.classList.remove("dropping"),
    ondrop(event) {
      event.preventDefault();
      card.classList.remove("dropping");
      const folder = [...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory);
      if (folder) toast("Files can be uploaded, but not folders.", "bad");
      else send([...event.dataTransfer.files]);
    },
  }, h("div.toolbar", trail, tools, picker), body);
  fill(panel, card);
  signal.addEventListener("abort", () => life?.abort());

  return (...parts) => {
    life?.abort();
    const { signal: visit } = (life = new AbortController());
    here = null;
    fill(tools, reload);
    const [holder, state] = [h("div"), { shown: ROWS }];
    const showListing = slot(holder, (entries) => listing(id, entries, state));
    const showTools = slot(tools, (path) =>
      [reload, path ? button({ label: "Download", icon: "download" }, () => download(id, path)) : choose]);
    let path = parts.length ? `/${parts.filter(Boolean).join("/")}` : null;
    if (path) fill(trail, crumbs(id, path));
    refresh = watch(body, {
      signal: visit,
      async load() {
        if (!path) fill(trail, crumbs(id, (path = (await get(sandboxPath(id, "/pinfold"), {}, visit)).workspace)));
        return look(id, path, visit);
      },
      show(found) {
        here = found;
        showTools(found.content ? found.path : null);
        if (found.entries) showListing(found.entries);
        return found.content ?? holder;
      },
    });
    // A folder follows what programs do in it. A file stays as it is being read.
    poll(visit, EVERY, () => here?.entries?.length <= MAX_FOLLOWED && refresh());
  };
}
