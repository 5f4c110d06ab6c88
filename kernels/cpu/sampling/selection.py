"""Holds a row's candidates, and selects the best of them without a sort.

Candidates stay in the order of their token ids. A *rank* packs a key and a candidate's index into one integer, which
is greater for a greater key and, among equals, for a lower index. Each selection leaves its ranks in `row.ranks`, still
in index order, and returns how many they are.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from warmslot.kernels.cpu.isa.simd import exp, load, max_lanes, maximum, splat, store, sum_lanes
from warmslot.kernels.sampler_io import LOGIT_LIMIT

BLOCK = 64
MASS_UNIT = 2.0**40  # weights are summed as integers, which is exact in any order
_INDEX_BITS = 31
_INDEX_MASK = 2**_INDEX_BITS - 1
_LOWEST_KEY = float(np.finfo(np.float32).min)

routine = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Unlike `simd.helper`, it does not force inlining, which would multiply the time to compile."""


class Row(NamedTuple):
    """One thread's scratch, as pointers with room for the vocabulary in whole blocks."""

    vocab_size: int
    logits: Any  # each candidate's logit; -inf for one that is out
    weights: Any  # exp(logit - peak)
    keys: Any  # for ranking by something other than the logit
    peaks: Any  # the highest of each block of the keys last given to `find_peaks`
    tokens: Any  # the candidates' ids, once they are fewer than the vocabulary
    ranks: Any
    pool: Any  # the ranks that a search for a boundary has left
    masses: Any  # the mass of each rank in the pool


@routine
def limited(logit: float) -> np.float32:
    above = logit if logit > -LOGIT_LIMIT else -LOGIT_LIMIT  # NaN counts as the lowest
    return np.float32(above if above < LOGIT_LIMIT else LOGIT_LIMIT)


@routine
def token_at(row: Row, size: int, index: int) -> int:
    return index if size == row.vocab_size else row.tokens[index]


@routine
def index_of(rank: int) -> int:
    return _INDEX_MASK - (rank & _INDEX_MASK)


@routine
def _rank(key: np.float32, index: int) -> int:
    bits = int(np.float32(key + np.float32(0)).view(np.int32))  # adding zero turns -0 into 0
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) << _INDEX_BITS | _INDEX_MASK - index


@routine
def _blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


@routine
def find_peaks(row: Row, keys: Any, size: int) -> float:
    """Pads the keys to whole blocks, notes each block's peak and returns the highest. It must precede a selection."""
    for index in range(size, _blocks(size) * BLOCK):
        keys[index] = -np.inf
    highest = splat(np.float32(-np.inf))
    for block in range(_blocks(size)):
        start = block * BLOCK
        peak = maximum(load(keys, start), load(keys, start + 16))
        peak = maximum(peak, maximum(load(keys, start + 32), load(keys, start + 48)))
        row.peaks[block] = max_lanes(peak)
        highest = maximum(highest, peak)
    return np.float64(max_lanes(highest))


@routine
def weigh(row: Row, size: int, peak: float) -> float:
    """Fills in the weights, and returns their sum."""
    shift, total = splat(np.float32(peak)), 0.0
    for block in range(_blocks(size)):
        sums = splat(np.float32(0))
        for start in range(block * BLOCK, (block + 1) * BLOCK, 16):
            weights = exp(load(row.logits, start) - shift)
            store(row.weights, start, weights)
            sums = sums + weights
        total += sum_lanes(sums)
    return total


@routine
def select_from(row: Row, keys: Any, size: int, floor: float) -> int:
    """Selects the candidates whose key is at least `floor`."""
    floor = floor if floor > _LOWEST_KEY else _LOWEST_KEY
    count = 0
    for block in range(_blocks(size)):
        if row.peaks[block] >= floor:
            for index in range(block * BLOCK, (block + 1) * BLOCK):
                row.ranks[count] = index
                count += keys[index] >= floor
    for slot in range(count):
        row.ranks[slot] = _rank(keys[row.ranks[slot]], row.ranks[slot])
    return count


@routine
def select_best(row: Row, keys: Any, size: int, wanted: int) -> int:
    """Selects the `wanted` candidates with the greatest keys. None is below the `wanted`-th highest peak."""
    floor, blocks = -math.inf, _blocks(size)
    if wanted < blocks:
        for block in range(blocks):
            row.pool[block], row.masses[block] = _rank(row.peaks[block], block), 1
        floor = row.peaks[index_of(_boundary(row, blocks, float(wanted)))]
    count = select_from(row, keys, size, floor)
    for slot in range(count):
        row.masses[slot] = 1
    return _narrow(row, count, float(wanted))


@routine
def narrow_to_mass(row: Row, count: int, mass: float) -> int:
    """Narrows a selection to its fewest best whose weights, in `MASS_UNIT`s, add up to `mass`."""
    for slot in range(count):
        row.masses[slot] = int(row.weights[index_of(row.ranks[slot])] * MASS_UNIT)
    return _narrow(row, count, mass)


@routine
def _narrow(row: Row, count: int, mass: float) -> int:
    for slot in range(count):
        row.pool[slot] = row.ranks[slot]
    boundary, kept = _boundary(row, count, mass), 0
    for slot in range(count):
        rank = row.ranks[slot]
        row.ranks[kept] = rank
        kept += rank >= boundary
    return kept


@routine
def _boundary(row: Row, count: int, mass: float) -> int:
    """Returns the rank at which the pool, best first, reaches `mass`. Each of at most 63 rounds halves the range."""
    pool, masses = row.pool, row.masses
    while count > 1:
        lowest = highest = pool[0]
        for slot in range(count):
            lowest, highest = min(lowest, pool[slot]), max(highest, pool[slot])
        middle, upper_mass = lowest + (highest - lowest >> 1), 0
        for slot in range(count):
            upper_mass += masses[slot] * (pool[slot] > middle)
        is_above, kept = upper_mass >= mass, 0
        if not is_above:
            mass -= upper_mass
        for slot in range(count):
            rank = pool[slot]
            pool[kept], masses[kept] = rank, masses[slot]
            kept += (rank > middle) == is_above
        count = kept
    return pool[0]


@routine
def sort_selection(row: Row, count: int) -> None:
    """Puts the best first, by insertion: only short selections are sorted."""
    for end in range(1, count):
        rank, slot = row.ranks[end], end
        while slot > 0 and row.ranks[slot - 1] < rank:
            row.ranks[slot] = row.ranks[slot - 1]
            slot -= 1
        row.ranks[slot] = rank


@routine
def keep_selection(row: Row, size: int, count: int) -> None:
    for slot in range(count):
        index = index_of(row.ranks[slot])
        row.logits[slot], row.tokens[slot] = row.logits[index], token_at(row, size, index)
