"""Finds the runs of tokens whose KV can be shifted. Slot actors import this, so it stays light."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from warmslot.cache.hashes import PageKey, common_prefix_length
from warmslot.kernels.paging import PAGE_TOKENS

MAX_STRETCHES = 2048
MAX_TRIES = 4 * MAX_STRETCHES
CANDIDATES = 4
"""These bound a search, since the request waits for it."""


class Stretch(NamedTuple):
    """A run of tokens that an old sequence has at `source` and a new one at `target`."""

    source: int
    target: int
    tokens: int


class KvShift(NamedTuple):
    """Rows of one page, to be written once a region has reached `position`. A shift of 0 swaps them in."""

    position: int
    page: PageKey | bytes  # a sealed one may be dropped meanwhile; those tokens are then computed
    first_row: int
    rows: int
    shift: int


def page_shifts(stretch: Stretch, page_at: Callable[[int], PageKey | bytes]) -> Iterator[KvShift]:
    position, end, shift = stretch.source, stretch.source + stretch.tokens, stretch.target - stretch.source
    while position < end:
        index, first_row = divmod(position, PAGE_TOKENS)
        rows = min(PAGE_TOKENS - first_row, end - position)
        yield KvShift(position + shift, page_at(index), first_row, rows, shift)
        position += rows


def verified_stretches(
    stretches: Iterable[Stretch], old: "array[int]", new: "array[int]", start: int, min_tokens: int
) -> Iterator[Stretch]:
    """Cuts each stretch to the part from `start` on that both sequences really have, and drops it if that is short."""
    for source, target, tokens in stretches:
        skipped = max(0, start - target)
        count = common_prefix_length(old[source + skipped : source + tokens], new[target + skipped : target + tokens])
        if count >= min_tokens:
            yield Stretch(source + skipped, target + skipped, count)
            start = target + skipped + count


def common_stretches(old: "array[int]", new: "array[int]", start: int, min_tokens: int) -> Iterator[Stretch]:
    """Yields the parts of `new` from `start` on that `old` has too, beyond the prefix that the two share.

    `old` is indexed in blocks of half the least length, so that every stretch contains a whole block.
    """
    min_tokens = max(min_tokens, len(new) // MAX_STRETCHES)
    size, first = (min_tokens + 1) // 2, common_prefix_length(old, new)
    blocks: defaultdict[bytes, list[int]] = defaultdict(list)
    for source in range(first, len(old) - size + 1, size):
        blocks[old[source : source + size].tobytes()].append(source)

    target, expected, tries = start, first, 0
    while blocks and target + size <= len(new) and tries < MAX_TRIES:
        sources = blocks.get(new[target : target + size].tobytes())
        if sources:
            nearest = max(0, min(bisect_left(sources, expected), len(sources) - CANDIDATES))
            found = [
                _widen(old, new, source, target, min(size, source - first, target - start))
                for source in sources[nearest : nearest + CANDIDATES]
            ]
            tries += len(found)
            best = max(found, key=lambda stretch: stretch.tokens)
            if best.tokens >= min_tokens:
                yield best
                start = target = best.target + best.tokens
                expected = best.source + best.tokens
                continue
        target += 1


def _widen(old: "array[int]", new: "array[int]", source: int, target: int, most_back: int) -> Stretch:
    back = common_prefix_length(old[source - most_back : source][::-1], new[target - most_back : target][::-1])
    window = 256
    while (ahead := common_prefix_length(old[source : source + window], new[target : target + window])) == window:
        window *= 4
    return Stretch(source - back, target - back, back + ahead)
