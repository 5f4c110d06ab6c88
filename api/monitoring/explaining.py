"""Puts a choice's use of the cache into fields and words. They hold none of the user's text, except for the trace."""

from collections.abc import Callable, Sequence
from typing import Any

from warmslot.cache.hashes import TOKEN_BYTES, unpack
from warmslot.cache.misses import Earlier, Miss, Reason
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
    "other_replica": "reuse stops at {where}: what follows was computed on replica {replica}, and not moved",
    "cancelled": "reuse stops at {where}: an earlier request was cancelled before what follows was cached",
    "shifted": "reuse stops at {where}: what follows had only shifted KV, which is not cached",
    "disabled": "cache_prompt is off",
}


def cache_fields(
    read: EngineOutput, miss: Miss, earlier: Earlier, place_of: Callable[[int], TokenOrigin | None]
) -> dict[str, Any]:
    fields, where = _located(miss.token, None if miss.reason in ("none", "disabled") else place_of(miss.token))
    lost = min(earlier.shared_tokens, earlier.fate.kept_tokens) - miss.token
    words = _WORDS[miss.reason].format(where=where, lost=lost, replica=earlier.fate.replica)
    if miss.parting is not None and miss.reason not in ("differs", "date_changed"):
        fields["differs_at"], where = _located(miss.parting, place_of(miss.parting))
        words += f", and {_WORDS['differs'].format(where=where)}"
    cache_miss = {"reason": miss.reason, **fields, "explanation": words}
    return {"cache_sources": dict(zip(SOURCES, read.sources, strict=True)), "cache_miss": cache_miss}


def _located(token: int, place: TokenOrigin | None) -> tuple[dict[str, Any], str]:
    """As fields, and in words."""
    if place is None:
        return {"token": token}, f"token {token}"
    fields = {"token": token, "message": place.message}
    if place.token is None:
        return fields, f"token {token} (in {place.message})"
    return fields | {"message_token": place.token}, f"token {token} (token {place.token} of {place.message})"


def in_words(fields: dict[str, Any]) -> str:
    sources = ", ".join(f"{tokens} {source}" for source, tokens in fields["cache_sources"].items() if tokens)
    return f"{f'hits: {sources}; ' if sources else ''}{fields['cache_miss']['explanation']}"


def excerpts(prompt: Sequence[int], miss: Miss, earlier: Earlier, tokenizer: Tokenizer) -> dict[str, str]:
    """The text around a mismatch."""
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
