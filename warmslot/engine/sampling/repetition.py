"""The samplers that look back at a request's tokens: the repeat, frequency and presence penalties, and DRY."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warmslot.kernels.interface import MAX_STEP_DRAFTS
from warmslot.kernels.sampler_io import LOGIT_LIMIT, NO_EDITS, Dry, Edits, Mask, Penalties, as_float32, mask_of
from warmslot.requests import SamplingParams

Tokens = NDArray[np.int32]

MOST_COMPARISONS = 1 << 24
"""A device finds repeats by comparing, which takes a window times the longest repeat. Beyond this, the host does it."""


class TokenHistory:
    """Mirrors a growing list as an array, converting each token once."""

    def __init__(self) -> None:
        self._tokens: Tokens = np.empty(0, np.int32)
        self._length = 0

    def of(self, tokens: list[int], draft: Sequence[int] = ()) -> Tokens:
        """Returns the tokens and then the draft. The next call overwrites the draft's part of the array."""
        if (end := len(tokens) + len(draft)) > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * end)
        self._tokens[self._length : end] = [*tokens[self._length :], *draft]
        self._length = len(tokens)
        return self._tokens[:end]


def as_edits(tokens: ArrayLike, amounts: ArrayLike) -> Edits:
    """Builds logit edits whose amounts are clamped, so that no penalty becomes a ban."""
    limited = np.fmin(np.fmax(amounts, -LOGIT_LIMIT), LOGIT_LIMIT)
    return Edits(np.asarray(tokens, np.int32), limited.astype(np.float32))


def _window(history: Tokens, last_n: int) -> Tokens:
    return history[-last_n:] if last_n > 0 else history


def _seen_window(history: Tokens, last_n: int) -> Tokens:
    """Returns what the window has of the history once another token has been added."""
    return history[max(0, len(history) + 1 - last_n) :] if last_n > 0 else history


def window_size(length: int, last_n: int) -> int:
    return min(length, last_n) if last_n > 0 else length


def unseen_penalties(history: Tokens, sampling: SamplingParams) -> Penalties:
    window = _seen_window(history, sampling.repeat_last_n)
    return Penalties(window, as_float32(sampling.frequency_penalty), as_float32(sampling.presence_penalty))


def window_penalties(history: Tokens, sampling: SamplingParams) -> Edits:
    """Returns the penalties of every token in the window. The device applies `repeat_penalty` to those listed."""
    tokens, counts = np.unique(_window(history, sampling.repeat_last_n), return_counts=True)
    frequency, presence = as_float32(sampling.frequency_penalty), as_float32(sampling.presence_penalty)
    return as_edits(tokens, counts.astype(np.float32) * -frequency - presence)


class DrySampler:
    """Penalises each token that would extend a repeat of the history's end. A step takes time linear in the window."""

    def __init__(self, sampling: SamplingParams, breakers: Iterable[tuple[int, ...]], vocab_size: int) -> None:
        self._sampling = sampling
        self._breakers = _Breakers(breakers, vocab_size)
        self._multiplier, self._base = as_float32(sampling.dry_multiplier), as_float32(sampling.dry_base)
        self._squares = _squares(self._base)
        self._powers = np.ones(1, np.float32)
        self._matches = np.empty(0, np.int32)  # [d]: how many last tokens repeat those `d` positions earlier
        self._seen_tokens = 0

    def fork(self) -> "DrySampler":
        """Returns a copy for draft tokens. The two can share arrays, since neither changes one in place."""
        fork = copy(self)
        fork._breakers = copy(self._breakers)
        return fork

    def penalties(self, history: Tokens) -> Edits:
        sampling = self._sampling
        backwards = _window(history, sampling.dry_penalty_last_n)[::-1]
        self._update_matches(history)
        allowed = max(sampling.dry_allowed_length, 0)
        longest = self._breakers.tokens_since_last(history, len(backwards))
        if longest < allowed or len(backwards) <= allowed:
            return NO_EDITS
        distances = np.flatnonzero(self._matches[1:] >= allowed) + 1
        lengths = np.minimum(self._matches[distances], longest)
        tokens, lengths = _longest_by_token(backwards[distances - 1], lengths)
        penalised = ~self._breakers.are_whole(tokens)
        exponents = np.minimum(lengths[penalised] - allowed, self._highest_exponent)
        with np.errstate(over="ignore", invalid="ignore"):
            while len(self._powers) <= exponents.max(initial=0):
                square = self._squares[len(self._powers).bit_length() - 1]
                self._powers = np.append(self._powers, self._powers * square)
            return as_edits(tokens[penalised], -np.float32(self._multiplier) * self._powers[exponents])

    @property
    def _highest_exponent(self) -> int:
        """No higher one gives another power."""
        return 1 << len(self._squares) >> 1

    def suits_device(self, window_tokens: int) -> bool:
        longest = max(self._sampling.dry_allowed_length, 0) + self._highest_exponent
        return window_tokens * min(window_tokens, longest) <= MOST_COMPARISONS

    def unseen(self, history: Tokens) -> Dry:
        """Describes the penalties after one more token, whichever that is."""
        window, breakers = _seen_window(history, self._sampling.dry_penalty_last_n), self._breakers
        allowed = min(max(self._sampling.dry_allowed_length, 0), len(window) + 1)
        longest = min(breakers.tokens_since_last(history, len(window)) + 1, allowed + self._highest_exponent)
        endings = breakers.endings(history, len(window))
        return Dry(window, self._multiplier, self._base, allowed, longest, breakers.whole, endings)

    def _update_matches(self, history: Tokens) -> None:
        last_n = self._sampling.dry_penalty_last_n
        if 0 <= len(history) - self._seen_tokens <= 1 + MAX_STEP_DRAFTS:
            for end in range(self._seen_tokens + 1, len(history) + 1):
                backwards = _window(history[:end], last_n)[::-1]
                matches = np.ones(len(backwards), np.int32)
                matches[: len(self._matches)] += self._matches
                matches *= backwards == backwards[0]
                to_window_start = np.arange(len(matches), 0, -1, dtype=np.int32)
                self._matches = np.minimum(matches, to_window_start)
        else:
            self._matches = _self_overlaps(_window(history, last_n)[::-1])
        self._seen_tokens = len(history)


def _squares(base: float) -> list[np.float32]:
    """Squares the base again and again in float32, up to infinity. A base of 1 needs no squares."""
    squares = [np.float32(base)] if np.float32(base) > 1 else []
    with np.errstate(over="ignore"):
        while squares and np.isfinite(squares[-1]):
            squares.append(squares[-1] * squares[-1])
    return squares


def _self_overlaps(tokens: Tokens) -> NDArray[np.int32]:
    """Returns for each start how long a prefix `tokens[start:]` shares with `tokens`, by the Z-algorithm."""
    items, count = tokens.tolist(), len(tokens)
    overlaps = [0] * count
    known_start = known_end = 0
    for start in (np.flatnonzero(tokens[1:] == tokens[0]) + 1).tolist():
        length = min(overlaps[start - known_start], known_end - start) if start < known_end else 0
        while start + length < count and items[length] == items[start + length]:
            length += 1
        overlaps[start] = length
        if start + length > known_end:
            known_start, known_end = start, start + length
    return np.array(overlaps, np.int32)


def _longest_by_token(tokens: Tokens, lengths: NDArray[np.int32]) -> tuple[Tokens, NDArray[np.int32]]:
    distinct = np.unique(tokens)
    longest = np.zeros(len(distinct), np.int32)
    np.maximum.at(longest, np.searchsorted(distinct, tokens), lengths)
    return distinct, longest


class _Breakers:
    """Tracks the last of DRY's sequence breakers in the history. No repeat reaches across a breaker."""

    def __init__(self, breakers: Iterable[tuple[int, ...]], vocab_size: int) -> None:
        self._sequences = {tuple(breaker) for breaker in breakers if breaker}
        self._lengths_by_head: defaultdict[int, set[int]] = defaultdict(set)
        self._endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens before them
        for sequence in self._sequences:
            self._lengths_by_head[sequence[0]].add(len(sequence))
            if 0 <= sequence[-1] < vocab_size:
                self._endings[sequence[:-1]].append(sequence[-1])
        self._vocab_size, self.whole = vocab_size, mask_of(self._endings[()], vocab_size)
        self._longest = max(map(len, self._sequences), default=0)
        self._last = (-1, -1)  # the start and end of the last breaker
        self._seen_tokens = 0

    def are_whole(self, tokens: Tokens) -> NDArray[np.bool_]:
        """Returns for each token whether it is a breaker by itself."""
        return self.whole[tokens >> 5] >> (tokens & 31) & 1 != 0

    def endings(self, history: Tokens, window_tokens: int) -> Mask | None:
        """Returns the tokens that would complete a new last breaker. `tokens_since_last` must have seen the history."""
        first = max(len(history) - min(window_tokens, self._longest - 1), self._last[0])
        recent = tuple(history[first:].tolist())
        tokens = [token for start in range(len(recent)) for token in self._endings.get(recent[start:], ())]
        return mask_of(tokens, self._vocab_size) if tokens else None

    def tokens_since_last(self, history: Tokens, window_tokens: int) -> int:
        window_start = len(history) - window_tokens
        # A breaker from here on may have just ended. The next call may have the same history, and a token more of it.
        unsettled = max(0, window_start - 1, self._seen_tokens - self._longest)
        self._seen_tokens = len(history)
        recent = history[unsettled:].tolist()
        for start in reversed(range(len(recent))):
            if length := self._length_at(recent, start):
                self._last = (unsettled + start, unsettled + start + length)
                break
        return len(history) - self._last[1] if self._last[0] >= window_start else window_tokens

    def _length_at(self, tokens: list[int], start: int) -> int:
        if tokens[start] not in self._lengths_by_head:
            return 0
        heads = (tuple(tokens[start : start + length]) for length in self._lengths_by_head[tokens[start]])
        return max((len(head) for head in heads if head in self._sequences), default=0)
