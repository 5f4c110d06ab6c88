// Streams replies into their turns. One tab owns each, and saves it often. If that stops, another takes the reply over.

import { asDeleted, runningTurns, turnsOf, updateTurns } from "./chats.js";
import { sleep } from "./dom.js";
import { keyOrTimeout } from "./key.js";
import { showProblem } from "./notices.js";
import { requestFor } from "./request.js";
import { BASE, ServerError, call, chosenModel, events, firstContact, keyMark, ofModel } from "./server.js";
import { newId } from "./storage.js";
import { Tree } from "./tree.js";

const SAVE_INTERVAL_MS = 500;
const ABANDONED_MS = 3000;
const RETRY_MS = 500;
const CANCEL_TRIES = 60;
const MAX_STREAMS = 4; // a browser opens six connections to a server, and the page needs the others

const OWNER = newId();
const OWNER_BEFORE_RELOAD = sessionStorage.getItem("warmslot-owner");
sessionStorage.setItem("warmslot-owner", OWNER);

const owned = new Map(); // by the id of their stream
export const replyChanges = new EventTarget();

export const newStream = () => ({
  id: `page-${newId()}`,
  base: BASE,
  model: chosenModel(),
  sentAt: Date.now(),
  offset: 0,
  owner: OWNER,
  touchedAt: Date.now(),
});

/** Returns a running turn as its owner has it, which is ahead of the stored one. */
export const latest = (turn) => owned.get(turn.stream?.id)?.turn ?? turn;

export const startReply = (turn) => void new Reply(turn, false).run();

export async function stopReply(turn) {
  (owned.get(turn.stream.id) ?? (await takeOver(turn)))?.stop();
}

/** A stream can be resumed only from its own server, and with the key that began it. */
const isReachable = ({ stream }) => (stream.base ?? BASE) === BASE && (stream.keyMark ?? keyMark()) === keyMark();

export async function resumeAbandonedReplies() {
  for (const turn of (await runningTurns()).filter(isReachable)) {
    const { id, owner, touchedAt } = turn.stream;
    if (!owned.has(id) && (owner === OWNER_BEFORE_RELOAD || Date.now() - touchedAt > ABANDONED_MS))
      await takeOver(turn);
  }
}

async function takeOver({ chat, id }) {
  const claimed = (turn) => turn.stream && { ...turn, stream: { ...turn.stream, owner: OWNER, touchedAt: Date.now() } };
  const [turn] = await updateTurns(chat, [id], claimed);
  if (!turn || owned.has(turn.stream.id)) return owned.get(turn?.stream.id);
  const reply = new Reply(turn, true);
  reply.run();
  return reply;
}

/** Tells whether waiting can help. A router's 503 about a model is final, since asking again loads it again. */
const isPassing = (error) =>
  !(error instanceof ServerError) ||
  ([401, 429, 502, 503, 504].includes(error.code) && !error.message.startsWith("model "));

class Reply {
  #halting = new AbortController();
  #halted = new Promise((resolve) => (this.#halting.signal.onabort = resolve));
  #posting = null;
  #mayBeRunning;
  #isUnsaved = false;

  constructor(turn, mayBeRunning) {
    this.turn = structuredClone(turn);
    this.#mayBeRunning = mayBeRunning;
    owned.set(turn.stream.id, this);
  }

  async run() {
    const saving = setInterval(() => this.#save(this.turn), SAVE_INTERVAL_MS);
    await Promise.race([this.#generate(), this.#halted]);
    clearInterval(saving);
    const { stream, progress, waitingFor, ...turn } = this.turn;
    const isEmpty = !turn.content && !turn.reasoning && turn.ending === "stopped";
    while (!(await this.#save(isEmpty ? asDeleted(turn) : turn))) await sleep(4 * RETRY_MS);
    owned.delete(stream.id);
  }

  /** The server knows a stream only once it has read the request, so one that is on its way is cancelled again. */
  stop() {
    if (this.turn.stream.hasTokens || !this.turn.content) this.turn.ending = "stopped";
    this.#halting.abort();
    this.#cancel();
    this.#posting?.then(
      () => this.#cancel(),
      () => {},
    );
  }

  async #cancel() {
    for (let tries = 0; tries < CANCEL_TRIES; tries++) {
      try {
        return await call(`v1/stream/${this.turn.stream.id}`, { method: "DELETE" });
      } catch (error) {
        if (!isPassing(error)) return;
        await sleep(2 * RETRY_MS);
      }
    }
  }

  /** Returns false if the browser could not store it. */
  async #save(turn) {
    const { chat, id, stream } = this.turn;
    stream.touchedAt = Date.now();
    try {
      const isOwn = (stored) => stored.stream?.id === stream.id && stored.stream.owner === OWNER;
      if (!(await updateTurns(chat, [id], (stored) => isOwn(stored) && turn)).length) this.#halting.abort();
      if (this.#isUnsaved) showProblem("");
      this.#isUnsaved = false;
    } catch (error) {
      showProblem(`The reply could not be saved: ${error.message}`);
      this.#isUnsaved = true;
    }
    return !this.#isUnsaved;
  }

  async #generate() {
    const { turn } = this;
    while (!this.#halting.signal.aborted) {
      let failure = null;
      try {
        if (await this.#follow(await this.#open())) return;
      } catch (error) {
        failure = error;
      }
      if (this.#halting.signal.aborted) return;
      if (failure && (!isPassing(failure) || (failure.endsStream && turn.stream.hasTokens))) return this.#fail(failure);
      if (failure?.endsStream) this.#mayBeRunning = false;
      turn.waitingFor = failure?.code === 401 ? "an API key" : (failure?.waitingFor ?? "the server");
      replyChanges.dispatchEvent(new Event("change"));
      await (failure?.code === 401 ? keyOrTimeout() : sleep(failure?.code === 429 ? 4 * RETRY_MS : RETRY_MS));
    }
  }

  #fail({ code, type, message }) {
    const { turn } = this;
    this.#cancel();
    if (turn.stream.hasTokens)
      turn.ending = `interrupted (${[400, 404].includes(code) ? "the server no longer has the rest" : message})`;
    else if (type !== "exceed_context_size_error") turn.problem = `The server refused: ${message}`;
    else turn.problem = "This chat is longer than the model's context. Delete some turns, and then regenerate.";
  }

  /** Resumes the stream, or sends the request if the server has nothing of it and no token has come. */
  async #open() {
    const [{ chat, id, stream }, { signal }] = [this.turn, this.#halting];
    try {
      if (this.#mayBeRunning) return await call(`v1/stream/${stream.id}?from=${stream.offset}`, { signal });
    } catch (error) {
      if (error.code !== 404 || stream.hasTokens) throw error;
    }
    if (firstContact.failure) throw firstContact.failure;
    const isAhead = ({ stream: other }) => other.sentAt < stream.sentAt && Date.now() - other.touchedAt < ABANDONED_MS;
    if ((await runningTurns()).filter(isAhead).length >= MAX_STREAMS) {
      throw Object.assign(new Error("too many replies are running"), { waitingFor: "the replies in other chats" });
    }
    const body = requestFor(new Tree(await turnsOf(chat)).pathTo(id));
    signal.throwIfAborted();
    [stream.offset, this.#mayBeRunning] = [0, true];
    const path = ofModel("v1/chat/completions", { model: stream.model || chosenModel(), loads: true });
    this.#posting = call(path, { body, headers: { "X-Conversation-Id": stream.id } });
    const response = await this.#posting.finally(() => (this.#posting = null));
    stream.keyMark = keyMark();
    return response;
  }

  /** Returns false if the connection ended early, in which case the server goes on generating. */
  async #follow(response) {
    const { signal } = this.#halting;
    if (!signal.aborted) delete this.turn.waitingFor;
    for await (const { data, bytes } of events(response, signal)) {
      if (data === "[DONE]" || signal.aborted) return true;
      if (data) this.#absorb(JSON.parse(data));
      this.turn.stream.offset += bytes;
    }
    return false;
  }

  #absorb({
    error,
    choices,
    timings,
    cache_sources: sources,
    cache_miss: miss,
    time_to_first_token: firstToken,
    prompt_progress: progress,
  }) {
    if (error) throw Object.assign(new ServerError(error), { endsStream: true });
    const [{ turn }, [{ delta, finish_reason: finish }]] = [this, choices];
    turn.content += delta.content ?? "";
    turn.reasoning = (turn.reasoning ?? "") + (delta.reasoning_content ?? "");
    if (timings?.predicted_n) Object.assign(turn, { timings, sources, miss, firstToken });
    if (!turn.stream.hasTokens && (timings?.predicted_n || delta.content || delta.reasoning_content)) {
      [turn.stream.hasTokens, turn.ending] = [true, undefined];
    }
    turn.progress = progress ?? turn.progress;
    if (finish === "length") turn.ending = "cut short";
    replyChanges.dispatchEvent(new Event("change"));
  }
}
