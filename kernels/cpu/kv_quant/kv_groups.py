"""Packs KVarN's groups from the tail, as `kv_codec.py` does. A group's tile is (terms, lanes), like a side.

The deviation of a lane without its gain depends only on the terms' factors, and the other way round. So balancing never
divides the tile: each half of a round is one pass over it, for the sums of x and of its square.
"""

import math

from warmslot.kernels.cpu.isa.emit import LANES, Value
from warmslot.kernels.cpu.isa.simd import (
    at,
    fma,
    head_at,
    helper,
    load,
    load_words,
    max_lanes,
    maximum,
    minimum,
    nearest,
    row_at,
    splat,
    square_root,
    store,
    store_f16,
    store_words,
    sum_lanes,
)
from warmslot.kernels.cpu.kv_quant.kv_codes import write_codes
from warmslot.kernels.cpu.rows import copy_floats, fill_floats
from warmslot.kernels.cpu.runtime.kernel import Floats, Heads, Ints, Kernel, Longs, Rows, Work
from warmslot.kernels.kv_codec import BALANCING_ROUNDS, DEVIATION_RANGE, LOG_FACTOR_RANGE, MIN_DEVIATION, MIN_STEP
from warmslot.kernels.kv_format import GROUP_TOKENS
from warmslot.kernels.paging import PAGE_TOKENS

PACK_FIELDS = 4
PAGE, HALF, TAIL_PAGES = range(3)
"""A *pack* has a page that the step completes, its half of a group or -1 for zeros, and that group's tail pages."""

FACTOR_RANGE = math.exp(LOG_FACTOR_RANGE[0]), math.exp(LOG_FACTOR_RANGE[1])

FACTORS, INVERSES, BEST, DEVIATIONS, SQUARES, AXIS_VECTORS = range(6)
"""An *axis* holds these vectors, for the terms or for the lanes. Its deviations leave out its own factors."""


def scratch_floats(head_size: int) -> int:
    return GROUP_TOKENS * head_size + AXIS_VECTORS * (GROUP_TOKENS + head_size)


@helper
def _clip(x: Value, bounds: tuple[float, float]) -> Value:
    return minimum(maximum(x, splat(bounds[0])), splat(bounds[1]))


@helper
def _deviation(total: Value, squares: Value, count: int) -> Value:
    return square_root(maximum((squares - total * total / splat(count)) / splat(count - 1), splat(0)))


@helper
def _measure_lanes(tile: Floats, terms: int, lanes: int, by_term: Floats, by_lane: Floats) -> None:
    for lane in range(0, lanes, LANES):
        total = squares = splat(0)
        for term in range(terms):
            x = load(tile, term * lanes + lane) * splat(by_term[INVERSES * terms + term])
            total, squares = total + x, fma(x, x, squares)
        store(by_lane, DEVIATIONS * lanes + lane, _deviation(total, squares, terms))


@helper
def _measure_terms(tile: Floats, terms: int, lanes: int, by_term: Floats, by_lane: Floats) -> None:
    totals, all_squares = at(by_term, DEVIATIONS * terms), at(by_term, SQUARES * terms)
    for term in range(terms):
        total = squares = splat(0)
        for lane in range(0, lanes, LANES):
            x = load(tile, term * lanes + lane) * load(by_lane, INVERSES * lanes + lane)
            total, squares = total + x, fma(x, x, squares)
        totals[term], all_squares[term] = sum_lanes(total), sum_lanes(squares)
    for i in range(0, terms, LANES):
        store(totals, i, _deviation(load(totals, i), load(all_squares, i), lanes))


@helper
def _adjust(axis: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        deviations = load(axis, DEVIATIONS * count + i) * load(axis, INVERSES * count + i)
        factors = _clip(load(axis, i) * _clip(deviations, DEVIATION_RANGE), FACTOR_RANGE)
        store(axis, i, factors)
        store(axis, INVERSES * count + i, splat(1) / factors)


@helper
def _imbalance(axis: Floats, count: int) -> float:
    highest, lowest = splat(0), splat(math.inf)
    for i in range(0, count, LANES):
        deviations = load(axis, DEVIATIONS * count + i) * load(axis, INVERSES * count + i)
        highest, lowest = maximum(deviations, highest), minimum(deviations, lowest)
    return max_lanes(highest) / max(-max_lanes(splat(0) - lowest), MIN_DEVIATION)


@helper
def _balance(tile: Floats, terms: int, lanes: int, by_term: Floats, by_lane: Floats) -> None:
    for axis, count in (by_term, terms), (by_lane, lanes):
        fill_floats(axis, DEVIATIONS * count, 1)
    least = math.inf
    for done in range(BALANCING_ROUNDS + 1):
        if done:
            _adjust(by_lane, lanes)
        _measure_terms(tile, terms, lanes, by_term, by_lane)
        if done:
            _adjust(by_term, terms)
        _measure_lanes(tile, terms, lanes, by_term, by_lane)
        found = _imbalance(by_lane, lanes) + _imbalance(by_term, terms)
        if found <= least:
            least = found
            for axis, count in (by_term, terms), (by_lane, lanes):
                copy_floats(axis, at(axis, BEST * count), count)


@helper
def _round_term(row: Floats, lanes: int, gains: Floats, top: int) -> tuple[float, float]:
    """Replaces a term's values by their codes. Returns its step and low, in which the term's own factor cancels."""
    highest, lowest = splat(-math.inf), splat(math.inf)
    for i in range(0, lanes, LANES):
        x = load(row, i) / load(gains, i)
        store(row, i, x)
        highest, lowest = maximum(x, highest), minimum(x, lowest)
    low = -max_lanes(splat(0) - lowest)
    step = max((max_lanes(highest) - low) / top, MIN_STEP)
    for i in range(0, lanes, LANES):
        store(row, i, _clip(nearest((load(row, i) - splat(low)) / splat(step)), (0, top)))
    return step, low


@Kernel
def pack_groups(
    work: Work,
    packs: Ints,
    pack_count: Longs,
    tail: Heads,
    is_bf16: int,
    side: Heads,
    side_words: int,
    head_size: int,
    is_key: int,
    bits: int,
    square: int,
    scratch: Rows,
) -> None:
    """Work units are (head, pack)."""
    terms, lanes = (head_size, GROUP_TOKENS) if is_key else (GROUP_TOKENS, head_size)
    page_terms, page_lanes = (head_size, PAGE_TOKENS) if is_key else (PAGE_TOKENS, head_size)
    tile, half_step = row_at(scratch, work.thread), PAGE_TOKENS * (1 if is_key else head_size)
    by_term, by_lane = at(tile, terms * lanes), at(tile, terms * (lanes + AXIS_VECTORS))
    gains, code_words = at(by_lane, BEST * lanes), PAGE_TOKENS * head_size * bits // 16
    for unit in range(work.first, work.last):
        head, pack = unit // pack_count[0], at(packs, unit % pack_count[0] * PACK_FIELDS)
        target, half = head_at(side, pack[PAGE], head), pack[HALF]
        for i in range(side_words):
            target[i] = 0
        if half < 0:
            continue
        for part in range(2):
            source = head_at(tail, pack[TAIL_PAGES + part], head)
            for term in range(page_terms):
                for i in range(0, page_lanes, LANES):
                    store(tile, part * half_step + term * lanes + i, load_words(source, term * page_lanes + i, is_bf16))
        _balance(tile, terms, lanes, by_term, by_lane)

        factors, first_term = at(target, code_words), 0 if is_key else half * PAGE_TOKENS
        for term in range(page_terms):
            step, low = _round_term(at(tile, (first_term + term) * lanes), lanes, gains, (1 << bits) - 1)
            store_f16(factors, PAGE_TOKENS + term, step if is_key and not half else low)
            if not is_key:
                store_f16(factors, term, step)
        gains_at = 0 if is_key else GROUP_TOKENS
        count = PAGE_TOKENS if is_key else side_words - code_words - GROUP_TOKENS
        for i in range(0, min(count, lanes - half * count), LANES):
            store_words(factors, gains_at + i, load(gains, half * count + i), False)
        write_codes(
            target, bits, square, page_terms, page_lanes, at(tile, half * half_step), lanes, is_key, (0, PAGE_TOKENS)
        )
