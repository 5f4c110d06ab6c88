// Calls the server. Paths are relative, so the page works below a reverse proxy's prefix.

export const BASE = new URL(".", location).pathname; // servers behind one proxy share an origin, but not their keys
const KEY = `warmslot-key ${BASE}`;
const MODEL = `warmslot-model ${BASE}`;
const POLL_TIMEOUT_MS = 4000;

export class ServerError extends Error {
  constructor({ code, type, message }) {
    super(message);
    Object.assign(this, { code, type });
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

/** Tells keys apart by 16 bits, which can be stored without giving the key away. */
export const keyMark = () =>
  [...(sessionStorage.getItem(KEY) ?? "")].reduce((sum, letter) => (sum * 257 + letter.charCodeAt(0)) % 65521, 0);

/** Until the page has learnt whether the server is a router, `failure` says why it has not. */
export const firstContact = { failure: new Error("the server has not answered yet") };

export const chosenModel = () => sessionStorage.getItem(MODEL) ?? "";
export const chooseModel = (name) => sessionStorage.setItem(MODEL, name);

/** Names the chosen model to a router. Only a chat may load it, so that an open page takes no room. */
export function ofModel(path, { model = chosenModel(), loads = false } = {}) {
  return model ? `${path}?${new URLSearchParams({ model, ...(loads ? {} : { autoload: false }) })}` : path;
}

export async function call(path, { body, headers = {}, ...options } = {}) {
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  if (body) options = { method: "POST", body: JSON.stringify(body), ...options };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw new ServerError({
    code: response.status,
    type: error?.type,
    message: error?.message || `HTTP ${response.status}`,
  });
}

export const get = async (path) => (await call(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) })).json();

/** Yields each line's data, or null, with its size in bytes, since a stream is resumed at a byte offset. */
export async function* events(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream(), { signal }).getReader();
  const encoder = new TextEncoder();
  let rest = "";
  for (let read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      yield { data: line.startsWith("data: ") ? line.slice(6) : null, bytes: encoder.encode(line).length + 1 };
    }
  }
}
