// The pieces that every view is made of.

import { fill, h, icon, list, slot } from "./dom.js";
import { printable } from "./format.js";

const messageOf = (error) => printable(error.message);

export function toast(text, kind = "ok") {
  const failed = kind === "bad";
  const dismiss = button({ name: "Dismiss", icon: "close", quiet: true }, () => note.remove());
  const note = h(`div.toast.${kind}`, { role: failed ? "alert" : "status" },
    icon(failed ? "alert" : "check"), h("span", text), dismiss);
  const stack = document.getElementById("toasts");
  stack.append(note);
  if (stack.children.length > 3) stack.firstChild.remove();
  setTimeout(() => note.remove(), failed ? 15000 : 4000);
}

/** It is busy until `action` settles, and shows its failure. `name` is for screen readers. */
export function button({ label, name, icon: picture, kind = "", quiet, id, repeats }, action) {
  const element = h(`button.button.${kind}.${quiet ? "quiet" : ""}.${label ? "" : "square"}`,
    { type: "button", "aria-label": name, title: name, "data-id": id },
    picture && icon(picture), label);
  element.addEventListener("click", async ({ detail: clicks }) => {
    if (clicks > 1 && !repeats) return; // By now, another row's button may be under the pointer.
    if (element.ariaBusy === "true") return; // Not `disabled`, which would lose the focus.
    element.ariaBusy = "true";
    try {
      await action();
    } catch (error) {
      if (error.name !== "AbortError") toast(messageOf(error), "bad");
    } finally {
      element.ariaBusy = null;
    }
  });
  return element;
}

export function copyButton(name, text) {
  if (!navigator.clipboard) return null; // Only HTTPS and loopback have one.
  return button({ name, icon: "copy", quiet: true }, async () => {
    await navigator.clipboard.writeText(text);
    toast("Copied");
  });
}

const TONES = {
  Running: "ok", Ready: "ok", Allowed: "ok", Failed: "bad", Blocked: "bad", Paused: "warn", Hibernated: "warn",
  Pending: "busy", Pausing: "busy", Resuming: "busy", Stopping: "busy", Creating: "busy",
};

export const badge = (state, title) => h(`span.badge.${TONES[state] ?? ""}`, { title }, state);

export const empty = (picture, title, text, ...actions) =>
  h("div.empty", h("div.emblem", icon(picture)), h("h3", title), text && h("p", text), actions);

export const loading = () =>
  h("div.loading", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));

export function failure(error, retry) {
  const element = empty("alert", "This could not be loaded", messageOf(error),
    retry && button({ label: "Try again", icon: "refresh" }, retry));
  element.classList.add("bad");
  element.role = "alert";
  return element;
}

export const heading = (title, text, ...actions) =>
  h("header.heading", h("div", h("h1", title), h("p", text)), h("div.actions", actions));

export const card = (title, ...content) =>
  h("section.card", h("div.toolbar", h("h2", title)), content);

/**
 * Call `work` now, and `every` ms after each end while the page is visible, until `signal` aborts.
 * Gives a function that calls it at once. Calls never overlap, so answers come in order.
 */
export function poll(signal, every, work) {
  let timer, last = Promise.resolve();
  const tick = () => (document.hidden ? (timer = setTimeout(tick, every)) : run());
  const run = () => (last = last.then(async () => {
    clearTimeout(timer);
    if (signal.aborted) return;
    await work();
    if (every && !signal.aborted) timer = setTimeout(tick, every);
  }));
  signal.addEventListener("abort", () => clearTimeout(timer));
  run();
  return run;
}

/**
 * Keep `show(await load())` in `parent`, with its loading and error states. While a server that
 * did answer is out of reach, what it gave stays, under a warning.
 */
export function watch(parent, { signal, every, load, show, failed = failure }) {
  const [notice, body] = [h("div"), h("div.watched", loading())];
  const warn = slot(notice, (text) =>
    text && h("p.notice.warn", { role: "alert" }, icon("alert"), `${text} Trying again…`));
  let shown = null, problem = null;
  const refresh = poll(signal, every, async () => {
    try {
      const value = await load();
      if (signal.aborted) return;
      const content = show(value);
      if (content !== shown) fill(body, (shown = content));
      problem = null;
      warn(null);
    } catch (error) {
      if (signal.aborted) return;
      if (shown && every && (error.status === 0 || error.status >= 500)) return warn(messageOf(error));
      if (error.message !== problem) fill(body, failed(error, refresh));
      [shown, problem] = [null, error.message];
      warn(null);
    }
  });
  fill(parent, notice, body);
  return refresh;
}

/** `columns` are [title, classes]. `cells(item)` gives a row's cells. Call `show` with the items. */
export function table(name, columns, cells) {
  const body = h("tbody");
  const heads = columns.map(([title, classes = ""]) =>
    h(`th.${classes}`, { scope: "col" }, title || h("span.unseen", "Actions")));
  const show = list(body, (item) =>
    h("tr", cells(item).map((cell, n) => h(`td.${columns[n][1] ?? ""}`, cell))));
  const element = h("div.scroller", h("table", { "aria-label": name }, h("thead", h("tr", heads)), body));
  return { element, show };
}

/** Previous and next, for the server's `pagination`. `turn` is given the page that is wanted. */
export function pager(turn) {
  const element = h("div");
  const step = (label, page, possible) => {
    const control = button({ label, id: label, repeats: true }, () => turn(page));
    control.disabled = !possible;
    return control;
  };
  const show = slot(element, ({ page, totalPages, totalItems }) => totalPages > 1 &&
    h("nav.toolbar.foot", { "aria-label": "Pages" },
      h("span.muted.grow", `Page ${page} of ${totalPages}, ${totalItems} in all`),
      step("Previous", page - 1, page > 1), step("Next", page + 1, page < totalPages)));
  return { element, show };
}

let fields = 0;

export function field(label, control, hint) {
  control.id = `field-${++fields}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h("div.field", h("label", { for: control.id }, label), control,
    hint && h("small", { id: `${control.id}-hint` }, hint));
}

export const input = (attributes = {}) =>
  h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

export const options = (pairs) => pairs.map(([value, label]) => h("option", { value }, label));

/** A form that is busy while `action` runs, and shows its failure in place. */
export function form(content, submit, action, ...others) {
  const problem = h("div");
  const element = h("form.form", content, problem, h("div.actions", others, submit));
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (submit.ariaBusy === "true") return;
    submit.ariaBusy = "true";
    fill(problem);
    try {
      await action();
    } catch (error) {
      if (!element.isConnected) toast(messageOf(error), "bad");
      fill(problem, h("p.notice.bad", { role: "alert" }, icon("alert"), messageOf(error)));
    } finally {
      submit.ariaBusy = null;
    }
  });
  return element;
}

/**
 * A modal form. It gives true once `action` has worked, and false if it is dismissed.
 * While `action` runs it can be dismissed only with `undo`, which then gets what that gave.
 */
export function dialog({ title, label, kind = "primary", undo }, content, action = () => {}) {
  const submit = h(`button.button.${kind}`, label);
  const committed = () => submit.ariaBusy === "true" && !undo;
  const cancel = button({ label: "Cancel" }, () => committed() || element.close());
  const element = h("dialog", { "aria-label": title, oncancel: (event) => committed() && event.preventDefault() }, h("h2", title),
    form(content, submit, async () => {
      cancel.disabled = !undo;
      try {
        const made = await action();
        if (element.open) element.close("done");
        else await undo?.(made);
      } finally {
        cancel.disabled = false;
      }
    }, cancel));
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => element.addEventListener("close", () => {
    element.remove();
    resolve(element.returnValue === "done");
  }));
}

export const confirm = (title, text, label, action) =>
  dialog({ title, label, kind: "danger" }, h("p", text), action);

export const href = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

/** A view's own settings, kept in its address so that Back and a reload find them again. */
export const remembered = () => new URLSearchParams(location.hash.split("?")[1]);

function remember(settings) {
  const query = String(new URLSearchParams(Object.entries(settings).filter(([, value]) => value)));
  const place = `${location.hash.split("?")[0] || "#/"}${query && "?"}${query}`;
  if (place !== location.hash) history.replaceState(null, "", place);
}

/** Load a list's page, or its last if there are no longer so many. `settings` are remembered too. */
export async function loadPage(load, wanted, signal, settings = {}) {
  const found = await load(wanted);
  if (!found.items.length && wanted > 1) return loadPage(load, Math.max(1, Math.min(wanted - 1, found.pagination.totalPages)), signal, settings);
  if (!signal.aborted) remember({ page: wanted > 1 && wanted, ...settings });
  return found;
}

export const rememberedPage = () => Math.max(1, Math.min(1e6, Number.parseInt(remembered().get("page")) || 1));
