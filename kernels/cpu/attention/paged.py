"""Paged attention with split-KV.

Positions are cut into *splits* at fixed multiples. A query's softmax over one split gives a *partial*, and the partials
are merged in order. Prefill merges as it goes. A short chunk gives its splits to different threads and merges them
afterwards, with the same arithmetic. Tokens before a sliding window weigh zero, so skipping them changes no bit.

A split's tokens may lie in the pages and in the tail. Each part has its own reader, and all share one softmax.

A partial is `head_size` weighted values, 16 lanes that add up to the weights' sum, and 16 copies of the top score.
"""

import math

from warmslot.kernels.cpu.attention.kv_readers import SPLIT_PAGES, SPLIT_TOKENS, TILE_ROWS, reader_scratch_floats
from warmslot.kernels.cpu.isa.emit import LANES, Value
from warmslot.kernels.cpu.isa.simd import (
    LOG2_E,
    at,
    exp2,
    fma,
    head_at,
    helper,
    is_given,
    keep_between,
    load,
    max_lanes,
    maximum,
    row_at,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.rows import copy_floats, fill_floats
from warmslot.kernels.cpu.runtime.kernel import Floats, Heads, Ints, Kernel, Longs, Rows, Work
from warmslot.kernels.cpu.runtime.native import call_address

PIECE_TOKENS = 16
PIECE_FIELDS = 10
SPLIT, ROW, COUNT, TABLES, STARTS, TWO_WAY_END = 0, 1, 2, 3, 6, 9
"""A piece of work has its split, its first row and its number of rows. Its sequence has three parts, which lie in the
tail, the pages and the tail again. The piece says where each part's page table starts, and then each one's first token.

A prefill piece covers every split, and has -1 there. The others leave their partials in `kept_partials`, and have no
two-way attention.
"""

NO_SCORE = -1e30


def partial_floats(head_size: int) -> int:
    return head_size + 2 * LANES


def scratch_floats(group: int, head_size: int) -> int:
    """Returns one thread's need: a tile's scores and partials, a piece's queries and totals, and a reader's own."""
    size, of_reader = partial_floats(head_size), reader_scratch_floats(head_size)
    return TILE_ROWS * (SPLIT_TOKENS + size) + PIECE_TOKENS * group * (head_size + size) + of_reader


@helper
def _first_visible(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@helper
def _visible_end(position: int, two_way_end: int, reach: int) -> int:
    return max(position + 1, min(two_way_end, position + 1 + reach))


@helper
def _begin(total: Floats, head_size: int, sinks: Floats, head: int) -> None:
    """Starts a total. An attention sink is a partial with one weight and no value."""
    fill_floats(total, head_size + LANES, 0)
    store(total, head_size + LANES, splat(sinks[head] * LOG2_E if is_given(sinks) else NO_SCORE))
    if is_given(sinks):
        total[head_size] = 1


@helper
def _merge(total: Floats, partial: Floats, head_size: int) -> None:
    old, new = load(total, head_size + LANES), load(partial, head_size + LANES)
    top = maximum(old, new)
    kept, added = exp2(old - top), exp2(new - top)
    for i in range(0, head_size + LANES, LANES):
        store(total, i, fma(load(total, i), kept, load(partial, i) * added))
    store(total, head_size + LANES, top)


@helper
def _finish(total: Floats, head_size: int, out: Floats) -> None:
    scale = splat(1) / splat(sum_lanes(load(total, head_size)))
    for i in range(0, head_size, LANES):
        store(out, i, load(total, i) * scale)


@helper
def _weigh(scores: Floats, first: int, end: int, begin: int, length: int, partial_tail: Floats) -> None:
    """Turns scores `first` to `end` - 1 into weights, and the others from `begin` up to `length` into zeros."""
    begin -= begin % LANES
    if first > 0 or end < SPLIT_TOKENS:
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
    store(partial_tail, 0, total)
    store(partial_tail, LANES, top)


@helper
def _multiply(in_pages: Value, in_tail: Value, tile: Value, a: Floats, out: Floats) -> None:
    """Multiplies `a` by one side of a split, part by part. Each source is (reader, its side, the other side)."""
    (piece, page_table, split, begin, length, rows, kv_head, head_size, scratch), adds = tile, 0
    for part in range(3):
        first = max(begin, piece[STARTS + part] - split * SPLIT_TOKENS)
        end = min(length, piece[STARTS + part + 1] - split * SPLIT_TOKENS) if part < 2 else length
        if first < end:
            reader, own, other = in_pages if part == 1 else in_tail
            pages = at(page_table, piece[TABLES + part] + split * SPLIT_PAGES)
            source = head_at(own, 0, kv_head), head_at(other, 0, kv_head), own[1], pages, first, end
            call_address(reader, (*source, rows, head_size, a, out, adds, scratch))
            adds = 1


@Kernel
def attend(
    work: Work,
    pieces: Ints,
    piece_count: Longs,
    positions: Ints,
    last_partials: Ints,
    page_table: Ints,
    qkv: Rows,
    score: int,
    mix: int,
    keys: Heads,
    values: Heads,
    score_tail: int,
    mix_tail: int,
    tail_keys: Heads,
    tail_values: Heads,
    heads: int,
    group: int,
    head_size: int,
    window: int,
    reach: int,
    sinks: Floats,
    scratch: Rows,
    kept_partials: Floats,
    out: Rows,
) -> None:
    """Work units are (KV head, piece). A unit's queries are numbered token by token, then head by head."""
    size = head_size + 2 * LANES
    scores = row_at(scratch, work.thread)
    partials = at(scores, TILE_ROWS * SPLIT_TOKENS)
    queries = at(partials, TILE_ROWS * size)
    totals = at(queries, PIECE_TOKENS * group * head_size)
    spare, scale = at(totals, PIECE_TOKENS * group * size), splat(LOG2_E / math.sqrt(head_size))

    for unit in range(work.first, work.last):
        kv_head, piece = unit // piece_count[0], at(pieces, unit % piece_count[0] * PIECE_FIELDS)
        row, count, only_split = piece[ROW], piece[COUNT] * group, piece[SPLIT]
        position, two_way_end = positions[row], piece[TWO_WAY_END]
        for query in range(count):
            source = at(row_at(qkv, row + query // group), (kv_head * group + query % group) * head_size)
            for i in range(0, head_size, LANES):
                store(queries, query * head_size + i, load(source, i) * scale)
            _begin(at(totals, query * size), head_size, sinks, kv_head * group + query % group)

        first_split = max(only_split, _first_visible(position, window) // SPLIT_TOKENS)
        last_end = _visible_end(position + piece[COUNT] - 1, two_way_end, reach)
        last_split = only_split if only_split >= 0 else (last_end - 1) // SPLIT_TOKENS
        for split in range(first_split, last_split + 1):
            start = split * SPLIT_TOKENS
            for query in range(0, count, TILE_ROWS):
                rows = min(TILE_ROWS, count - query)
                latest = position + (query + rows - 1) // group
                length = min(SPLIT_TOKENS, _visible_end(latest, two_way_end, reach) - start)
                begin = max(0, _first_visible(position + query // group, window) - start)
                if length <= begin:
                    continue
                tile = piece, page_table, split, begin, length, rows, kv_head, head_size, spare
                own_queries = at(queries, query * head_size)
                _multiply((score, keys, values), (score_tail, tail_keys, tail_values), tile, own_queries, scores)
                for r in range(rows):
                    own = position + (query + r) // group
                    seen, sums = _first_visible(own, window) - start, at(partials, r * size + head_size)
                    end = _visible_end(own, two_way_end, reach) - start
                    _weigh(at(scores, r * SPLIT_TOKENS), seen, end, begin, length, sums)
                _multiply((mix, values, keys), (mix_tail, tail_values, tail_keys), tile, scores, partials)
                for r in range(rows):
                    own_row, partial = row + (query + r) // group, at(partials, r * size)
                    if only_split < 0:  # a split that the query cannot see gives zeros, which change nothing
                        _merge(at(totals, (query + r) * size), partial, head_size)
                    else:
                        kept = last_partials[own_row] + split - positions[own_row] // SPLIT_TOKENS
                        target = at(kept_partials, (kept * heads + kv_head * group + (query + r) % group) * size)
                        copy_floats(partial, target, size)

        if only_split < 0:
            for query in range(count):
                target = at(row_at(out, row + query // group), (kv_head * group + query % group) * head_size)
                _finish(at(totals, query * size), head_size, target)


@Kernel
def merge_kept_partials(
    work: Work,
    last_partials: Ints,
    positions: Ints,
    heads: int,
    head_size: int,
    window: int,
    sinks: Floats,
    scratch: Rows,
    kept_partials: Floats,
    out: Rows,
) -> None:
    """Work units are rows. A row of prefill has -1 for its last partial, and is skipped."""
    size, total = head_size + 2 * LANES, row_at(scratch, work.thread)
    for row in range(work.first, work.last):
        if last_partials[row] < 0:
            continue
        splits = positions[row] // SPLIT_TOKENS - _first_visible(positions[row], window) // SPLIT_TOKENS + 1
        for head in range(heads):
            _begin(total, head_size, sinks, head)
            for kept in range(last_partials[row] + 1 - splits, last_partials[row] + 1):
                _merge(total, at(kept_partials, (kept * heads + head) * size), head_size)
            _finish(total, head_size, at(row_at(out, row), head * head_size))
