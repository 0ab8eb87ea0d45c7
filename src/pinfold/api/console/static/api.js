// Calls to the server. The key is kept for this tab alone, and is sent only in a header.

const KEY = "pinfold.key";

/** The page is `pinfold console`'s, and not a server's. */
export const laptop = document.documentElement.dataset.place === "laptop";

export class ApiError extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export const signedIn = () => sessionStorage.getItem(KEY) !== null;

export async function signIn(key) {
  if (!/^[ -~]+$/.test(key)) throw new Error("A key has only letters, digits and punctuation.");
  await request("GET", "pinfold/sandboxes", { query: { pageSize: 1 }, key });
  sessionStorage.setItem(KEY, key);
}

export function signOut(reason = "") {
  sessionStorage.clear();
  dispatchEvent(new CustomEvent("signout", { detail: reason }));
}

/** The server gives each byte of a name that is not UTF-8 as a lone surrogate. */
function encode(value) {
  const byte = (character) => `%${(character.charCodeAt(0) & 0xff).toString(16)}`;
  return [...String(value)].map((c) => (/\p{Cs}/u.test(c) ? byte(c) : encodeURIComponent(c))).join("");
}

export function address(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().filter((value) => value != null).map((value) => `${name}=${encode(value)}`));
  return new URL(`v1/${path}${pairs.length ? "?" : ""}${pairs.join("&")}`, location.href);
}

export async function request(method, path, { query, json, body, headers, signal, key } = {}) {
  headers = { "OPEN-SANDBOX-API-KEY": key ?? sessionStorage.getItem(KEY) ?? "", ...headers };
  if (json !== undefined) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(json);
  }
  let reply;
  try {
    // A redirect would take the key along.
    const settings = { method, headers, body, signal, cache: "no-store", redirect: "error" };
    reply = await fetch(address(path, query), settings);
  } catch (error) {
    throw signal?.aborted ? error : new ApiError(0, "UNREACHABLE", "The server cannot be reached.");
  }
  if (reply.ok) return reply;
  const { code, message } = await reply.json().catch(() => ({}));
  if (reply.status === 401 && !key && signedIn()) signOut("The server no longer accepts that key.");
  throw new ApiError(reply.status, code, code === "INVALID_REQUEST" ? plainly(message) : message ?? `The server answered ${reply.status}.`);
}

/** Without the names of JSON fields, and the patterns, which no form shows. */
function plainly(message) {
  return message.replace(/(^|; )[a-z]\w*[A-Z.][\w.]*: /g, "$1")
    .replace(/String should match pattern '.*'/, "It has a character that is not allowed there");
}

export async function call(method, path, options) {
  const text = await (await request(method, path, options)).text();
  return text ? JSON.parse(text) : null;
}

export const get = (path, query, signal) => call("GET", path, { query, signal });
export const post = (path, json) => call("POST", path, { json });
export const remove = (path) => call("DELETE", path);
export const getText = async (path, query, signal) =>
  (await request("GET", path, { query, signal })).text();

export const sandboxPath = (id, rest = "") => `sandboxes/${encodeURIComponent(id)}${rest}`;
export const execdPath = (id, rest) => sandboxPath(id, `/proxy/44772${rest}`);
