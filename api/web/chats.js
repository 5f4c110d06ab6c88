// Reads and changes the stored chats. Each change touches only its own records, so tabs cannot undo each other's work.
// A chat is { id, title, updatedAt, leaf, deletedAt }, where `leaf` is a turn of the branch that is shown.
// A turn is { chat, id, parent, createdAt, role, content, reasoning, images }. A reply adds its figures, how it
// ended, and a `stream` while it runs.

import { keysOfChat, newId, read, settled, titleOf, write } from "./storage.js";
import { Tree } from "./tree.js";

const ERASE_AFTER_MS = 5 * 60_000;

export const turnsOf = (chat) => read(({ turns }) => settled(turns.getAll(keysOfChat(chat))));

export const runningTurns = () => read(({ turns }) => settled(turns.index("running").getAll()));

export async function listChats() {
  const all = await read(({ chats }) => settled(chats.getAll()));
  return all.filter((chat) => !chat.deletedAt).sort((a, b) => b.updatedAt - a.updatedAt);
}

export async function searchChats(text) {
  const [found, wanted] = [[], text.trim().toLowerCase()];
  const matches = (words) => words.toLowerCase().includes(wanted);
  for (const chat of await listChats()) {
    if (matches(chat.title) || (await turnsOf(chat.id)).some((turn) => !turn.isDeleted && matches(turn.content)))
      found.push(chat);
  }
  return found;
}

export const newTurn = (chat, parent, role, fields) => ({
  chat,
  id: newId(),
  parent,
  createdAt: Date.now(),
  role,
  content: "",
  ...fields,
});

/** Stores turns of one chat, which is created if need be, and makes the last one's branch the one that is shown. */
export function addTurns(added) {
  const id = added[0].chat;
  return write({ chat: id, turns: added.map((turn) => turn.id) }, async ({ chats, turns }) => {
    const title = (await settled(chats.get(id)))?.title ?? titleOf(added[0].content);
    chats.put({ id, title, updatedAt: Date.now(), leaf: added.at(-1).id });
    for (const turn of added) turns.put(turn);
  });
}

export const updateChat = (id, fields, news = {}) =>
  write({ chat: id, turns: [], ...news }, async ({ chats }) => {
    const chat = await settled(chats.get(id));
    if (chat) chats.put({ ...chat, ...fields });
  });

/** Replaces each turn by what `change` makes of it, unless that is nothing. Returns the new turns. */
export const updateTurns = (chat, ids, change) =>
  write({ chat, turns: ids }, async ({ turns }) => {
    const stored = await Promise.all(ids.map((id) => settled(turns.get([chat, id]))));
    const changed = stored.filter(Boolean).map(change).filter(Boolean);
    for (const turn of changed) turns.put(turn);
    return changed;
  });

export const asDeleted = (turn, isDeleted = true) => ({
  ...turn,
  isDeleted,
  deletedAt: isDeleted ? Date.now() : undefined,
});

/** Erases the text of what was deleted, once that can no longer be undone. */
export const eraseDeleted = () =>
  write({ hasErased: true }, async ({ chats, turns, values }) => {
    const before = Date.now() - ERASE_AFTER_MS;
    const due = await settled(turns.index("deleted").getAll(IDBKeyRange.upperBound(before)));
    for (const { chat, id, parent, content } of due) {
      turns.put({ chat, id, parent, isDeleted: true });
      for (const part of ["", "/images"]) values.delete(`draft/${chat}/${id}${part}`);
      const record = await settled(chats.get(chat));
      if (record?.title !== titleOf(content)) continue;
      const [first] = new Tree(await settled(turns.getAll(keysOfChat(chat)))).all();
      chats.put({ ...record, title: first ? titleOf(first.content) : "An empty chat" });
    }
    for (const { id } of (await settled(chats.getAll())).filter(({ deletedAt }) => deletedAt < before)) {
      chats.delete(id);
      turns.delete(keysOfChat(id));
      values.delete(IDBKeyRange.bound(`draft/${id}/`, `draft/${id}/\uffff`));
    }
  });
