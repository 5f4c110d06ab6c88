"""Finds the token sequences that spell the DRY sampler's `dry_sequence_breakers`."""

from collections.abc import Iterable
from functools import lru_cache

from warmslot.text.tokenizer import Tokenizer

_MAX_TAIL_TOKENS = 20


class BreakerIndex:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cached_spellings = lru_cache(maxsize=128)(self._spellings)

    def sequences(self, breakers: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        """Scans the vocabulary for each breaker that was not seen lately, so call this off the event loop."""
        return tuple(sorted({tokens for breaker in breakers if breaker for tokens in self._cached_spellings(breaker)}))

    def _spellings(self, breaker: str) -> list[tuple[int, ...]]:
        """Returns each token that contains the breaker, and each that ends with its start, followed by the rest."""
        whole = breaker.encode()
        tails = {breaker[:cut].encode(): self._tail(breaker[cut:]) for cut in range(1, len(breaker))}
        starts = tuple(tails)
        spellings: list[tuple[int, ...]] = []
        for token, piece in enumerate(self._tokenizer.pieces):
            if whole in piece:
                spellings.append((token,))
            elif piece.endswith(starts):
                spellings += [(token, *tail) for start, tail in tails.items() if piece.endswith(start)]
        return spellings

    def _tail(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special=False, parse_special=False)[:_MAX_TAIL_TOKENS]
