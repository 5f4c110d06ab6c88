"""Picks candidates without sorting them: a cut is found by histograms of their ranks, one digit at a time.

A selection goes to the list that its source does not use, and leaves the source as it was.
"""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.runtime.primitives import atomic_add, shared_array, sync_block, thread_index
from warmslot.kernels.cuda.sampling.block import thread_count, thread_reaching
from warmslot.kernels.cuda.sampling.candidates import (
    ABOVE_ALL,
    BY_LOGIT,
    BY_TOKEN,
    CHUNK,
    OUT,
    RANK_BITS,
    TOKEN_BITS,
    UNLISTED,
    Candidates,
    Order,
    Row,
    all_chunks,
    all_tokens,
    mass_of,
    my_quads,
    order_of,
    quad,
    rank_of,
    token_of,
    top_rank,
)
from warmslot.kernels.cuda.sampling.wire import FRACTION_BITS, MAX_TOP

_DIGIT_BITS = 11  # it divides RANK_BITS and TOKEN_BITS
_BINS = 1 << _DIGIT_BITS
_LAST_BIN = _BINS - 1
_WORD_MASK = 0xFFFFFFFF
_FRACTION_MASK = (1 << FRACTION_BITS) - 1


class _Histogram(NamedTuple):
    """The highest digit comes first. A mass takes two words, as shared memory has no 64-bit atomic addition."""

    counts: Any
    lows: Any
    highs: Any


@device_function
def portion(mass: Any, fraction: Any) -> Any:
    """Returns a fraction of a mass, rounded down so that it is less than the whole."""
    return (mass >> FRACTION_BITS) * fraction + ((mass & _FRACTION_MASK) * fraction >> FRACTION_BITS)


@device_function
def _add(histogram: _Histogram, place: Any, mass: Any) -> None:
    atomic_add(histogram.counts, place, np.uint32(1))
    if mass:
        before = np.int64(atomic_add(histogram.lows, place, np.uint32(mass & _WORD_MASK)))
        carried = before + mass >> 32
        if carried:
            atomic_add(histogram.highs, place, np.uint32(carried))


@device_function
def _amount(histogram: _Histogram, place: Any, by_mass: np.bool_) -> Any:
    count = histogram.counts[place]
    if by_mass and count:
        return np.int64(histogram.highs[place]) << 32 | np.int64(histogram.lows[place])
    return np.int64(count)


@device_function
def _bin_reaching(histogram: _Histogram, by_mass: np.bool_, wanted: Any) -> tuple[Any, Any]:
    """Returns the bin at which the amounts add up to `wanted`, else the last, and how much is wanted of it."""
    span, total = _BINS // thread_count(), np.int64(0)
    for place in range(thread_index() * span, (thread_index() + 1) * span):
        total += _amount(histogram, place, by_mass)
    owner, wanted = thread_reaching(total, wanted)
    place = owner * span
    while place < _LAST_BIN and _amount(histogram, place, by_mass) < wanted:
        wanted -= _amount(histogram, place, by_mass)
        place += 1
    return place, wanted


@device_function
def _cut(row: Row, candidates: Candidates, order: Order, by_mass: np.bool_, peak: Any, wanted: Any) -> Any:
    """Returns a rank that parts the fewest best that amount to `wanted` from the rest; BY_TOKEN, the last's own."""
    counts = shared_array(_BINS, np.uint32)
    lows = shared_array(_BINS, np.uint32)
    highs = shared_array(_BINS, np.uint32)
    histogram = _Histogram(counts, lows, highs)
    prefix, shift = np.int64(0), np.int64(TOKEN_BITS if order.kind == BY_TOKEN else RANK_BITS)
    while shift:
        shift -= _DIGIT_BITS
        sync_block()
        for place in range(thread_index(), _BINS, thread_count()):
            counts[place] = lows[place] = highs[place] = 0
        sync_block()
        for start in my_quads(candidates):
            for token, logit in quad(row, candidates, start):
                digits = rank_of(order, token, logit) >> shift
                if logit > OUT and digits >> _DIGIT_BITS == prefix:
                    _add(histogram, ~digits & _LAST_BIN, mass_of(logit, peak) if by_mass else 0)
        sync_block()
        place, wanted = _bin_reaching(histogram, by_mass, wanted)
        prefix = prefix << _DIGIT_BITS | _LAST_BIN - place
        if counts[place] <= 1 and order.kind != BY_TOKEN:
            break
    return prefix << shift


@device_function
def cut_by_mass(row: Row, candidates: Candidates, order: Order, peak: Any, mass: Any) -> Any:
    return _cut(row, candidates, order, np.True_, peak, mass)


@device_function
def cut_by_count(row: Row, candidates: Candidates, order: Order, count: Any) -> Any:
    if count == 1:
        return top_rank(row, candidates, order)
    return _cut(row, candidates, order, np.False_, OUT, count)


@device_function
def _other_list(row: Row, candidates: Candidates) -> Any:
    return row.lists_at + (row.room if candidates.list_at == row.lists_at else 0)


@device_function
def spare_list(row: Row, candidates: Candidates) -> Any:
    """Returns the start of the list that `token_reaching` neither reads nor writes for these candidates."""
    return row.lists_at + (0 if candidates.list_at == row.lists_at + row.room else row.room)


@device_function
def select(row: Row, candidates: Candidates, order: Order, floor: Any, ceiling: Any) -> Candidates:
    """Lists the candidates whose rank is at least `floor` and below `ceiling`."""
    count = shared_array(1, np.uint32)
    list_at = _other_list(row, candidates)
    sync_block()
    if thread_index() == 0:
        count[0] = 0
    sync_block()
    for start in my_quads(candidates):
        for token, logit in quad(row, candidates, start):
            if logit > OUT and floor <= rank_of(order, token, logit) < ceiling:
                row.lists[list_at + np.int64(atomic_add(count, 0, np.uint32(1)))] = token
    sync_block()
    return Candidates(candidates.logits_at, list_at, np.int64(count[0]))


@device_function
def _tokens_in(row: Row, chunks: Candidates) -> Candidates:
    tokens = Candidates(row.logits_at, _other_list(row, chunks), chunks.size * CHUNK)
    for index in range(thread_index(), tokens.size, thread_count()):
        row.lists[tokens.list_at + index] = row.lists[chunks.list_at + index // CHUNK] * CHUNK + index % CHUNK
    sync_block()
    return tokens


@device_function
def select_best(row: Row, candidates: Candidates, order: Order, count: Any) -> Candidates:
    """The likeliest `count` tokens lie in the `count` best chunks, so of a whole row only those are read."""
    by_chunks = candidates.list_at == UNLISTED and order.kind == BY_LOGIT
    source = all_chunks(row) if by_chunks else candidates
    while True:
        best = select(row, source, order, cut_by_count(row, source, order, count), ABOVE_ALL)
        if not by_chunks:
            return best
        source, by_chunks = _tokens_in(row, best), False


@device_function
def likeliest_first(row: Row, candidates: Candidates, count: Any) -> Candidates:
    """Selects at most MAX_TOP, and puts each in the place given by how many outrank it."""
    ranks = shared_array(MAX_TOP, np.int64)
    order = order_of(BY_LOGIT)
    best = select_best(row, candidates, order, count)
    for index in range(thread_index(), best.size, thread_count()):
        token = np.int64(row.lists[best.list_at + index])
        ranks[index] = rank_of(order, token, row.logits[best.logits_at + token])
    sync_block()
    for index in range(thread_index(), best.size, thread_count()):
        rank, place = ranks[index], 0
        for other in range(best.size):
            place += 1 if ranks[other] > rank else 0
        row.lists[best.list_at + place] = token_of(rank)
    sync_block()
    return best


@device_function
def _stretch_reaching(row: Row, peak: Any, wanted: Any) -> tuple[Candidates, Any]:
    """Narrows a draw from the whole row to one thread's stretch. In a histogram, neighbours would queue for one bin."""
    span, mass = (row.room // CHUNK + thread_count() - 1) // thread_count() * CHUNK, np.int64(0)
    for start in range(thread_index() * span, min((thread_index() + 1) * span, row.room), 4):
        for _, logit in quad(row, all_tokens(row), start):
            if logit > OUT:
                mass += mass_of(logit, peak)
    owner, wanted = thread_reaching(mass, wanted)
    stretch = Candidates(row.logits_at, row.lists_at, min(span, row.room - owner * span))
    for index in range(thread_index(), stretch.size, thread_count()):
        row.lists[stretch.list_at + index] = owner * span + index
    sync_block()
    return stretch, wanted


@device_function
def token_reaching(row: Row, candidates: Candidates, peak: Any, wanted: Any) -> Any:
    """Returns the token at which the masses, in order of token, add up to `wanted`."""
    if candidates.list_at == UNLISTED:
        candidates, wanted = _stretch_reaching(row, peak, wanted)
    if candidates.size == 1:
        return np.int64(row.lists[candidates.list_at])
    return token_of(cut_by_mass(row, candidates, order_of(BY_TOKEN), peak, wanted))
