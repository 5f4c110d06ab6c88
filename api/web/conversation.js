// Holds the turns and the reply that is being generated, and never touches the DOM.

import { sleep } from "./dom.js";
import { ServerError, call, events, ofModel } from "./server.js";
import { load, save } from "./storage.js";

const SAVE_INTERVAL_MS = 500;
const RECONNECT_MS = 1000;
const ARRIVAL_MS = 20_000;

export class Conversation {
  turns = []; // { role, content, reasoning, images, timings, sources, miss, ending }
  settings = { system: "", temperature: "", maxTokens: "" };
  // { id, sentAt, offset, turn, replaced } while a reply runs. It is saved apart from the turns, as it changes often and has no
  // images. `replaced` is the turn that it regenerates or continues, which comes back if it ends without a token.
  reply = null;
  #stopping = null;

  constructor(onChange, onProblem) {
    this.onChange = onChange;
    this.onProblem = onProblem;
  }

  get shownTurns() {
    return this.reply ? [...this.turns, this.reply.turn] : this.turns;
  }

  async restore() {
    try {
      for (const name of ["turns", "settings", "reply"]) this[name] = (await load(name)) ?? this[name];
    } catch (error) {
      this.onProblem(`This browser keeps no chat: ${error.message}`);
    }
    this.onChange();
    if (this.reply) this.#run(null);
  }

  async save(...names) {
    try {
      await save(Object.fromEntries(names.map((name) => [name, this[name]])));
    } catch (error) {
      this.onProblem(`The chat could not be saved: ${error.message}`);
    }
  }

  /** Returns false if the server refused, which leaves the chat as it was. */
  send(content, images) {
    return this.#begin([...this.turns, { role: "user", content, images }]);
  }

  regenerate() {
    return this.#begin(this.turns.at(-1).role === "assistant" ? this.turns.slice(0, -1) : this.turns);
  }

  continue() {
    return this.#begin(this.turns.slice(0, -1), this.turns.at(-1));
  }

  /** The server knows a stream only once it has read the request, so this asks until the reply has ended. */
  async stop() {
    const reply = this.reply;
    this.#stopping?.abort();
    while (reply && reply === this.reply) {
      await call(`v1/stream/${reply.id}`, { method: "DELETE" }).catch(() => {});
      await sleep(RECONNECT_MS / 4);
    }
  }

  async clear() {
    this.turns = [];
    this.onChange();
    await this.save("turns");
  }

  async #begin(turns, start) {
    const before = this.turns;
    const id = `page-${crypto.getRandomValues(new BigUint64Array(2)).join("")}`;
    const turn = { role: "assistant", content: start?.content ?? "", reasoning: start?.reasoning ?? "" };
    const body = this.#body(start ? [...turns, start] : turns, Boolean(start));
    [this.turns, this.reply] = [turns, { id, sentAt: Date.now(), offset: 0, turn, replaced: before[turns.length] }];
    this.onChange();
    return this.#run(body, before);
  }

  #body(turns, continues) {
    const { system, temperature, maxTokens } = this.settings;
    const messages = turns.map(({ role, content, reasoning, images }) => {
      const parts = (images ?? []).map((url) => ({ type: "image_url", image_url: { url } }));
      return {
        role,
        content: parts.length ? [...parts, { type: "text", text: content }] : content,
        reasoning_content: reasoning || undefined,
      };
    });
    return {
      messages: system ? [{ role: "system", content: system }, ...messages] : messages,
      continue_final_message: continues || undefined,
      temperature: temperature === "" ? undefined : Number(temperature),
      max_tokens: maxTokens === "" ? undefined : Number(maxTokens),
      stream: true,
      return_progress: true,
      timings_per_token: true,
    };
  }

  /** Generates a reply. Without a body, it resumes one that was running when the page was left. */
  async #run(body, turnsBefore) {
    const { signal } = (this.#stopping = new AbortController());
    const { id, turn, replaced } = this.reply;
    let isRefused = false;
    await this.save("turns", "reply");
    const saving = setInterval(() => this.save("reply"), SAVE_INTERVAL_MS);
    try {
      while (!(await this.#follow(body, signal))) {
        body = null;
        await sleep(RECONNECT_MS);
      }
    } catch (error) {
      if (signal.aborted) {
        turn.ending = "stopped";
        await call(`v1/stream/${id}`, { method: "DELETE" }).catch(() => {});
      } else {
        isRefused = Boolean(turnsBefore) && !this.reply.offset;
        turn.ending = "interrupted";
        if (isRefused) this.onProblem(`Not sent: ${error.message}`);
        else this.onProblem(error.code === 404 ? "The server no longer has the rest of this reply." : error.message);
      }
    }
    clearInterval(saving);
    delete turn.progress;
    if (isRefused) this.turns = turnsBefore;
    else if (replaced && !turn.timings?.predicted_n) this.turns = [...this.turns, replaced];
    else if (turn.content || turn.reasoning || turn.timings) this.turns = [...this.turns, turn];
    this.reply = this.#stopping = null;
    await this.save("turns", "reply");
    this.onChange();
    return !isRefused;
  }

  /** Follows the stream. Returns false if the connection was lost, in which case the server goes on generating. */
  async #follow(body, signal) {
    const reply = this.reply;
    try {
      const response = body
        ? await call(ofModel("v1/chat/completions", true), { body, headers: { "X-Conversation-Id": reply.id } })
        : await call(`v1/stream/${reply.id}?from=${reply.offset}`);
      for await (const { data, bytes } of events(response, signal)) {
        if (data === "[DONE]") return true;
        if (data) this.#absorb(JSON.parse(data));
        reply.offset += bytes;
      }
    } catch (error) {
      // A request that was sent just before a reload may not have reached its stream yet.
      const isEarly = error.code === 404 && !body && !reply.offset && Date.now() < reply.sentAt + ARRIVAL_MS;
      if (!isEarly && (signal.aborted || error instanceof ServerError)) throw error;
    }
    return false;
  }

  #absorb({ error, choices, timings, cache_sources: sources, cache_miss: miss, prompt_progress: progress }) {
    if (error) throw new ServerError(error);
    const { turn } = this.reply;
    const [{ delta, finish_reason: finish }] = choices;
    turn.content += delta.content ?? "";
    turn.reasoning += delta.reasoning_content ?? "";
    if (timings) Object.assign(turn, { timings, sources, miss });
    turn.progress = progress ?? turn.progress;
    if (finish === "length") turn.ending = "cut short";
    this.onChange();
  }
}
