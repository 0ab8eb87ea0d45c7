// Shells in the sandbox. They outlive this view, and the server says which there are.

import { address, execdPath, get, post, remove, sandboxPath } from "./api.js";
import { fill, h, slot } from "./dom.js";
import { printable } from "./format.js";
import { button, confirm, failure, loading } from "./ui.js";

const [INPUT, REPLAY] = [0, 3];
const TAKEN_OVER = 4001;
const BACKLOG = 4 << 20; // Bytes that may wait to be drawn.
const PIECE = 64 << 10;
const RETRY = 1500;

const NAMES = ["Black", "Red", "Green", "Yellow", "Blue", "Magenta", "Cyan", "White"];
const PALETTES = {
  light: ["#1c2328", "#c0303a", "#16794a", "#8a6100", "#1f62c9", "#8b45c4", "#0d7d86", "#6b7780"],
  dark: ["#59656f", "#ff8088", "#5fd69a", "#f0c560", "#78b2ff", "#cfa2ff", "#5cd6dd", "#d5dde3"],
};

function theme(element) {
  const style = getComputedStyle(element);
  const colours = PALETTES[document.documentElement.dataset.theme];
  return {
    background: style.backgroundColor,
    foreground: style.color,
    cursor: style.color,
    cursorAccent: style.backgroundColor,
    selectionBackground: "#2bb8a055",
    ...Object.fromEntries(NAMES.flatMap((name, n) => [[name.toLowerCase(), colours[n]], [`bright${name}`, colours[n]]])),
  };
}

/** The connection to one of the server's terminals, which it keeps up until `signal` aborts. */
class Shell {
  #socket = null;
  #offset = 0; // Of the next byte of output.
  #waiting = 0;
  #replaying = 0;
  #timer;
  session = null;

  constructor(id, screen, signal, report) {
    Object.assign(this, { id, screen, signal, report });
    const encoder = new TextEncoder();
    screen.onData((text) => this.#type(encoder.encode(text)));
    screen.onBinary((text) => this.#type(Uint8Array.from(text, (c) => c.charCodeAt(0))));
    screen.onResize(() => this.#resize());
    signal.addEventListener("abort", () => this.#drop());
  }

  /** Show that terminal from now on. The one before runs on. */
  open(session) {
    this.#drop();
    [this.session, this.#offset] = [session, 0];
    this.screen.write("\x1bc"); // Unlike `reset`, it comes after what is still waiting to be drawn.
    return session ? this.connect() : this.report("", "No shell is open");
  }

  async connect() {
    this.#drop();
    this.report("busy", "Connecting…");
    try {
      const { session } = this;
      await get(execdPath(this.id, `/pty/${session}`), {}, this.signal);
      const { headers } = await get(sandboxPath(this.id, "/endpoints/44772"), {}, this.signal);
      const url = address(execdPath(this.id, `/pty/${session}/ws`), { since: this.#offset, takeover: 1 });
      url.protocol = url.protocol.replace("http", "ws");
      if (session !== this.session) return;
      this.#drop();
      this.#listen(new WebSocket(url, ["pinfold.browser", `pinfold.token.${headers["X-EXECD-ACCESS-TOKEN"]}`]));
    } catch (error) {
      if (this.signal.aborted) return;
      if (error.status === 0) this.#retry();
      else if (error.status === 404) this.report("", "This shell has ended");
      else this.report("bad", printable(error.message), true);
    }
  }

  #listen(socket) {
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }) => (typeof data === "string" ? this.#heard(JSON.parse(data)) : this.#show(data));
    socket.onclose = ({ code }) => {
      if (code === TAKEN_OVER) this.report("warn", "This shell is open in another window", true);
      else this.#retry();
    };
  }

  #heard({ type, exit_code: status, error }) {
    if (type === "connected") {
      this.#resize();
      this.report("ok", "Connected");
    } else if (type === "exit" || type === "error") {
      this.#drop();
      if (type === "exit") this.report("", `The shell exited with status ${status}`);
      else this.report("bad", printable(error), true);
    }
  }

  #show(data) {
    const view = new DataView(data), old = view.getUint8(0) === REPLAY;
    const output = new Uint8Array(data, old ? 9 : 1);
    this.#offset = (old ? Number(view.getBigUint64(1)) : this.#offset) + output.length;
    this.#waiting += output.length;
    this.#replaying += old;
    this.screen.write(output, () => {
      this.#waiting -= output.length;
      this.#replaying -= old;
    });
    if (this.#waiting > BACKLOG) {
      // A browser cannot slow a WebSocket down. So leave, and come back to the scrollback.
      this.#drop();
      this.screen.write("", () => this.signal.aborted || this.connect());
    }
  }

  #retry() {
    this.report("warn", "Reconnecting…");
    this.#timer = setTimeout(() => this.connect(), RETRY);
  }

  #drop() {
    clearTimeout(this.#timer);
    if (!this.#socket) return;
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    this.#socket = null;
  }

  #send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(message);
  }

  #type(data) {
    // Old output may hold questions for the terminal, whose answers would now be typed in.
    if (this.#replaying && data[0] === 0x1b) return;
    for (let at = 0; at < data.length; at += PIECE) {
      this.#send(Uint8Array.from([INPUT, ...data.subarray(at, at + PIECE)]));
    }
  }

  #resize() {
    this.#send(JSON.stringify({ type: "resize", cols: this.screen.cols, rows: this.screen.rows }));
  }
}

/** xterm.js scrolls by wheel alone. */
function scrollByTouch(screen, element) {
  let last = 0;
  element.addEventListener("touchstart", ({ touches }) => { last = touches[0].clientY; }, { passive: true });
  element.addEventListener("touchmove", (event) => {
    const height = element.clientHeight / screen.rows, lines = Math.trunc((last - event.touches[0].clientY) / height);
    if (event.touches.length > 1) return;
    event.preventDefault();
    screen.scrollLines(lines);
    last -= lines * height;
  }, { passive: false });
}

/** A button for each of the sandbox's terminals. `choose` is given the one to show, or null. */
function shellPicker(id, signal, choose) {
  const stored = `pinfold.terminal.${id}`, element = h("div.actions.shells", { role: "group", "aria-label": "Shells" });
  let sessions = [], chosen = null;
  const draw = slot(element, () => sessions.map((session, n) => Object.assign(
    button({ label: `Shell ${n + 1}`, quiet: session !== chosen, id: session }, () => pick(session)),
    { ariaCurrent: String(session === chosen) })));
  const running = async () => (await get(sandboxPath(id, "/pinfold/terminals"), {}, signal)).items.map((each) => each.id);
  function pick(session) {
    sessionStorage.setItem(stored, (chosen = session));
    draw([sessions, chosen]);
    return choose(session);
  }
  async function add() {
    const [others, { session_id: made }] = await Promise.all([running(), post(execdPath(id, "/pty"), {})]);
    sessions = [...others, made];
    await pick(made);
  }
  async function close() {
    if (chosen) await remove(execdPath(id, `/pty/${chosen}`)).catch((error) => error.status === 404 || Promise.reject(error));
    sessions = (await running()).filter((each) => each !== chosen);
    await pick(sessions.at(-1) ?? null);
  }
  async function begin() {
    sessions = await running();
    await (sessions.length ? pick(sessions.find((each) => each === sessionStorage.getItem(stored)) ?? sessions.at(-1)) : add());
  }
  return { element, add, close, begin };
}

async function start(panel, signal, id) {
  const { FitAddon, Terminal } = await import("./xterm.js");
  if (signal.aborted) return;
  const [status, holder] = [h("div.status.grow", { role: "status" }), h("div")];
  const well = h("div.well", holder);
  const shells = shellPicker(id, signal, (session) => shell.open(session));
  const add = button({ label: "New shell", icon: "plus" }, async () => { await shells.add(); screen.focus(); });
  const close = button({ label: "Close shell", icon: "close" }, () =>
    shell.session && confirm("Close this shell?", "Whatever runs in it is killed.", "Close", shells.close));
  const hint = h("span.muted.medium", h("kbd", "Ctrl"), " ", h("kbd", ","), " leaves the terminal");
  fill(panel, h("section.card.terminal-card", h("div.toolbar", shells.element, status, hint, add, close), well));

  const screen = new Terminal({
    fontFamily: getComputedStyle(well).fontFamily,
    fontSize: 13,
    lineHeight: 1.2,
    scrollback: 10000,
    minimumContrastRatio: 4.5,
    theme: theme(well),
    linkHandler: { activate() {} }, // A program's links stay text.
    logLevel: "off",
  });
  const fit = new FitAddon();
  screen.loadAddon(fit);
  screen.open(holder);
  fit.fit();
  scrollByTouch(screen, holder);
  screen.attachCustomKeyEventHandler((event) => {
    if (event.ctrlKey && event.key === ",") add.focus();
    else if (event.ctrlKey && event.key === "c" && screen.hasSelection()) setTimeout(() => screen.clearSelection());
    else return true;
    return false;
  });
  const resized = new ResizeObserver(() => fit.fit());
  resized.observe(holder);
  addEventListener("theme", () => { screen.options.theme = theme(well); }, { signal });
  signal.addEventListener("abort", () => { resized.disconnect(); screen.dispose(); });

  const shell = new Shell(id, screen, signal, (tone, text, again) => fill(status,
    h(`span.badge.bare.${tone}`, text), again && button({ label: "Reconnect" }, () => shell.connect())));
  if (!document.activeElement.matches("button, dialog *")) screen.focus();
  await shells.begin();
}

export function terminalTab(panel, signal, { id }) {
  fill(panel, h("div.card", loading()));
  start(panel, signal, id).catch((error) => {
    if (!signal.aborted) fill(panel, h("div.card", failure(error, () => location.reload())));
  });
}
