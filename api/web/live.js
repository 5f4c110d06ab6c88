// Shows a response of /overview in the live panels.

import { byId, count, duration, html, percent, setText } from "./dom.js";
import { barPlot, linePlot, meter, prefixTree } from "./charts.js";
import { explanation, firstTokenSummary, lines } from "./figures.js";

const TIERS = { device: "Pool", ram: "RAM", disk: "Disk", checkpoints: "Checkpoints" };
const ERRORS = {
  invalid_request_error: "The request was not valid",
  rate_limit_error: "Too many requests were waiting",
  not_supported_error: "The server was not started for this",
  unavailable_error: "The model was not available",
};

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
  panel(
    "prefixes",
    replicas.map((replica) => replica.prefixes),
    () => trees(replicas),
  );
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
    linePlot("Generated", generated, rate, "held"),
    linePlot("Prefill", computed, rate, "ram"),
    barPlot("First token", ttfts, duration, "held"),
    barPlot("Between tokens", gaps, duration, "ram"),
  ];
}

function refusal({ code, type, n_prompt_tokens: tokens, n_ctx: context }) {
  if (context) return `The prompt has ${count(tokens)} tokens, and the context holds ${count(context)}.`;
  return `${ERRORS[type] ?? "The request failed"} (HTTP ${code}).`;
}

function requestRow(request) {
  const {
    route,
    state,
    slot,
    error,
    prompt_tokens: total,
    cached_tokens: cached,
    time_to_first_token: firstToken,
  } = request;
  const time = new Date(request.time * 1000).toLocaleTimeString("en-GB");
  const head = [
    time,
    route,
    slot !== undefined && `slot ${slot}`,
    state !== "refused" && `${count(request.generated_tokens)} generated`,
  ];
  const row = html(
    "li",
    {},
    html("b", { class: state }, state),
    ` ${head.filter(Boolean).join(" · ")}`,
    error && html("small", {}, refusal(error)),
  );
  if (!firstToken) return row;
  const summary = html("summary", {}, `${percent(cached / total)} cached · ${firstTokenSummary(firstToken)}`);
  const words = explanation({ cached, total, sources: request.cache_sources, miss: request.cache_miss, firstToken });
  const details = html("details", { "data-time": request.time }, summary, ...lines(words));
  details.open = Boolean(byId("requests").querySelector(`details[open][data-time="${request.time}"]`));
  row.append(meter(cached / total), details);
  return row;
}
