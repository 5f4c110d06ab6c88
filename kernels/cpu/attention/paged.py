"""Paged attention.

Positions are cut into spans at fixed multiples. A query's softmax is taken over each span alone, and the spans' shares
are folded together in order. Prefill folds as it goes. A short chunk spreads the spans over threads and folds
afterwards, with the same arithmetic. What lies before a window has a weight of zero, so skipping it changes no bit.

A span's tokens may lie in the pages and in the tail. Each stretch has its reader, and all of them share one softmax.

A share is `head_size` weighted values, 16 lanes that add up to the sum of the weights, and 16 copies of the top score.
"""

import math

from warmslot.kernels.cpu.attention.kv_readers import SPAN_PAGES, SPAN_TOKENS, TILE_ROWS, reader_scratch_floats
from warmslot.kernels.cpu.isa.emit import LANES, Value
from warmslot.kernels.cpu.isa.simd import (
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
from warmslot.kernels.cpu.runtime.kernel import Floats, Halves, Ints, Kernel, Longs
from warmslot.kernels.cpu.runtime.native import call_reader
from warmslot.kernels.paging import PAGE_TOKENS

PIECE_TOKENS = 16
PIECE_FIELDS = 9
SPAN, ROW, COUNT, TABLES, STARTS = 0, 1, 2, 3, 6
"""A piece of work: its span, its first row and how many it has; then three stretches of its sequence, which lie in the
tail, the pages and the tail again. Each has the sequence's start in the page table, and then each has its first token.

Prefill pieces cover every span, and have -1 for it. The others leave their shares in `kept_shares`.
"""

NO_SCORE = -1e30


def share_floats(head_size: int) -> int:
    return head_size + 2 * LANES


def scratch_floats(group: int, head_size: int) -> int:
    """For one thread: a tile's scores and shares, a piece's queries and folded shares, and a reader's own."""
    size = share_floats(head_size)
    return (
        TILE_ROWS * (SPAN_TOKENS + size) + PIECE_TOKENS * group * (head_size + size) + reader_scratch_floats(head_size)
    )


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
def _multiply(in_pages: Value, in_tail: Value, tile: Value, a: Floats, out: Floats) -> None:
    """By one side of a span, stretch by stretch. Each source is (reader, own side, other side, page stride)."""
    (piece, page_table, span, begin, length, rows, head_size, scratch), adds = tile, 0
    for stretch in range(3):
        first = max(begin, piece[STARTS + stretch] - span * SPAN_TOKENS)
        end = min(length, piece[STARTS + stretch + 1] - span * SPAN_TOKENS) if stretch < 2 else length
        if first < end:
            reader, own, other, page_stride = in_pages if stretch == 1 else in_tail
            pages = at(page_table, piece[TABLES + stretch] + span * SPAN_PAGES)
            call_reader(reader, rows, a, head_size, own, other, page_stride, pages, first, end, out, adds, scratch)
            adds = 1


@Kernel
def attend(
    first: int,
    last: int,
    thread: int,
    pieces: Ints,
    piece_count: Longs,
    positions: Ints,
    last_shares: Ints,
    page_table: Ints,
    qkv: Floats,
    qkv_stride: int,
    score: int,
    mix: int,
    keys: Halves,
    values: Halves,
    head_stride: int,
    page_stride: int,
    score_tail: int,
    mix_tail: int,
    tail: Halves,
    tail_page_stride: int,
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
    shares = at(scores, TILE_ROWS * SPAN_TOKENS)
    queries = at(shares, TILE_ROWS * size)
    totals = at(queries, PIECE_TOKENS * group * head_size)
    spare, scale = at(totals, PIECE_TOKENS * group * size), splat(LOG2_E / math.sqrt(head_size))

    for unit in range(first, last):
        kv_head, piece = unit // piece_count[0], at(pieces, unit % piece_count[0] * PIECE_FIELDS)
        row, count, only_span = piece[ROW], piece[COUNT] * group, piece[SPAN]
        position, own_keys, own_values = (
            positions[row],
            at(keys, kv_head * head_stride),
            at(values, kv_head * head_stride),
        )
        tail_keys = at(tail, kv_head * 2 * PAGE_TOKENS * head_size)
        tail_values = at(tail_keys, PAGE_TOKENS * head_size)
        of_keys = (score, own_keys, own_values, page_stride), (score_tail, tail_keys, tail_values, tail_page_stride)
        of_values = (mix, own_values, own_keys, page_stride), (mix_tail, tail_values, tail_keys, tail_page_stride)
        for query in range(count):
            source = at(qkv, (row + query // group) * qkv_stride + (kv_head * group + query % group) * head_size)
            for i in range(0, head_size, LANES):
                store(queries, query * head_size + i, load(source, i) * scale)
            _begin(at(totals, query * size), head_size, sinks, kv_head * group + query % group)

        first_span = max(only_span, _first_visible(position, window) // SPAN_TOKENS)
        last_span = only_span if only_span >= 0 else (position + piece[COUNT] - 1) // SPAN_TOKENS
        for span in range(first_span, last_span + 1):
            start = span * SPAN_TOKENS
            for query in range(0, count, TILE_ROWS):
                rows = min(TILE_ROWS, count - query)
                length = min(SPAN_TOKENS, position + (query + rows - 1) // group + 1 - start)
                begin = max(0, _first_visible(position + query // group, window) - start)
                if length <= begin:
                    continue
                tile = piece, page_table, span, begin, length, rows, head_size, spare
                _multiply(of_keys[0], of_keys[1], tile, at(queries, query * head_size), scores)
                for r in range(rows):
                    own = position + (query + r) // group
                    seen, sums = _first_visible(own, window) - start, at(shares, r * size + head_size)
                    _weigh(at(scores, r * SPAN_TOKENS), seen, own + 1 - start, begin, length, sums)
                _multiply(of_values[0], of_values[1], tile, scores, shares)
                for r in range(rows):
                    own_row, share = row + (query + r) // group, at(shares, r * size)
                    if only_span < 0:  # the share of a span that a query cannot see is all zeros, and changes nothing
                        _fold(at(totals, (query + r) * size), share, head_size)
                    else:
                        kept = last_shares[own_row] + span - positions[own_row] // SPAN_TOKENS
                        target = at(kept_shares, (kept * heads + kv_head * group + (query + r) % group) * size)
                        for i in range(0, size, LANES):
                            store(target, i, load(share, i))

        if only_span < 0:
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
