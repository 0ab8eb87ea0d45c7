// The forms that make a sandbox and a pool.

import { get, post, remove, sandboxPath } from "./api.js";
import { h } from "./dom.js";
import { printable, shortId } from "./format.js";
import { dialog, field, href, input, options, toast } from "./ui.js";

const IDLE = ["tail", "-f", "/dev/null"];
const OTHER = "image:";

export const LIFETIMES = [[600, "10 minutes"], [3600, "1 hour"], [28800, "8 hours"], [86400, "1 day"]];

/** The server checks the rest, and has no word for these two slips. */
export function checkedHost(text) {
  const [, site] = /^[a-z][\w+.-]*:\/\/([^/]*)/i.exec(text) ?? [];
  if (site !== undefined) throw new Error(`Give only the host, such as ${site || "example.com"}, and not a URL.`);
  if (/[\s,]/.test(text)) throw new Error("Give one host at a time.");
  return text;
}

export const snapshotName = (snapshot) => printable(snapshot.name || shortId(snapshot.id));

/** A source is "image:NAME", "snapshot:ID" or "pool:NAME". */
async function sourceFields(chosen, withPools) {
  const [images, snapshots, pools] = await Promise.all([
    get("pinfold/images"),
    get("snapshots", { state: "Ready", pageSize: 200 }),
    withPools ? get("pools") : { items: [] },
  ]);
  const group = (label, pairs) => pairs.length > 0 && h("optgroup", { label }, options(pairs));
  const select = h("select",
    group("Images", [
      ["image:host", "host (this machine's programs, read-only)"],
      ...images.items.map(({ name }) => [`image:${name}`, name]),
      [OTHER, "Another image…"],
    ]),
    group("Snapshots", snapshots.items.map((each) => [`snapshot:${each.id}`, snapshotName(each)])),
    group("Pools", pools.items.map(({ name }) => [`pool:${name}`, name])));
  if (![...select.options].some(({ value }) => value === chosen)) select.append(...options([[chosen, chosen]]));
  select.value = chosen;
  const other = input({ placeholder: "python:3.12-slim" });
  const otherField = field("Image", other, "It is pulled from its registry if the server lacks it.");
  const sync = () => { otherField.hidden = !(other.required = select.value === OTHER); };
  select.addEventListener("change", sync);
  sync();
  const read = () => {
    const [, kind, name] = /^(\w+):(.*)$/s.exec(select.value);
    return { [kind]: name || other.value.trim() };
  };
  return { select, content: [field("Start from", select), otherField], read };
}

function variables(text) {
  const lines = text.split("\n").map((line, n) => [line.trim(), n + 1]).filter(([line]) => line);
  return Object.fromEntries(lines.map(([line, number]) => {
    const found = /^([^=\s]+)=(.*)$/.exec(line);
    if (!found) throw new Error(`Line ${number} of the variables is not NAME=value.`);
    return [found[1], found[2]];
  }));
}

/** Limits and the network, which a pool fixes for its sandboxes. */
function confinementFields() {
  const [cpu, memory] = [input({ placeholder: "No limit" }), input({ placeholder: "No limit" })];
  const network = h("select", options([["deny", "Only the hosts that I allow"], ["allow", "The open internet"]]));
  const hosts = input({ placeholder: "None" });
  const hostsField = field("Allowed hosts", hosts, "Such as example.com, *.example.org:443. You can allow more later.");
  network.addEventListener("change", () => { hostsField.hidden = network.value !== "deny"; });
  const read = () => ({
    resourceLimits: { cpu: cpu.value.trim() || undefined, memory: memory.value.trim() || undefined },
    networkPolicy: {
      defaultAction: network.value,
      egress: (hostsField.hidden ? [] : hosts.value.match(/[^\s,]+/g) ?? []).map((target) => ({ action: "allow", target: checkedHost(target) })),
    },
  });
  const element = h("div.fields",
    h("div.pair", field("CPUs", cpu, "Such as 2 or 500m"), field("Memory", memory, "Such as 512Mi or 2Gi")),
    field("Network", network), hostsField);
  return { element, read };
}

export async function createSandbox(chosen = "image:host") {
  const [source, confinement] = [await sourceFields(chosen, true), confinementFields()];
  const name = input({ placeholder: "Optional", maxlength: 63 });
  const life = h("select", options([...LIFETIMES, ["", "Until it is killed"]]));
  life.value = 3600;
  const env = h("textarea", { rows: 2, placeholder: "NAME=value", spellcheck: "false" });
  const sync = () => { confinement.element.hidden = "pool" in source.read(); };
  source.select.addEventListener("change", sync);
  sync();
  const content = [h("div.pair", field("Name", name), field("Lifetime", life)), source.content,
    confinement.element, field("Environment variables", env)];
  let made;
  const undo = () => remove(sandboxPath(made.id));
  const created = await dialog({ title: "New sandbox", label: "Create", undo }, content, async () => {
    const { image, snapshot, pool } = source.read();
    made = await post("sandboxes", {
      ...(pool ? { extensions: { poolRef: pool } } : confinement.read()),
      ...(image && { image: { uri: image }, entrypoint: IDLE }),
      snapshotId: snapshot,
      timeout: Number(life.value) || undefined,
      env: variables(env.value),
      metadata: { name: name.value.trim() || undefined },
    });
  });
  if (created) location.hash = href("sandboxes", made.id);
}

export function capacityFields({ bufferMin = 2, poolMax = 100 } = {}) {
  const [warm, most] = [bufferMin, poolMax].map((value) => input({ type: "number", min: 0, required: true, value }));
  function read() {
    if (+warm.value > +most.value) throw new Error(`A pool cannot keep ${+warm.value} warm when at most ${+most.value} may be in use.`);
    return { bufferMin: +warm.value, bufferMax: +warm.value, poolMin: 0, poolMax: +most.value };
  }
  return { element: h("div.pair", field("Keep warm", warm), field("Most in use", most)), read };
}

export async function createPool() {
  const [source, confinement] = [await sourceFields("image:host", false), confinementFields()];
  const [name, capacity] = [input({ required: true }), capacityFields()];
  const content = [field("Name", name), source.content, capacity.element, confinement.element];
  const undo = (pool) => remove(`pools/${pool.name}`);
  const created = await dialog({ title: "New pool", label: "Create", undo }, content, async () => {
    if (!/^[a-z\d]([-a-z\d]{0,61}[a-z\d])?$/.test(name.value.trim())) {
      throw new Error("A pool's name has up to 63 small letters, digits and hyphens, such as my-pool.");
    }
    const { image, snapshot } = source.read();
    const template = { image, snapshotId: snapshot, ...confinement.read() };
    return post("pools", { name: name.value.trim(), template, capacitySpec: capacity.read() });
  });
  if (created) toast("Pool created");
}
