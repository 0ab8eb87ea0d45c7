// The frame: signing in, navigation, and which view an address means.

import { get, laptop, signIn, signOut, signedIn } from "./api.js";
import { imagesView, poolsView, snapshotsView } from "./catalog.js";
import { fill, h, icon } from "./dom.js";
import { APPROVALS_EVERY, approvalsView, diskView, networksView } from "./machine.js";
import { reviewView, reviewsView } from "./reviews.js";
import { sandboxView } from "./sandbox.js";
import { sandboxesView } from "./sandboxes.js";
import { button, empty, field, form, href, input, poll } from "./ui.js";

const SECTIONS = new Map([
  ["sandboxes", { title: "Sandboxes", picture: "box", view: sandboxesView }],
  ...(laptop ? [
    ["approvals", { title: "Approvals", picture: "check", view: approvalsView }],
    ["reviews", { title: "Reviews", picture: "diff", view: reviewsView }],
    ["networks", { title: "Networks", picture: "globe", view: networksView }],
  ] : [["images", { title: "Images", picture: "layers", view: imagesView }]]),
  ["snapshots", { title: "Snapshots", picture: "camera", view: snapshotsView }],
  laptop ? ["disk", { title: "Disk", picture: "disk", view: diskView }] : ["pools", { title: "Pools", picture: "grid", view: poolsView }],
]);
const THEME = "pinfold.theme";

const root = document.documentElement;
const app = document.getElementById("app");
const systemDark = matchMedia("(prefers-color-scheme: dark)");
let frame = null; // While signed in.
let current = null; // The view that is open.

function applyTheme() {
  root.dataset.theme = localStorage.getItem(THEME) ?? (systemDark.matches ? "dark" : "light");
  dispatchEvent(new Event("theme"));
}

/** Choosing what the system has goes back to following it. */
function switchTheme() {
  const dark = root.dataset.theme !== "dark";
  if (dark === systemDark.matches) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, dark ? "dark" : "light");
  applyTheme();
}

const brand = () => h("div.brand", h("img", { src: "console/icon.svg", alt: "" }), h("span", "Pinfold"));

function closeView() {
  current?.life.abort();
  current = null;
  for (const open of document.querySelectorAll("dialog")) open.close();
}

function showSignIn(reason) {
  closeView();
  frame?.life.abort();
  frame = null;
  document.title = "Sign in · Pinfold";
  if (laptop) return fill(app, h("main.gate", brand(), h("div.card", h("h1", "This page is not signed in"),
    h("p", "Open the link that ", h("code", "pinfold console"), " prints. Each run of it has a new one."))));
  const key = input({ type: "password", required: true });
  const hint = [h("code", "pinfold serve"), " says where its key is when it starts."];
  const entry = form(field("API key", key, hint), h("button.button.primary", "Sign in"), async () => {
    await signIn(key.value.trim());
    route();
  });
  fill(app, h("main.gate", brand(), h("div.card", h("h1", "Sign in to the console"),
    reason && h("p.notice.warn", { role: "alert" }, icon("alert"), reason), entry),
  h("p.muted", "The key stays in this tab until you close it.")));
  key.focus();
}

function showFrame() {
  const main = h("main", { tabindex: -1 });
  const links = new Map([...SECTIONS].map(([name, { title, picture }]) =>
    [name, h("a", { href: href(name) }, icon(picture), title)]));
  fill(app, h("div.frame",
    button({ label: "Skip to the content", kind: "skip" }, () => main.focus()),
    h("aside", brand(), h("nav", { "aria-label": "Sections" }, [...links.values()]),
      h("div.corner", h("span.version", `v${root.dataset.version}`),
        button({ name: "Switch between light and dark", icon: "theme", quiet: true }, switchTheme),
        button({ name: "Sign out", icon: "leave", quiet: true }, () => signOut()))),
    main));
  const life = new AbortController();
  if (laptop) countWaiting(links.get("approvals"), life.signal);
  return { main, links, life };
}

function countWaiting(link, signal) {
  const count = link.appendChild(h("span.badge.warn", { hidden: true }));
  poll(signal, 2 * APPROVALS_EVERY, async () => {
    const { waiting } = await get("pinfold/approvals", {}, signal).catch(() => ({ waiting: [] }));
    Object.assign(count, { hidden: !waiting.length, textContent: waiting.length });
  });
}

function parts() {
  try {
    return location.hash.replace(/^#\/?|\?.*/g, "").split("/").map(decodeURIComponent);
  } catch {
    return ["?"];
  }
}

/** `pinfold console` puts its key in the link's fragment, which no request carries. */
async function takeKey(key) {
  history.replaceState(null, "", "#/");
  await signIn(key).catch(() => signOut());
  route();
}

function route() {
  if (laptop && location.hash.startsWith("#key=")) return takeKey(location.hash.slice(5));
  if (!signedIn()) return showSignIn();
  const [first, id, ...rest] = parts();
  const name = first || "sandboxes";
  const place = JSON.stringify([name, id, name === "reviews" && rest]);
  if (current?.place === place) return current.go?.(...rest);
  closeView();
  frame ??= showFrame();
  for (const [each, link] of frame.links) link.ariaCurrent = each === name ? "page" : null;
  const { main } = frame, life = new AbortController(), section = SECTIONS.get(name);
  document.title = `${section?.title ?? "Not found"} · Pinfold`;
  current = { place, life };
  if (name === "sandboxes" && /^[\w-]+$/.test(id ?? "")) {
    current.go = sandboxView(main, life.signal, id);
    current.go(...rest);
  } else if (section?.view === reviewsView && rest.length === 1) {
    reviewView(main, life.signal, id, rest[0]);
  } else if (section && !id) {
    section.view(main, life.signal);
  } else {
    fill(main, empty("search", "There is no such page", "", h("a.button", { href: "#/" }, "All sandboxes")));
  }
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

systemDark.addEventListener("change", applyTheme);
addEventListener("hashchange", route);
addEventListener("signout", (event) => showSignIn(event.detail));
applyTheme();
route();
