"""The pieces in which a reply arrives."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # the prompt's tokens that came from the cache
    completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A piece of a reply. Only a choice's last has a `finish_reason`, and `usage` too unless it was replaced."""

    text: str = ""
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # one for each of `tokens`, if asked for
    top_logprobs: tuple[dict[int, float], ...] = ()  # for each of `tokens`, the likeliest ones by id
    index: int = 0  # which choice it belongs to, when `n` is above 1
    finish_reason: Literal["stop", "length", "replaced"] | None = None
    usage: Usage | None = None
    approximate: bool = False  # with `usage`: the reply came from shifted KV


def read_chunk(event: dict[str, Any]) -> Chunk:
    """Builds a chunk from one event of a streamed chat or text completion."""
    (choice,) = event["choices"]
    entries = choice["logprobs"]["content"] if choice["logprobs"] else ()
    alternatives = (entry.get("top_logprobs") or entry.get("top_probs", ()) for entry in entries)
    return Chunk(
        text=choice.get("text") or choice.get("delta", {}).get("content") or "",
        tokens=tuple(choice.get("tokens", ())),
        logprobs=tuple(entry["logprob"] for entry in entries),
        top_logprobs=tuple({top["id"]: top["logprob"] for top in tops} for tops in alternatives),
        index=choice["index"],
        finish_reason=choice["finish_reason"],
        usage=_usage(event["timings"]) if choice["finish_reason"] else None,
        approximate=choice.get("approximate", False),
    )


def _usage(timings: dict[str, Any]) -> Usage:
    cached, computed = timings["cache_n"], timings["prompt_n"]
    return Usage(prompt_tokens=cached + computed, cached_tokens=cached, completion_tokens=timings["predicted_n"])
