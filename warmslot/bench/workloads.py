"""The workloads that are measured, and the checks that the server really did that work."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from warmslot.bench.endpoint import BenchError, Endpoint, Stream

REPLY_TOKENS = 128
_WARM_UP_PROMPT_TOKENS, _WARM_UP_REPLY_TOKENS = 128, 8
_WORDS = (
    " the river and a road run past our old town where people work in small shops by day then walk home to eat read"
    " talk or sleep while rain falls on green fields near one long bridge that children cross each morning for school"
)


def _decode_rate(streams: Sequence[Stream]) -> float:
    (stream,) = streams
    if stream.first_tokens >= stream.timings["predicted_n"]:
        raise BenchError("the whole reply arrived at once, so decoding cannot be timed; ask for more tokens")
    return (stream.timings["predicted_n"] - stream.first_tokens) / (stream.last_s - stream.first_s)


def _prefill_rate(streams: Sequence[Stream]) -> float:
    (stream,) = streams
    return stream.timings["prompt_n"] / (stream.first_s - stream.sent_s)


def _total_rate(streams: Sequence[Stream]) -> float:
    seconds = max(stream.last_s for stream in streams) - streams[0].sent_s
    return sum(stream.timings["predicted_n"] for stream in streams) / seconds


@dataclass(frozen=True)
class Workload:
    title: str
    prompt_tokens: int
    rate: Callable[[Sequence[Stream]], float]  # tokens/s
    streams: int = 1
    replies: bool = True  # if not, one token shows that the prompt was read
    cached: bool = False  # the prompt is not timed, so every run may reuse it


WORKLOADS = {
    "decode": Workload("One stream decoding", 16, _decode_rate),
    "prefill": Workload("Prefill of 1,024 tokens", 1024, _prefill_rate, replies=False),
    "batch": Workload("16 streams together", 16, _total_rate, streams=16),
    "depth": Workload("One stream at 4,096 tokens of depth", 4096, _decode_rate, cached=True),
}


class Requests:
    """Seeded requests with prompts of common words, the same for every server that has the same tokenizer."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.words = endpoint.json("/tokenize", {"content": _WORDS})["tokens"]

    def make(self, seed: int, prompt_tokens: int, reply_tokens: int, *, cached: bool = False) -> dict[str, Any]:
        return {
            "prompt": random.Random(seed).choices(self.words, k=prompt_tokens),
            "n_predict": reply_tokens,
            "ignore_eos": True,
            "cache_prompt": cached,
            "seed": seed,
        }


def timed_runs(endpoint: Endpoint, workload: Workload, reply_tokens: int) -> Iterator[float]:
    """Warms up now, and returns an iterator that times one more run for each item, in tokens/s."""
    requests = Requests(endpoint)

    def run(number: int, prompt_tokens: int, tokens: int) -> list[Stream]:
        first_seed = 0 if workload.cached else number * workload.streams
        bodies = [
            requests.make(seed, prompt_tokens, tokens if workload.replies else 1, cached=workload.cached)
            for seed in range(first_seed, first_seed + workload.streams)
        ]
        streams = endpoint.complete(bodies)
        for body, stream in zip(bodies, streams, strict=True):
            check_work(body, stream.timings)
        return streams

    warm_up_tokens = workload.prompt_tokens if workload.cached else min(workload.prompt_tokens, _WARM_UP_PROMPT_TOKENS)
    run(0, warm_up_tokens, _WARM_UP_REPLY_TOKENS)
    return (workload.rate(run(number, workload.prompt_tokens, reply_tokens)) for number in count(1))


def check_work(body: dict[str, Any], timings: dict[str, Any]) -> None:
    """Raises unless the server did all the work. Without `cache_prompt`, none of the prompt may come from a cache."""
    read = timings.get("prompt_n", 0) + (_cached_tokens(timings) if body["cache_prompt"] else 0)
    if read != len(body["prompt"]):
        raise BenchError(f"the server computed {read} of a prompt's {len(body['prompt'])} tokens")
    if timings.get("predicted_n") != body["n_predict"]:
        raise BenchError(f"the server generated {timings.get('predicted_n')} tokens, not {body['n_predict']}")


def _cached_tokens(timings: dict[str, Any]) -> int:
    """ik_llama.cpp has no `cache_n`. Its `n_past` counts the prompt and all of the reply but the last token."""
    if "cache_n" not in timings and "n_past" in timings:
        return timings["n_past"] - timings["prompt_n"] - (timings["predicted_n"] - 1)
    return timings.get("cache_n", 0)
