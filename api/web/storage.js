// The chat is kept in IndexedDB, which has room for images. Its version is that of the database.

const VERSION = 1;

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

async function store(mode) {
  if (!database) {
    const opening = indexedDB.open("warmslot", VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore("chat");
    database = settled(opening);
  }
  return (await database).transaction("chat", mode).objectStore("chat");
}

export const load = async (name) => settled((await store("readonly")).get(name));

/** Saves all the entries or none. */
export async function save(entries) {
  const chat = await store("readwrite");
  for (const [name, value] of Object.entries(entries)) chat.put(value, name);
  await new Promise((resolve, reject) => {
    chat.transaction.oncomplete = resolve;
    chat.transaction.onabort = () => reject(chat.transaction.error);
  });
}
