"""Paged attention with split-KV.

Positions are cut into *splits* at fixed multiples. A query's softmax over one split gives a *partial*, and the partials
are merged in order. Prefill merges as it goes. A short chunk gives its splits to different threads and merges them
afterwards, with the same arithmetic. Tokens before a sliding window weigh zero, so skipping them changes no bit.

A split's tokens may lie in the pages and in the tail. Each part has its own reader, and all share one softmax.

Sparse attention skips the pages in which a tile has chosen no token, since those weigh zero too. Latent attention has
only keys, so it first transposes a split's into the layout of values.

A partial is `value_size` weighted values, 16 lanes that add up to the weights' sum, and 16 copies of the top score.
"""

import math

from warmslot.kernels.cpu.attention.kv_blobs import transpose
from warmslot.kernels.cpu.attention.kv_readers import SPLIT_PAGES, SPLIT_TOKENS, TILE_ROWS, reader_scratch_floats
from warmslot.kernels.cpu.attention.selection import WORD_TOKENS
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
    keep_flagged,
    load,
    max_lanes,
    maximum,
    row_at,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.rows import copy_floats, fill_floats
from warmslot.kernels.cpu.runtime.kernel import Floats, Heads, Ints, Kernel, Longs, Rows, Words, Work
from warmslot.kernels.cpu.runtime.native import call_address
from warmslot.kernels.paging import PAGE_TOKENS

PIECE_TOKENS = 16
PIECE_FIELDS = 10
SPLIT, ROW, COUNT, TABLES, STARTS, TWO_WAY_END = 0, 1, 2, 3, 6, 9
"""A piece of work has its split, its first row and its number of rows. Its sequence has three parts, which lie in the
tail, the pages and the tail again. The piece says where each part's page table starts, and then each one's first token.

A prefill piece covers every split, and has -1 there. The others leave their partials in `kept_partials`, and have no
two-way attention.
"""

NO_SCORE = -1e30
ALL_PAGES = -1


def partial_floats(value_size: int) -> int:
    return value_size + 2 * LANES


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
def _begin(total: Floats, value_size: int, sinks: Floats, head: int) -> None:
    """Starts a total. An attention sink is a partial with one weight and no value."""
    fill_floats(total, value_size + LANES, 0)
    store(total, value_size + LANES, splat(sinks[head] * LOG2_E if is_given(sinks) else NO_SCORE))
    if is_given(sinks):
        total[value_size] = 1


@helper
def _merge(total: Floats, partial: Floats, value_size: int) -> None:
    old, new = load(total, value_size + LANES), load(partial, value_size + LANES)
    top = maximum(old, new)
    kept, added = exp2(old - top), exp2(new - top)
    for i in range(0, value_size + LANES, LANES):
        store(total, i, fma(load(total, i), kept, load(partial, i) * added))
    store(total, value_size + LANES, top)


@helper
def _finish(total: Floats, value_size: int, out: Floats) -> None:
    scale = splat(1) / splat(sum_lanes(load(total, value_size)))
    for i in range(0, value_size, LANES):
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
    (piece, page_table, split, begin, length, wanted, rows, kv_head, head_size, scratch), adds = tile, 0
    for part in range(3):
        first = max(begin, piece[STARTS + part] - split * SPLIT_TOKENS)
        end = min(length, piece[STARTS + part + 1] - split * SPLIT_TOKENS) if part < 2 else length
        while first < end:
            stop = end if wanted == ALL_PAGES else min(end, first - first % PAGE_TOKENS + PAGE_TOKENS)
            if wanted >> first // PAGE_TOKENS & 1:
                reader, own, other = in_pages if part == 1 else in_tail
                pages = at(page_table, piece[TABLES + part] + split * SPLIT_PAGES)
                source = head_at(own, 0, kv_head), head_at(other, 0, kv_head), own[1], pages, first, stop
                call_address(reader, (*source, rows, head_size, a, out, adds, scratch))
                adds = 1
            first = stop


@helper
def _chosen_pages(words: Ints, stride: int, rows: int, length: int) -> int:
    """Returns a bit for each page of a split in which some of these rows has chosen a token."""
    wanted = 0
    for row in range(rows):
        for word in range((length + WORD_TOKENS - 1) // WORD_TOKENS):
            wanted |= (words[row * stride + word] != 0) << word * WORD_TOKENS // PAGE_TOKENS
    return wanted


@helper
def _hide_unchosen(scores: Floats, words: Ints, length: int) -> None:
    for i in range(0, length, LANES):
        store(scores, i, keep_flagged(load(scores, i), words[i // WORD_TOKENS] >> i % WORD_TOKENS, -math.inf))


@helper
def _add_relative(scores: Floats, first: int, end: int, own: int, vector: Floats, size: int, distances: Rows) -> None:
    """`own` is the query's place in the split. A row of `distances` runs backwards, between vectors of zeros."""
    extent = distances[1] - 2 * LANES
    first = max(first, own + 1 - extent)
    for i in range(first - first % LANES, min(end, own + 1), LANES):
        total = load(scores, i)
        for channel in range(size):
            total = fma(splat(vector[channel]), load(row_at(distances, channel), LANES + extent - 1 - own + i), total)
        store(scores, i, total)


@helper
def _transpose_values(keys: Heads, pages: Ints, length: int, head_size: int, value_size: int, out: Words) -> None:
    for page in range((length + PAGE_TOKENS - 1) // PAGE_TOKENS):
        source = at(head_at(keys, pages[page], 0), (head_size - value_size) * PAGE_TOKENS)
        transpose(source, PAGE_TOKENS, value_size, PAGE_TOKENS, at(out, page * PAGE_TOKENS * value_size), value_size)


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
    value_size: int,
    window: int,
    reach: int,
    sinks: Rows,
    chosen: Ints,
    chosen_stride: int,
    relative: Rows,
    relative_size: int,
    distances: Rows,
    transposed: Words,
    pages_in_order: Ints,
    scratch: Rows,
    kept_partials: Floats,
    out: Rows,
) -> None:
    """Work units are (KV head, piece). A unit's queries are numbered token by token, then head by head."""
    size, own_values = value_size + 2 * LANES, at(transposed, work.thread * SPLIT_TOKENS * value_size)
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
            _begin(
                at(totals, query * size),
                value_size,
                row_at(sinks, row + query // group),
                kv_head * group + query % group,
            )

        first_split = max(only_split, _first_visible(position, window) // SPLIT_TOKENS)
        last_end = _visible_end(position + piece[COUNT] - 1, two_way_end, reach)
        last_split = only_split if only_split >= 0 else (last_end - 1) // SPLIT_TOKENS
        for split in range(first_split, last_split + 1):
            start = split * SPLIT_TOKENS
            if is_given(transposed):
                pages = at(page_table, piece[TABLES + 1] + split * SPLIT_PAGES)
                _transpose_values(keys, pages, min(SPLIT_TOKENS, last_end - start), head_size, value_size, own_values)
            for query in range(0, count, TILE_ROWS):
                rows = min(TILE_ROWS, count - query)
                latest = position + (query + rows - 1) // group
                length = min(SPLIT_TOKENS, _visible_end(latest, two_way_end, reach) - start)
                begin = max(0, _first_visible(position + query // group, window) - start)
                if length <= begin:
                    continue
                wanted, words = ALL_PAGES, at(chosen, row * chosen_stride + start // WORD_TOKENS)
                if is_given(chosen):
                    tokens = latest - position + 1 - query // group
                    wanted = _chosen_pages(at(words, query // group * chosen_stride), chosen_stride, tokens, length)
                    if not wanted and only_split < 0:
                        continue
                    fill_floats(partials, rows * size, 0)
                tile = piece, page_table, split, begin, length, wanted, rows, kv_head, head_size, spare
                own_queries = at(queries, query * head_size)
                _multiply((score, keys, values), (score_tail, tail_keys, tail_values), tile, own_queries, scores)
                for r in range(rows):
                    (token, head), own_scores = divmod(query + r, group), at(scores, r * SPLIT_TOKENS)
                    own = position + token
                    seen, sums = _first_visible(own, window) - start, at(partials, r * size + value_size)
                    end = _visible_end(own, two_way_end, reach) - start
                    if is_given(chosen):
                        _hide_unchosen(own_scores, at(words, token * chosen_stride), length)
                    if relative_size:
                        vector = at(row_at(relative, row + token), (kv_head * group + head) * relative_size)
                        _add_relative(own_scores, begin, length, own - start, vector, relative_size, distances)
                    _weigh(own_scores, seen, end, begin, length, sums)
                if is_given(transposed):
                    values_at = own_values, own_values, PAGE_TOKENS * value_size, pages_in_order, begin, length
                    call_address(mix, (*values_at, rows, value_size, scores, partials, 0, spare))
                else:
                    _multiply((mix, values, keys), (mix_tail, tail_values, tail_keys), tile, scores, partials)
                for r in range(rows):
                    own_row, partial = row + (query + r) // group, at(partials, r * size)
                    if only_split < 0:  # a split that the query cannot see gives zeros, which change nothing
                        _merge(at(totals, (query + r) * size), partial, value_size)
                    else:
                        kept = last_partials[own_row] + split - positions[own_row] // SPLIT_TOKENS
                        target = at(kept_partials, (kept * heads + kv_head * group + (query + r) % group) * size)
                        copy_floats(partial, target, size)

        if only_split < 0:
            for query in range(count):
                target = at(row_at(out, row + query // group), (kv_head * group + query % group) * value_size)
                _finish(at(totals, query * size), value_size, target)


@Kernel
def merge_kept_partials(
    work: Work,
    last_partials: Ints,
    positions: Ints,
    heads: int,
    value_size: int,
    window: int,
    sinks: Rows,
    scratch: Rows,
    kept_partials: Floats,
    out: Rows,
) -> None:
    """Work units are rows. A row of prefill has -1 for its last partial, and is skipped."""
    size, total = value_size + 2 * LANES, row_at(scratch, work.thread)
    for row in range(work.first, work.last):
        if last_partials[row] < 0:
            continue
        splits = positions[row] // SPLIT_TOKENS - _first_visible(positions[row], window) // SPLIT_TOKENS + 1
        for head in range(heads):
            _begin(total, value_size, row_at(sinks, row), head)
            for kept in range(last_partials[row] + 1 - splits, last_partials[row] + 1):
                _merge(total, at(kept_partials, (kept * heads + head) * size), value_size)
            _finish(total, value_size, at(row_at(out, row), head * value_size))
