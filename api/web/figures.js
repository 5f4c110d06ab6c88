// Puts a reply's use of the cache and its time to first token into words.

import { count, duration, html, percent } from "./dom.js";

const SOURCES = { slot: "slot", shared: "shared", ram: "RAM", disk: "disk", replica: "another replica" };
const PARTS = {
  preparing: "preparing the request",
  waking: "waking the model",
  queue: "waiting for a slot",
  restoring: "restoring cached tokens",
  images: "encoding images",
  prefill: "reading the prompt",
  others: "waiting for other requests",
  preemption: "waiting for memory",
};
const NOTICEABLE_MS = 100;

/** Names the largest part of a wait that is long enough to be noticed. */
export function firstTokenSummary({ ms, parts, largest }) {
  const cause = ms >= NOTICEABLE_MS ? ` (${duration(parts[largest])} ${PARTS[largest]})` : "";
  return `first token in ${duration(ms)}${cause}`;
}

/** Returns the lines of the detail that opens below a summary. */
export function explanation({ cached, total, sources, miss, firstToken }) {
  const from = Object.entries(sources ?? {}).flatMap(([source, tokens]) =>
    tokens ? `${count(tokens)} ${SOURCES[source]}` : [],
  );
  const parts = Object.entries(firstToken?.parts ?? {}).flatMap(([name, ms]) =>
    Math.round(ms) ? `${duration(ms)} ${PARTS[name]}` : [],
  );
  return [
    `${count(cached)} of ${count(total)} prompt tokens were cached${from.length ? ` (${from.join(", ")})` : ""}.`,
    miss && `Why not more: ${miss.explanation}.`,
    parts.length && `Before the first token: ${parts.join(", ")}.`,
  ].filter(Boolean);
}

export const lines = (texts) => texts.map((text) => html("div", {}, text));

/** Returns a turn's summary, and the lines of its detail. */
export function figuresOf({ timings, sources, miss, firstToken, ending, stream, progress, waitingFor }) {
  if (stream && waitingFor) return [`Waiting for ${waitingFor}`, []];
  if (stream && !stream.hasTokens)
    return [progress ? `Reading the prompt: ${percent(progress.processed / progress.total)}` : "Waiting", []];
  if (!timings) return [ending ?? "", []];
  const [cached, total] = [timings.cache_n, timings.cache_n + timings.prompt_n];
  const summary = [
    `${percent(cached / total)} cached`,
    firstToken ? firstTokenSummary(firstToken) : `read in ${duration(timings.prompt_ms)}`,
    timings.predicted_n > 1 && `${count(timings.predicted_n)} tokens at ${count(timings.predicted_per_second)}/s`,
    ending,
  ];
  return [summary.filter(Boolean).join(" · "), explanation({ cached, total, sources, miss, firstToken })];
}
