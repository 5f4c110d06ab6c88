"""Explains a choice's use of the cache in fields and in words. Only `excerpts` returns any of the user's text."""

from collections.abc import Callable, Sequence
from typing import Any

from warmslot.api.monitoring.first_token import split_in_words
from warmslot.cache.hashes import TOKEN_BYTES, unpack
from warmslot.cache.misses import ClosestSequence, Miss, Reason
from warmslot.chat.token_origin import TokenOrigin
from warmslot.requests import SOURCES, EngineOutput
from warmslot.text.tokenizer import Tokenizer

EXCERPT_TOKENS = 24

_NEW_DATE = "the chat template writes today's date, which has changed since this prompt was last seen"
_WORDS: dict[Reason, str] = {
    "none": "the whole prompt was cached",
    "new": "the prompt is new from {where}",
    "differs": "the prompt differs from the closest earlier one at {where}",
    "date_changed": f"reuse stops at {{where}}: {_NEW_DATE}",
    "evicted": "reuse stops at {where}: the next {lost} tokens were cached once, and have been evicted",
    "no_checkpoint": "no checkpoint fits beyond {where}",
    "no_scores": "the cache has no logprobs beyond {where}",
    "other_replica": "reuse stops at {where}: what follows was computed on replica {replica}, and not moved",
    "cancelled": "reuse stops at {where}: an earlier request was cancelled before what follows was cached",
    "shifted": "reuse stops at {where}: what follows had only shifted KV, which is not cached",
    "disabled": "cache_prompt is off",
}


def cache_fields(
    read: EngineOutput, miss: Miss, earlier: ClosestSequence, origin_of: Callable[[int], TokenOrigin | None]
) -> dict[str, Any]:
    fields, where = _located(miss.token, None if miss.reason in ("none", "disabled") else origin_of(miss.token))
    lost = min(earlier.shared_tokens, earlier.outcome.kept_tokens) - miss.token
    words = _WORDS[miss.reason].format(where=where, lost=lost, replica=earlier.outcome.replica)
    if miss.parting is not None and miss.reason not in ("differs", "date_changed"):
        fields["differs_at"], where = _located(miss.parting, origin_of(miss.parting))
        words += f", and {_WORDS['differs'].format(where=where)}"
    cache_miss = {"reason": miss.reason, **fields, "explanation": words}
    return {"cache_sources": dict(zip(SOURCES, read.sources, strict=True)), "cache_miss": cache_miss}


def _located(token: int, origin: TokenOrigin | None) -> tuple[dict[str, Any], str]:
    """Returns a token's position as fields and in words."""
    if origin is None:
        return {"token": token}, f"token {token}"
    fields = {"token": token, "message": origin.message}
    if origin.token is None:
        return fields, f"token {token} (in {origin.message})"
    return fields | {"message_token": origin.token}, f"token {token} (token {origin.token} of {origin.message})"


def in_words(fields: dict[str, Any]) -> str:
    sources = ", ".join(f"{tokens} {source}" for source, tokens in fields["cache_sources"].items() if tokens)
    notes = sources and f"hits: {sources}", fields["cache_miss"]["explanation"]
    return "; ".join(filter(None, [*notes, split_in_words(fields["time_to_first_token"])]))


def excerpts(prompt: Sequence[int], miss: Miss, earlier: ClosestSequence, tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the text around a mismatch, for the trace."""
    if miss.parting is None:
        return {}
    start, end = miss.parting, miss.parting + EXCERPT_TOKENS
    parts = {
        "text_before": prompt[max(0, start - EXCERPT_TOKENS) : start],
        "text_now": prompt[start:end],
        "text_earlier": unpack(bytes(earlier.packed[start * TOKEN_BYTES : end * TOKEN_BYTES])),
    }
    pieces_of = tokenizer.pieces_of
    return {
        name: b"".join(pieces_of(tokens, "\ufffc".encode())).decode(errors="replace") for name, tokens in parts.items()
    }
