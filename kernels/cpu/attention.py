"""Paged attention.

Positions are cut into spans at fixed multiples. A query's softmax is taken over each span alone, and the spans' shares
are folded together in order. Prefill folds as it goes. Decoding spreads the spans over threads and folds afterwards,
with the same arithmetic. What lies before a window has a weight of zero, so it is skipped without changing a bit.

A share is `head_size` weighted values, 16 lanes that add up to the sum of the weights, and 16 copies of the top score.
"""

import math

from warmslot.kernels.cpu.emit import LANES
from warmslot.kernels.cpu.isa import ISA
from warmslot.kernels.cpu.simd import (
    LOG2_E,
    at,
    exp2,
    fma,
    helper,
    is_given,
    keep_between,
    load,
    max_lanes,
    maximum,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.stage import Floats, Halves, Ints, Kernel, Longs
from warmslot.kernels.cpu.tiles import float_tile
from warmslot.kernels.paging import PAGE_TOKENS

SPAN_PAGES = 4
SPAN_TOKENS = SPAN_PAGES * PAGE_TOKENS
PIECE_TOKENS = 16
PIECE_FIELDS = 5
"""A piece of work is (first row, tokens, its sequence's start in the page table, span, share).

Prefill pieces cover every span, and have -1 for the last two. A decoding piece covers one span, and leaves its shares.
"""

TILE_ROWS, TILE_VECTORS = {"avx512-vnni": (6, 4), "avx512": (6, 4), "avx2": (6, 1), "portable": (3, 1)}[ISA]
TILE_COLUMNS = TILE_VECTORS * LANES
NO_SCORE = -1e30

_wide_tile = float_tile("f16", TILE_ROWS, TILE_VECTORS)
_narrow_tile = float_tile("f16", TILE_ROWS, 1)


def share_floats(head_size: int) -> int:
    return head_size + 2 * LANES


def scratch_floats(group: int, head_size: int) -> int:
    """For one thread: a tile's scores and shares, then a piece's queries and folded shares."""
    size = share_floats(head_size)
    return TILE_ROWS * (SPAN_TOKENS + size) + PIECE_TOKENS * group * (head_size + size)


@helper
def _first_visible(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@helper
def _begin(total: Floats, head_size: int, sinks: Floats, head: int) -> None:
    """A sink is a share with one weight and no value."""
    for i in range(0, head_size + LANES, LANES):
        store(total, i, splat(0))
    store(total, head_size + LANES, splat(sinks[head] * LOG2_E if is_given(sinks) else NO_SCORE))
    if is_given(sinks):
        total[head_size] = 1


@helper
def _fold(total: Floats, share: Floats, head_size: int) -> None:
    old, new = load(total, head_size + LANES), load(share, head_size + LANES)
    top = maximum(old, new)
    kept, added = exp2(old - top), exp2(new - top)
    for i in range(0, head_size + LANES, LANES):
        store(total, i, fma(load(total, i), kept, load(share, i) * added))
    store(total, head_size + LANES, top)


@helper
def _conclude(total: Floats, head_size: int, out: Floats) -> None:
    scale = splat(1) / splat(sum_lanes(load(total, head_size)))
    for i in range(0, head_size, LANES):
        store(out, i, load(total, i) * scale)


@helper
def _weigh(scores: Floats, first: int, end: int, begin: int, length: int, share_tail: Floats) -> None:
    """Turns scores `first` to `end` - 1 into weights, and the others from `begin` up to `length` into zeros."""
    begin -= begin % LANES
    if first > 0 or end < SPAN_TOKENS:
        for i in range(begin, length, LANES):
            store(scores, i, keep_between(load(scores, i), first - i, end - i, -math.inf))
    top = splat(NO_SCORE)
    for i in range(begin, length, LANES):
        top = maximum(load(scores, i), top)
    top, total = splat(max_lanes(top)), splat(0)
    for i in range(begin, length, LANES):
        weights = exp2(load(scores, i) - top)
        store(scores, i, weights)
        total = total + weights
    store(share_tail, 0, total)
    store(share_tail, LANES, top)


@helper
def _score(
    rows: int,
    queries: Floats,
    head_size: int,
    kv: Halves,
    page_stride: int,
    pages: Ints,
    begin: int,
    length: int,
    scores: Floats,
) -> None:
    first_values = at(kv, pages[begin // PAGE_TOKENS] * page_stride + PAGE_TOKENS * head_size)
    for start in range(begin - begin % PAGE_TOKENS, length, PAGE_TOKENS):
        page = start // PAGE_TOKENS
        keys = at(kv, pages[page] * page_stride)
        ahead = first_values if start + PAGE_TOKENS >= length else at(kv, pages[page + 1] * page_stride)
        for i in range(0, min(PAGE_TOKENS, length - start), TILE_COLUMNS):
            out, step = at(scores, start + i), 2 * PAGE_TOKENS
            _wide_tile(
                rows, queries, head_size, at(keys, i), PAGE_TOKENS, head_size, out, SPAN_TOKENS, 0, at(ahead, i), step
            )


@helper
def _mix(
    rows: int,
    weights: Floats,
    head_size: int,
    kv: Halves,
    page_stride: int,
    pages: Ints,
    begin: int,
    length: int,
    shares: Floats,
) -> None:
    """Reads no value before `begin` or past `length`, where a ring holds stale ones.

    The page table has a spare entry at its end, so the next page may be prefetched.
    """
    size, step = head_size + 2 * LANES, 2 * head_size
    wide_end = head_size - head_size % TILE_COLUMNS
    for start in range(begin - begin % PAGE_TOKENS, length, PAGE_TOKENS):
        page, skipped, adds = start // PAGE_TOKENS, max(0, begin - start), start > begin
        values = at(kv, pages[page] * page_stride + (PAGE_TOKENS + skipped) * head_size)
        is_last = start + PAGE_TOKENS >= length
        ahead = at(kv, pages[page + 1] * page_stride + (0 if is_last else PAGE_TOKENS * head_size))
        a, terms = at(weights, start + skipped), min(PAGE_TOKENS, length - start) - skipped
        for i in range(0, wide_end, TILE_COLUMNS):
            _wide_tile(
                rows, a, SPAN_TOKENS, at(values, i), head_size, terms, at(shares, i), size, adds, at(ahead, i), step
            )
        for i in range(wide_end, head_size, LANES):
            _narrow_tile(
                rows, a, SPAN_TOKENS, at(values, i), head_size, terms, at(shares, i), size, adds, at(ahead, i), step
            )


@Kernel
def attend(
    first: int,
    last: int,
    thread: int,
    pieces: Ints,
    piece_count: Longs,
    positions: Ints,
    page_table: Ints,
    qkv: Floats,
    qkv_stride: int,
    layer_kv: Halves,
    page_stride: int,
    heads: int,
    group: int,
    head_size: int,
    window: int,
    sinks: Floats,
    scratch: Floats,
    scratch_stride: int,
    kept_shares: Floats,
    out: Floats,
    out_stride: int,
) -> None:
    """Work units are (KV head, piece). A unit's queries are numbered token by token, then head by head."""
    size = head_size + 2 * LANES
    scores = at(scratch, thread * scratch_stride)
    tile_shares = at(scores, TILE_ROWS * SPAN_TOKENS)
    queries = at(tile_shares, TILE_ROWS * size)
    totals = at(queries, PIECE_TOKENS * group * head_size)
    scale = splat(LOG2_E / math.sqrt(head_size))

    for unit in range(first, last):
        kv_head, piece = unit // piece_count[0], at(pieces, unit % piece_count[0] * PIECE_FIELDS)
        row, count, only_span, kept = piece[0], piece[1] * group, piece[3], piece[4]
        position, kv = positions[row], at(layer_kv, kv_head * 2 * PAGE_TOKENS * head_size)
        for query in range(count):
            source = at(qkv, (row + query // group) * qkv_stride + (kv_head * group + query % group) * head_size)
            for i in range(0, head_size, LANES):
                store(queries, query * head_size + i, load(source, i) * scale)
            _begin(at(totals, query * size), head_size, sinks, kv_head * group + query % group)

        first_span = max(only_span, _first_visible(position, window) // SPAN_TOKENS)
        last_span = only_span if kept >= 0 else (position + piece[1] - 1) // SPAN_TOKENS
        for span in range(first_span, last_span + 1):
            start, pages = span * SPAN_TOKENS, at(page_table, piece[2] + span * SPAN_PAGES)
            for query in range(0, count, TILE_ROWS):
                rows = min(TILE_ROWS, count - query)
                length = min(SPAN_TOKENS, position + (query + rows - 1) // group + 1 - start)
                begin = max(0, _first_visible(position + query // group, window) - start)
                if length <= begin:
                    continue
                shares = at(kept_shares, (kept * heads + kv_head * group + query) * size) if kept >= 0 else tile_shares
                _score(rows, at(queries, query * head_size), head_size, kv, page_stride, pages, begin, length, scores)
                for r in range(rows):
                    own = position + (query + r) // group
                    seen, tail = _first_visible(own, window) - start, at(shares, r * size + head_size)
                    _weigh(at(scores, r * SPAN_TOKENS), seen, own + 1 - start, begin, length, tail)
                _mix(rows, scores, head_size, kv, page_stride, pages, begin, length, shares)
                if kept < 0:  # the share of a span that a query cannot see is all zeros, and changes nothing
                    for r in range(rows):
                        _fold(at(totals, (query + r) * size), at(shares, r * size), head_size)

        if kept < 0:
            for query in range(count):
                target = at(out, (row + query // group) * out_stride + (kv_head * group + query % group) * head_size)
                _conclude(at(totals, query * size), head_size, target)


@Kernel
def fold_kept_shares(
    first: int,
    last: int,
    thread: int,
    last_shares: Ints,
    positions: Ints,
    heads: int,
    head_size: int,
    window: int,
    sinks: Floats,
    scratch: Floats,
    scratch_stride: int,
    kept_shares: Floats,
    out: Floats,
    out_stride: int,
) -> None:
    """Work units are rows; those of prefill have -1 for their last share."""
    size, total = head_size + 2 * LANES, at(scratch, thread * scratch_stride)
    for row in range(first, last):
        if last_shares[row] < 0:
            continue
        spans = positions[row] // SPAN_TOKENS - _first_visible(positions[row], window) // SPAN_TOKENS + 1
        for head in range(heads):
            _begin(total, head_size, sinks, head)
            for kept in range(last_shares[row] + 1 - spans, last_shares[row] + 1):
                _fold(total, at(kept_shares, (kept * heads + head) * size), head_size)
            _conclude(total, head_size, at(out, row * out_stride + head * head_size))
