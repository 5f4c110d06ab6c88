// Exports all chats to a file, and imports such a file.

import { listChats, turnsOf } from "./chats.js";
import { html } from "./dom.js";
import { settled, write } from "./storage.js";
import { Tree } from "./tree.js";

const FORMAT = "warmslot-chats";
const VERSION = 1;
const DOWNLOAD_MS = 60_000;

const isText = (value) => typeof value === "string";
const isId = (value) => isText(value) && /^\d{1,64}$/.test(value);
const isObject = (value) => typeof value === "object" && value !== null;
const isImages = (value) => Array.isArray(value) && value.every((url) => isText(url) && url.startsWith("data:image/"));
const optional = (check) => (value) => value === undefined || check(value);

const CHAT = { id: isId, title: isText, updatedAt: Number.isFinite, leaf: isText, turns: Array.isArray };
const TURN = {
  id: isId,
  parent: isText,
  createdAt: Number.isFinite,
  role: (role) => role === "user" || role === "assistant",
  content: isText,
  reasoning: optional(isText),
  images: optional(isImages),
  ending: optional(isText),
  problem: optional(isText),
  timings: optional(isObject),
  sources: optional(isObject),
  miss: optional(isObject),
  firstToken: optional((value) => isObject(value?.parts)),
};

const only = (fields, record) => Object.fromEntries(Object.keys(fields).map((name) => [name, record[name]]));

export async function exportChats() {
  const chats = [];
  for (const chat of await listChats()) {
    const tree = new Tree(await turnsOf(chat.id));
    const turns = tree.all().map((turn) => only(TURN, { ...turn, parent: tree.parentOf(turn) }));
    chats.push(only(CHAT, { ...chat, leaf: tree.pathThrough(chat.leaf).at(-1)?.id ?? "", turns }));
  }
  const href = URL.createObjectURL(
    new Blob([JSON.stringify({ format: FORMAT, version: VERSION, chats })], { type: "application/json" }),
  );
  html("a", { href, download: `${FORMAT}-${new Date().toLocaleDateString("sv")}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

/** Adds what the browser lacks of the file's chats, and overwrites nothing. Returns the id of the first. */
export async function importChats(file) {
  let found;
  try {
    found = checked(JSON.parse(await file.text()));
  } catch (error) {
    throw new Error(
      `${file.name} was not imported: ${error instanceof SyntaxError ? "it is not valid JSON" : error.message}.`,
    );
  }
  for (const { turns: imported, ...chat } of found) {
    await write({ chat: chat.id }, async ({ chats, turns }) => {
      chats.put({ ...chat, ...(await settled(chats.get(chat.id))), deletedAt: undefined });
      for (const turn of imported) {
        const stored = await settled(turns.get([chat.id, turn.id]));
        const isLacking = !stored || stored.isDeleted || (!stored.stream && extendsText(turn, stored));
        if (isLacking) turns.put({ ...turn, chat: chat.id, parent: stored?.parent ?? turn.parent });
      }
    });
  }
  return found[0]?.id;
}

const extendsText = (turn, stored) =>
  turn.content.length > stored.content.length && turn.content.startsWith(stored.content);

function checked(data) {
  if (data?.format !== FORMAT || !Array.isArray(data.chats)) throw new Error("it is not an export of this page");
  if (data.version !== VERSION)
    throw new Error(`it has version ${data.version}, and this page reads version ${VERSION}`);
  return data.chats.map((chat, index) => {
    const [place, earlier] = [`chat ${index + 1}`, new Set([""])];
    const turns = valid(CHAT, chat, place).turns.map((turn, number) => {
      const where = `turn ${number + 1} of ${place}`;
      const kept = valid(TURN, turn, where);
      if (!earlier.has(turn.parent) || earlier.has(turn.id))
        throw new Error(`${where} does not follow from the turns before it`);
      earlier.add(turn.id);
      return kept;
    });
    return { ...only(CHAT, chat), turns };
  });
}

function valid(fields, record, place) {
  const wrong = Object.keys(fields).find((name) => !fields[name](record?.[name]));
  if (wrong) throw new Error(`${place} has no valid "${wrong}"`);
  return only(fields, record);
}
