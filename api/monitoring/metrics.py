"""What /metrics reports: llama-server's series for the whole server, and Warmslot's own for each replica."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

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
_SUMMED = (*_COUNTERS, "cached_tokens", "timed_tokens")  # "timed_tokens" leaves out each choice's first token
_HISTOGRAMS = {
    "first_token_seconds": ("TTFT, from a request's arrival", _TTFT_BUCKETS_S),
    "inter_token_seconds": ("Between a choice's tokens", _INTER_TOKEN_BUCKETS_S),
}
_LABELLED = {  # each counter's meaning, its second label, and the values of that label that are shown from the start
    "cached_tokens": (_CACHED, "source", SOURCES),
    "prompts": ("Prompts read, by why their reuse stopped", "miss", ()),
    "requests": ("Generation requests that have ended", "outcome", ("finished", "cancelled", "failed")),
}

Totals = defaultdict[str | tuple[str, str | int], float]
"""A key is a name, alone or with the value of a label or the index of a bucket. A histogram's name has its sum."""


class Counts(NamedTuple):
    """What a front end has counted, in a form that another process can add to its own."""

    totals: dict[int | None, Totals]  # by replica; None for the requests that reached none
    longest_tokens: int


class ReplicaMetrics:
    def __init__(self) -> None:
        self.totals: Totals = defaultdict(float)
        self._steps_seen = (0, 0)

    def count(self, seen: EngineOutput | None, output: EngineOutput, times_ms: Sequence[float] = ()) -> int:
        """Counts what a choice has done since its last output, and returns the prompt tokens that it computed.

        `times_ms` are those of the tokens of the run that the output ends, if it ends one.
        """
        totals, seen, computed_tokens = self.totals, seen or _NOTHING, 0
        if output.prompt_ms != seen.prompt_ms or output.read_tokens != seen.read_tokens:
            computed_tokens = max(0, output.read_tokens - output.cached_tokens - seen.read_tokens + seen.cached_tokens)
            totals["computed_tokens"] += computed_tokens
            totals["prompt_seconds"] += max(0.0, output.prompt_ms - seen.prompt_ms) / 1000
        if output.drafted_tokens:
            totals["drafts"] += output.drafted_tokens > seen.drafted_tokens
            totals["drafted_tokens"] += output.drafted_tokens - seen.drafted_tokens
            totals["accepted_draft_tokens"] += output.accepted_tokens - seen.accepted_tokens
        if output.preemptions or output.losses:
            totals["pauses"] += output.preemptions - seen.preemptions
            totals["resumptions"] += output.losses - seen.losses
        if output.token is not None:
            totals["generated_tokens"] += len(times_ms) or 1
            if seen.token is not None:
                self._count_gaps(seen.predicted_ms, times_ms or (output.predicted_ms,))
        return computed_tokens

    def count_first_token(self, seconds: float) -> None:
        self.totals["first_token_seconds", bisect_left(_TTFT_BUCKETS_S, seconds)] += 1
        self.totals["first_token_seconds"] += seconds

    def count_prompt(self, read: EngineOutput, miss_reason: str) -> None:
        self.totals["cached_tokens"] += read.cached_tokens
        self.totals["prompts", miss_reason] += 1
        for source, tokens in zip(SOURCES, read.sources, strict=True):
            self.totals["cached_tokens", source] += tokens

    def count_steps(self, stats: EngineStats) -> None:
        """Counts the steps since the last scrape. A device that has been replaced starts again from 0."""
        steps, slots = self._steps_seen if (stats.steps, stats.stepped_sequences) >= self._steps_seen else (0, 0)
        self.totals["steps"] += stats.steps - steps
        self.totals["stepped_slots"] += max(0, stats.stepped_sequences - slots)
        self._steps_seen = stats.steps, stats.stepped_sequences

    def _count_gaps(self, last_ms: float, times_ms: Sequence[float]) -> None:
        totals, seconds = self.totals, (times_ms[-1] - last_ms) / 1000
        totals["generation_seconds"] += seconds
        totals["inter_token_seconds"] += seconds
        totals["timed_tokens"] += len(times_ms)
        for time_ms in times_ms:
            totals["inter_token_seconds", bisect_left(_INTER_TOKEN_BUCKETS_S, (time_ms - last_ms) / 1000)] += 1
            last_ms = time_ms


class Metrics:
    """Keeps plain numbers, which are cheap to change with every token and can be added across front ends."""

    def __init__(self) -> None:
        self.longest_tokens = 0
        self._all = defaultdict[int | None, ReplicaMetrics](ReplicaMetrics)
        self._scraped = dict.fromkeys(_SUMMED, 0.0)
        self._collected: list[Metric] = []

    def of(self, replica: int | None) -> ReplicaMetrics:
        return self._all[replica]

    def count_request(self, replica: int | None, outcome: str) -> None:
        self._all[replica].totals["requests", outcome] += 1

    def take(self) -> Counts:
        """Returns what has been counted since the last call."""
        taken, self._all = self._all, defaultdict(ReplicaMetrics)
        return Counts({number: each.totals for number, each in taken.items()}, self.longest_tokens)

    def add(self, counts: Counts) -> None:
        self.longest_tokens = max(self.longest_tokens, counts.longest_tokens)
        for number, totals in counts.totals.items():
            for key, amount in totals.items():
                self._all[number].totals[key] += amount

    def scrape(self, cluster_stats: ClusterStats) -> bytes:
        for number, stats in enumerate(cluster_stats.stats):
            replica = self.of(number)
            if stats:
                replica.count_steps(stats)
        own = [*self._histograms(), *self._labelled(), *self._counters()]
        self._collected = [*self._llama_series(cluster_stats), *own, *_gauges(cluster_stats)]
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        """Gives `generate_latest` the series that `scrape` has just built."""
        return self._collected

    @property
    def _replicas(self) -> dict[int, ReplicaMetrics]:
        return {number: each for number, each in self._all.items() if number is not None}

    def _histograms(self) -> Iterator[Metric]:
        for name, (meaning, bounds) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"warmslot_{name}", meaning, labels=["replica"])
            for number, replica in self._replicas.items():
                counts = accumulate(replica.totals[name, index] for index in range(len(bounds) + 1))
                buckets = zip([*(str(float(bound)) for bound in bounds), "+Inf"], counts, strict=True)
                family.add_metric([str(number)], list(buckets), replica.totals[name])
            yield family

    def _labelled(self) -> Iterator[Metric]:
        for name, (meaning, label, shown) in _LABELLED.items():
            family = CounterMetricFamily(f"warmslot_{name}", meaning, labels=["replica", label])
            for number, replica in self._all.items():
                counted = (key[1] for key in replica.totals if isinstance(key, tuple) and key[0] == name)
                for value in dict.fromkeys([*(() if number is None else shown), *counted]):
                    family.add_metric([str(number).lower(), str(value)], replica.totals[name, value])
            yield family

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
