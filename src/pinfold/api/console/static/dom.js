// Building elements. A string is always a text node or an attribute's value, and never markup.

const SVG = "http://www.w3.org/2000/svg";

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function dress(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

/** `h("a.button.primary", {href}, "Open")`. The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  return dress(element, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

export function svg(tag, attributes, ...children) {
  return dress(document.createElementNS(SVG, tag), attributes, children);
}

/** Do `change`, and if it replaced the focused control, focus the one with the same `data-id`. */
function keepingFocus(parent, change) {
  const focused = document.activeElement;
  const id = parent.contains(focused) && focused.dataset.id;
  change();
  if (id && document.activeElement !== focused) {
    const successor = parent.querySelector(`[data-id="${CSS.escape(id)}"]`);
    (successor ?? parent.closest("[tabindex]"))?.focus({ preventScroll: true });
  }
}

export function fill(parent, ...children) {
  keepingFocus(parent, () => parent.replaceChildren(...present(children)));
}

/** A function that shows `render(value)` in `parent`, and leaves it alone if nothing changed. */
export function slot(parent, render) {
  let shown;
  return (value) => {
    const text = JSON.stringify([value]);
    if (text !== shown) fill(parent, render(value));
    shown = text;
  };
}

/** As `slot`, for a list: an item that has not changed keeps its element. */
export function list(parent, render) {
  let known = new Map();
  return (items) => keepingFocus(parent, () => {
    const next = new Map();
    for (const item of items) {
      const text = JSON.stringify(item);
      next.set(text, known.get(text) ?? render(item));
    }
    for (const [text, element] of known) if (!next.has(text)) element.remove();
    let at = parent.firstChild;
    for (const element of next.values()) {
      if (element === at) at = at.nextSibling;
      else parent.insertBefore(element, at);
    }
    known = next;
  });
}

const ICONS = {
  box: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  layers: "M12 4l9 4.5-9 4.5-9-4.5zM3 12.5l9 4.5 9-4.5M3 16.5l9 4.5 9-4.5",
  camera: "M3 8h4l2-3h6l2 3h4v11H3zM12 16.5a3.5 3.5 0 100-7 3.5 3.5 0 000 7z",
  grid: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 14h6v6h-6z",
  plus: "M12 5v14M5 12h14",
  pause: "M8.5 5v14M15.5 5v14",
  play: "M7 4.5l12 7.5-12 7.5z",
  fork: "M6 4v4a4 4 0 004 4h4a4 4 0 004-4V4M12 12v8",
  stop: "M6.5 6.5h11v11h-11z",
  clock: "M12 21a9 9 0 100-18 9 9 0 000 18zM12 7v5l3.5 2",
  disk: "M3 14l3-9h12l3 9v5H3zM3 14h18M7 16.5h.1",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  terminal: "M5 7l5 5-5 5M13 17h6",
  folder: "M3 5h6l2 3h10v11H3z",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  link: "M7 17L17 7M9 7h8v8",
  diff: "M12 4v10M7 9h10M7 19h10",
  globe: "M12 21a9 9 0 100-18 9 9 0 000 18zM3 12h18M12 3c-5 5-5 13 0 18 5-5 5-13 0-18",
  pulse: "M3 12h4l3-7 4 14 3-7h4",
  upload: "M12 16V4M7 9l5-5 5 5M4 20h16",
  download: "M12 4v12M7 11l5 5 5-5M4 20h16",
  refresh: "M19.5 13a7.6 7.6 0 11-1.5-5.6L20 10M20 4v6h-6",
  undo: "M9 5L4 10l5 5M4 10h11a4.5 4.5 0 010 9h-3",
  alert: "M12 4l9.5 16h-19zM12 10v4.5M12 17.3v.1",
  check: "M5 12.5l4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  search: "M10.5 17a6.5 6.5 0 100-13 6.5 6.5 0 000 13zM15.5 15.5L20 20",
  theme: "M12 21a9 9 0 100-18 9 9 0 000 18zM12 3v18M12 9l5-4M12 14l8-6M12 19l9-7",
  leave: "M10 4H4v16h6M15 8l4 4-4 4M9 12h10",
};

export function icon(name) {
  const shape = svg("path", { d: ICONS[name] });
  return svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, shape);
}
