// Holds the chat that this tab shows, and carries out what the user does to it. It never touches the DOM.
// The address names that chat after its "#", and after a "/" the question that is being edited.

import { addTurns, asDeleted, listChats, newTurn, turnsOf, updateChat, updateTurns } from "./chats.js";
import { latest, newStream, replyChanges, startReply, stopReply } from "./reply.js";
import { newId, onChange, read, settled } from "./storage.js";
import { Tree } from "./tree.js";

export const NEW_CHAT = "new";

class Conversation extends EventTarget {
  id = null;
  tree = new Tree([]);
  #turns = new Map();
  #path = [];
  #editedId = "";
  #loading = Promise.resolve();

  async start() {
    if (!location.hash) history.replaceState(null, "", `#${(await listChats())[0]?.id ?? NEW_CHAT}`);
    addEventListener("hashchange", () => this.#followAddress());
    onChange(({ chat, turns }) => chat === this.id && this.#load(turns));
    replyChanges.addEventListener("change", () => this.#changed());
    await this.#followAddress();
  }

  open(id, editedId = "") {
    const address = `#${id}${editedId && `/${editedId}`}`;
    history[id === this.id || this.id === NEW_CHAT ? "replaceState" : "pushState"](null, "", address);
    return this.#followAddress();
  }

  get turns() {
    return this.#path.map(latest);
  }

  get running() {
    return [...this.#turns.values()].find((turn) => turn.stream);
  }

  get edited() {
    return this.#path.find(({ id }) => id === this.#editedId);
  }

  /** Adds a question, as a new branch if one is being edited. */
  async send(content, images) {
    const chat = this.id === NEW_CHAT ? newId() : this.id;
    const question = newTurn(chat, this.edited?.parent ?? this.#path.at(-1)?.id ?? "", "user", { content, images });
    await this.#begin([question, newTurn(chat, question.id, "assistant")]);
  }

  async regenerate() {
    const last = this.#path.at(-1);
    if (last.role === "assistant" && !last.content && !last.reasoning) return this.continue();
    return this.#begin([newTurn(this.id, last.role === "user" ? last.id : last.parent, "assistant")]);
  }

  continue() {
    return this.#begin([{ ...this.#path.at(-1), problem: undefined }]);
  }

  async stop() {
    if (this.running) await stopReply(this.running);
  }

  showBranch(turn) {
    return updateChat(this.id, { leaf: turn.id });
  }

  /** Deletes a turn, and a question's replies with it. Later turns stay. Returns a function that undoes it. */
  async delete(turn) {
    const replies =
      turn.role === "user" ? this.tree.childrenOf(turn.id).filter(({ role }) => role === "assistant") : [];
    const [chat, ids] = [this.id, [turn, ...replies].map(({ id }) => id)];
    await updateTurns(chat, ids, (stored) => asDeleted(stored));
    return () => updateTurns(chat, ids, (stored) => stored.role && asDeleted(stored, false));
  }

  async #begin(turns) {
    const reply = { ...turns.at(-1), stream: newStream() };
    await addTurns([...turns.slice(0, -1), reply]);
    startReply(reply);
    await this.open(reply.chat);
  }

  #followAddress() {
    const [id, editedId = ""] = location.hash.slice(1).split("/");
    this.#editedId = editedId;
    if (id !== this.id) [this.id, this.#turns, this.#path] = [id || NEW_CHAT, new Map(), []];
    return this.#load();
  }

  /** Reads the given turns again, or all. Loads take turns, so an older one cannot overwrite a newer one. */
  #load(ids) {
    const id = this.id;
    const load = async () => {
      const chat = await read(({ chats }) => settled(chats.get(id)));
      const some = ({ turns }) => Promise.all(ids.map((turn) => settled(turns.get([id, turn]))));
      const loaded = await (ids ? read(some) : turnsOf(id));
      if (id !== this.id) return;
      if (id !== NEW_CHAT && (!chat || chat.deletedAt)) return void this.open(NEW_CHAT);
      for (const turn of loaded.filter(Boolean)) this.#turns.set(turn.id, turn);
      this.tree = new Tree([...this.#turns.values()]);
      this.#path = this.tree.pathThrough(chat?.leaf ?? "");
      this.#changed();
    };
    return (this.#loading = this.#loading.then(load, load));
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

export const conversation = new Conversation();
