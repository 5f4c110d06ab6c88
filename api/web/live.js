// Shows a response of /overview in the live panels.

import { byId, cachedShare, count, duration, html, percent, setText } from "./dom.js";
import { barPlot, linePlot, meter, prefixTree } from "./charts.js";

const TIERS = { device: "Pool", ram: "RAM", disk: "Disk", checkpoints: "Checkpoints" };

const drawnFrom = new Map(); // the JSON that each panel was last drawn from

/** Redraws a panel only if its data has changed, so that its text can be selected. */
function panel(id, data, draw) {
  const json = JSON.stringify(data);
  if (drawnFrom.get(id) === json) return;
  drawnFrom.set(id, json);
  byId(id).replaceChildren(...draw(data));
}

export function showOverview({ replicas, queued, throughput, requests }) {
  setText(byId("queued"), queued ? `${count(queued)} waiting for a slot` : "");
  panel("replicas", replicas, () => replicas.map(replicaCard));
  panel("prefixes", replicas.map((replica) => replica.prefixes), () => trees(replicas));
  panel("plots", [throughput, requests], () => plots(throughput, requests.toReversed()));
  panel("requests", requests, () => (requests.length ? requests.map(requestRow) : [html("li", {}, "None yet.")]));
}

function replicaCard({ id, is_ready: isReady, slots, tiers }) {
  return html(
    "div",
    { class: "replica" },
    html("b", {}, `Replica ${id}`),
    html("small", {}, isReady ? " ready" : " not ready"),
    html("ul", { class: "slots" }, ...slots.map(slotTile)),
    html("ul", { class: "tiers" }, ...tiers.map(tierTile)),
  );
}

function slotTile({ id, state, tokens }) {
  const detail = tokens ? `${count(tokens)} tokens` : "\u00a0";
  return html("li", { class: state }, `Slot ${id}: ${state}`, html("small", {}, detail));
}

function tierTile({ name, used, limit_bytes: limit }) {
  const size = limit < 2 ** 30 ? `${count(limit / 2 ** 20)} MiB` : `${(limit / 2 ** 30).toFixed(1)} GiB`;
  const words = used === null ? "no limit" : `${percent(used)} of ${size}`;
  return html("li", { class: name }, `${TIERS[name]} `, html("small", {}, words), meter(used ?? 0));
}

function trees(replicas) {
  const title = (id) => (replicas.length > 1 ? `Replica ${id}: ` : "");
  const filled = replicas.filter(({ prefixes }) => prefixes.length);
  if (!filled.length) return [html("small", {}, "Nothing is cached yet.")];
  return filled.map(({ id, prefixes, has_more_prefixes: hasMore }) => prefixTree(title(id), prefixes, hasMore));
}

function plots({ computed, generated }, requests) {
  const rate = (tokens) => `${count(tokens)}/s`;
  const ttfts = requests.flatMap((request) => request.first_token_ms ?? []);
  const gaps = requests.flatMap(({ tokens_per_second: speed }) => (speed ? 1000 / speed : []));
  return [
    linePlot("Generated tokens, last 2 min", generated, rate, "held"),
    linePlot("Computed prompt tokens", computed, rate, "ram"),
    barPlot("TTFT, by request", ttfts, duration, "held"),
    barPlot("Between tokens, by request", gaps, duration, "ram"),
  ];
}

function requestRow(request) {
  const { route, state, slot, prompt_tokens: total, cached_tokens: cached, cache_miss: miss } = request;
  const time = new Date(request.time * 1000).toLocaleTimeString("en-GB");
  const head = [time, route, slot !== undefined && `slot ${slot}`, `${count(request.generated_tokens)} generated`];
  const row = html("li", {}, html("b", { class: state }, state), ` ${head.filter(Boolean).join(" · ")}`);
  if (!miss) return row;
  const share = `${cachedShare(cached, total, request.cache_sources)} · TTFT ${duration(request.first_token_ms)}`;
  row.append(meter(cached / total), html("small", {}, share), html("small", {}, miss.explanation));
  return row;
}
