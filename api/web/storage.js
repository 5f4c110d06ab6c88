// The chats lie in IndexedDB, which has room for images and is shared by all tabs. Every change is announced to them.

const VERSION = 2;
const STORES = ["chats", "turns", "values"];

const channel = new BroadcastChannel("warmslot");
const listeners = [];
const announce = (news) => listeners.forEach((listener) => listener(news));
channel.onmessage = ({ data }) => announce({ ...data, isForeign: true });

/**
 * After each change, `listener` gets `{ chat, turns }` (ids) or `{ value }` (a name).
 * A change in another tab also has `isForeign`.
 */
export const onChange = (listener) => listeners.push(listener);

export const newId = () => crypto.getRandomValues(new BigUint64Array(2)).join("");

export const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

export const keysOfChat = (chat) => IDBKeyRange.bound([chat], [chat, []]);

let database;

/** `onBlocked` is called if a tab with an older page keeps the database from being upgraded. */
export function openStorage(onBlocked) {
  const opening = indexedDB.open("warmslot", VERSION);
  opening.onblocked = onBlocked;
  opening.onupgradeneeded = ({ oldVersion }) => upgrade(opening.result, opening.transaction, oldVersion);
  database = settled(opening);
  return database.then((opened) => (opened.onversionchange = () => opened.close()));
}

async function upgrade(opened, transaction, oldVersion) {
  const chats = opened.createObjectStore("chats", { keyPath: "id" });
  const turns = opened.createObjectStore("turns", { keyPath: ["chat", "id"] });
  const values = opened.createObjectStore("values");
  turns.createIndex("running", "stream.touchedAt");
  turns.createIndex("deleted", "deletedAt");
  if (oldVersion !== 1) return;
  const old = transaction.objectStore("chat");
  const [list = [], settings = {}, reply] = await Promise.all(
    ["turns", "settings", "reply"].map((name) => settled(old.get(name))),
  );
  for (const [name, value] of Object.entries(settings)) values.put(value, `setting/${name}`);
  const [chat, now] = [newId(), Date.now()];
  const moved = list.map((turn, index) => ({ ...turn, parent: index ? String(index - 1) : "" }));
  if (reply) {
    const parent = list.length ? String(list.length - 1) : "";
    const stream = {
      id: reply.id,
      offset: reply.offset,
      hasTokens: Boolean(reply.turn.content || reply.turn.reasoning),
      touchedAt: 0,
    };
    if (reply.replaced) moved.push({ ...reply.replaced, parent });
    moved.push({ ...reply.turn, parent, stream });
  }
  moved.forEach((turn, index) => turns.put({ ...turn, chat, id: String(index), createdAt: index }));
  if (moved.length)
    chats.put({ id: chat, title: titleOf(moved[0].content), updatedAt: now, leaf: String(moved.length - 1) });
  opened.deleteObjectStore("chat");
}

export const titleOf = (text) =>
  [...text.trim().slice(0, 400).replace(/\s+/g, " ")].slice(0, 60).join("") || "An image";

async function transact(mode, work) {
  const transaction = (await database).transaction(STORES, mode);
  const completed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error ?? new Error("the browser gave up"));
  });
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  return (await Promise.all([work(stores), completed]))[0];
}

/** Runs `work` on the stores in one transaction, so it may await only their requests. */
export const read = (work) => transact("readonly", work);

/** Like `read`, but no other tab writes meanwhile. Without `turns`, the news stands for all of a chat's turns. */
export async function write(news, work) {
  const result = await transact("readwrite", work);
  channel.postMessage(news);
  announce(news);
  return result;
}

export const loadValue = (name) => read(({ values }) => settled(values.get(name)));

export const saveValue = (name, value) =>
  write({ value: name }, ({ values }) => void (value === undefined ? values.delete(name) : values.put(value, name)));
