"""What /metrics reports: llama-server's series for the whole server, and Warmslot's own for each replica."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmslot.actors.supervision.runtime import ClusterStats
from warmslot.engine.messages import EngineStats
from warmslot.requests import SOURCES, EngineOutput

_TTFT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_INTER_TOKEN_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 2.5, 10)
_NOTHING = EngineOutput(0, 0, 0, 0, 0.0, 0.0, None, None, (), None)

_CACHED = "Prompt tokens that were not computed"
_COUNTERS = {  # each counter's name at llama-server, if it has one, and its meaning
    "computed_tokens": ("prompt_tokens", "Prompt tokens that were computed"),
    "prompt_seconds": ("prompt_seconds", "Time that choices spent reading their prompts"),
    "generated_tokens": ("tokens_predicted", "Tokens generated"),
    "generation_seconds": ("tokens_predicted_seconds", "Time that choices spent generating"),
    "drafts": ("spec_decode_num_drafts", "Drafts that were checked"),
    "drafted_tokens": ("spec_decode_num_draft_tokens", "Drafted tokens that were checked"),
    "accepted_draft_tokens": ("spec_decode_num_accepted_tokens", "Drafted tokens that were right"),
    "pauses": ("", "Preemptions of a choice for room in the KV pool"),
    "resumptions": ("", "Times that a choice went on after losing an actor or a node"),
    "steps": ("n_decode", "Batched steps"),
    "stepped_slots": ("", "Slots in those steps, summed"),
}
_ZERO_TOTALS: dict[str, float] = dict.fromkeys([*_COUNTERS, "cached_tokens", "timed_tokens"], 0)


class ReplicaMetrics:
    def __init__(self, metrics: "Metrics", number: int) -> None:
        # Plain numbers are cheap to change with every token. "timed_tokens" leaves out each choice's first token.
        self.totals = _ZERO_TOTALS.copy()
        self._metrics, self._number = metrics, number
        self.ttft = metrics.ttft.labels(number)
        self._inter_token = metrics.inter_token.labels(number)
        self._hits = [metrics.hits.labels(number, source) for source in SOURCES]
        self._steps_seen = (0, 0)

    def count(self, seen: EngineOutput | None, output: EngineOutput) -> int:
        """Counts what a choice has done since its last output, and returns the prompt tokens that it computed."""
        totals, seen = self.totals, seen or _NOTHING
        computed_tokens = max(0, output.read_tokens - output.cached_tokens - seen.read_tokens + seen.cached_tokens)
        totals["computed_tokens"] += computed_tokens
        totals["prompt_seconds"] += max(0.0, output.prompt_ms - seen.prompt_ms) / 1000
        totals["drafts"] += output.drafted_tokens > seen.drafted_tokens
        totals["drafted_tokens"] += output.drafted_tokens - seen.drafted_tokens
        totals["accepted_draft_tokens"] += output.accepted_tokens - seen.accepted_tokens
        totals["pauses"] += output.preemptions - seen.preemptions
        totals["resumptions"] += output.losses - seen.losses
        totals["generated_tokens"] += output.token is not None
        if output.token is not None and seen.token is not None:
            totals["generation_seconds"] += (gap_s := (output.predicted_ms - seen.predicted_ms) / 1000)
            totals["timed_tokens"] += 1
            self._inter_token.observe(gap_s)
        return computed_tokens

    def count_prompt(self, read: EngineOutput, miss_reason: str) -> None:
        self.totals["cached_tokens"] += read.cached_tokens
        self._metrics.prompts.labels(self._number, miss_reason).inc()
        for hits, tokens in zip(self._hits, read.sources, strict=True):
            hits.inc(tokens)

    def count_steps(self, stats: EngineStats) -> None:
        """Counts the steps since the last scrape. A device that has been replaced starts again from 0."""
        steps, slots = self._steps_seen if (stats.steps, stats.stepped_sequences) >= self._steps_seen else (0, 0)
        self.totals["steps"] += stats.steps - steps
        self.totals["stepped_slots"] += max(0, stats.stepped_sequences - slots)
        self._steps_seen = stats.steps, stats.stepped_sequences


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self.longest_tokens = 0
        self._registry = registry = CollectorRegistry()
        self._replicas: dict[int, ReplicaMetrics] = {}
        self._scraped = _ZERO_TOTALS
        self._collected: list[Metric] = []

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"warmslot_{name}", meaning, ["replica"], registry=registry, buckets=buckets)

        def counter(name: str, meaning: str, label: str) -> Counter:
            return Counter(f"warmslot_{name}", meaning, ["replica", label], registry=registry)

        self.ttft = histogram("first_token_seconds", "TTFT, from a request's arrival", _TTFT_BUCKETS_S)
        self.inter_token = histogram("inter_token_seconds", "Between a choice's tokens", _INTER_TOKEN_BUCKETS_S)
        self.hits = counter("cached_tokens", _CACHED, "source")
        self.prompts = counter("prompts", "Prompts read, by why their reuse stopped", "miss")
        self._requests = counter("requests", "Generation requests that have ended", "outcome")
        registry.register(self)

    def of(self, replica: int) -> ReplicaMetrics:
        if replica not in self._replicas:
            self._replicas[replica] = ReplicaMetrics(self, replica)
            for outcome in ("finished", "cancelled", "failed"):
                self._requests.labels(replica, outcome)
        return self._replicas[replica]

    def count_request(self, replica: int | None, outcome: str) -> None:
        self._requests.labels("none" if replica is None else replica, outcome).inc()

    def scrape(self, cluster_stats: ClusterStats) -> bytes:
        for number, stats in enumerate(cluster_stats.stats):
            replica = self.of(number)
            if stats:
                replica.count_steps(stats)
        self._collected = [*self._llama_series(cluster_stats), *self._counters(), *_gauges(cluster_stats)]
        return generate_latest(self._registry)

    def collect(self) -> list[Metric]:
        """Gives the registry the series that `scrape` has just built."""
        return self._collected

    def _counters(self) -> Iterator[Metric]:
        for name, (_, meaning) in _COUNTERS.items():
            family = CounterMetricFamily(f"warmslot_{name}", meaning, labels=["replica"])
            for number, replica in self._replicas.items():
                family.add_metric([str(number)], replica.totals[name])
            yield family

    def _llama_series(self, cluster_stats: ClusterStats) -> Iterator[Metric]:
        """Yields llama-server's series, which have no labels. The two rates cover the time since the last scrape."""
        now = {name: sum(replica.totals[name] for replica in self._replicas.values()) for name in self._scraped}
        then, self._scraped = self._scraped, now
        yield CounterMetricFamily("llamacpp:prompt_tokens_cached", _CACHED, now["cached_tokens"])
        for name, (llama_name, meaning) in _COUNTERS.items():
            if llama_name:
                yield CounterMetricFamily(f"llamacpp:{llama_name}", meaning, now[name])
        added = {name: total - then[name] for name, total in now.items()}
        prompt_rate = _ratio(added["computed_tokens"], added["prompt_seconds"])
        rate = _ratio(added["timed_tokens"], added["generation_seconds"])
        busy_slots = sum(slot.is_processing for slots in cluster_stats.slots for slot in slots)
        gauges = {
            "n_tokens_max": ("The longest sequence so far", self.longest_tokens),
            "n_busy_slots_per_decode": ("Slots in a step, on average", _ratio(now["stepped_slots"], now["steps"])),
            "prompt_tokens_seconds": ("Prompt tokens computed in a second", prompt_rate),
            "predicted_tokens_seconds": ("Tokens that one choice generates in a second", rate),
            "requests_processing": ("Busy slots", busy_slots),
            "requests_deferred": ("Choices that wait for a slot", cluster_stats.queued_requests),
        }
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"llamacpp:{name}", meaning, value)


def _gauges(cluster_stats: ClusterStats) -> list[Metric]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"warmslot_{name}", meaning, labels=["replica", *labels])

    up, busy = gauge("replica_up", "Whether its device answers"), gauge("busy_slots", "Slots with a request")
    pages = gauge("pool_pages", "Pages of 64 tokens in the KV pool", "state")
    used, limit = gauge("tier_bytes", "What a tier holds", "tier"), gauge("tier_limit_bytes", "Its budget", "tier")
    for number, stats in enumerate(cluster_stats.stats):
        up.add_metric([replica := str(number)], stats is not None)
        busy.add_metric([replica], sum(slot.is_processing for slot in cluster_stats.slots[number]))
        if stats is None:
            continue
        for state, count in (("free", stats.free_pages), ("cached", stats.cached_pages), ("held", stats.held_pages)):
            pages.add_metric([replica, state], count)
        for tier, (held_bytes, limit_bytes) in stats.tiers.items():
            used.add_metric([replica, tier], held_bytes)
            limit.add_metric([replica, tier], float("inf") if limit_bytes is None else limit_bytes)
    return [up, busy, pages, used, limit]


def _ratio(amount: float, per: float) -> float:
    return amount / per if per > 0 else 0.0
