"""Paged attention on tensor cores.

A warp works on 16 queries: tokens, times the heads that share a KV head. Each query meets its keys in tiles and splits
that lie at fixed positions, and a tile or split that it cannot see changes none of its bits. So it does not matter
which queries share a warp, nor whether the splits are merged in one block (prefill) or by a second kernel (decode).
"""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.attention.tiles import (
    CHAIN_CHANNELS,
    FRAGMENT_BYTES,
    HEAD_CLASSES,
    LATENT_CLASS,
    MASKED,
    NO_STATS,
    HeadClass,
    Keys,
    quad_sum,
    sight,
    tile_functions,
)
from warmslot.kernels.cuda.matmul.activations import (
    LOG2_E,
    ONE,
    ZERO,
    ZEROS,
    Target,
    add_times,
    finite_f16,
    put_2,
    put_4,
    times,
)
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, Kernel, Words, kernel
from warmslot.kernels.cuda.runtime.step_inputs import (
    DECODE,
    ITEM_FIELDS,
    ITEMS_AT,
    LAST_PARTIAL,
    POSITION,
    PREFILL,
    ROW_FIELDS,
    SPLIT_TOKENS,
)
from warmslot.kernels.paging import PAGE_TOKENS

BLOCK_WARPS = 4, 8  # in decode and in prefill
MERGE_BATCH = 8  # the partials whose loads are in flight together


class Queries(NamedTuple):
    data: Floats
    stride: int
    group: int
    scale: float  # the softmax scale, for exponentials of base 2
    reach: int  # as in `ops.Attention`
    heads: int
    biases: Floats = None  # for each row and head, what is added to its score at each distance below `extent`
    extent: int = 0
    chosen: Words = None  # for each row, a bit for each token that it sees
    chosen_stride: int = 0  # 0 if it sees all


class Partials(NamedTuple):
    """The split-KV partials. Each query and split has a weighted sum of values, a peak score and a sum of weights."""

    sums: Floats
    weights: Floats
    sinks: Floats  # a score for each head, merged last like a split without values
    has_sinks: int
    sinks_stride: int  # 0 if all rows have the same
    value_size: int


@device_function
def _merge_factors(peak: Any, mass: Any, split_peak: Any, split_mass: Any) -> Any:
    """Returns the merged peak and mass, and the factors for the sums so far and for the split's sums."""
    both = p.maximum(peak, split_peak)
    old, new = p.exp2(peak - both), p.exp2(split_peak - both)
    return both, p.fma(split_mass, new, p.mul(mass, old)), old, new


@device_function
def _last_factor(peak: Any, mass: Any, partials: Any, row: Any, head: Any, live: Any) -> Any:
    """Returns the factor that turns the merged sums into the result. An absent sink changes no bit."""
    sink = p.load_float(partials.sinks, row * partials.sinks_stride + head, live & (partials.has_sinks != 0))
    sink = p.choose(partials.has_sinks, p.mul(sink, LOG2_E), MASKED)
    _, mass, old, _ = _merge_factors(peak, mass, sink, ONE)
    return p.mul(old, p.reciprocal(mass))


@device_function
def merge_split(totals: Any, sums: Any, count: Any, whole: Any, split: Any) -> Any:
    """Merges a split's `sums` into `totals`, clears them, and returns the softmax statistics of both together."""
    peak, mass, old, new = _merge_factors(whole[0], whole[1], split[0], split[1])
    low_peak, low_mass, low_old, low_new = _merge_factors(whole[2], whole[3], split[2], split[3])
    for i in range(count):
        total, part = totals[i], sums[i]
        totals[i] = (
            p.fma(part[0], new, p.mul(total[0], old)),
            p.fma(part[1], new, p.mul(total[1], old)),
            p.fma(part[2], low_new, p.mul(total[2], low_old)),
            p.fma(part[3], low_new, p.mul(total[3], low_old)),
        )
        sums[i] = ZEROS
    return peak, mass, low_peak, low_mass


@device_function
def _query_place(query: Any, queries: Any) -> Any:
    """Returns the query's token within the chunk, and its head."""
    token = p.quotient(query, queries.group)
    return token, (p.block_index()[0] - token) * queries.group + query


def query_loader(heads: HeadClass) -> Any:
    """Makes the function that loads the warp's channels of the lane's two queries, scaled and as f16."""
    query_size, key_parts, channel_parts = heads.query_size, heads.key_parts, heads.channel_parts

    @device_function
    def load_queries(words: Any, queries: Any, head_size: Any, row: Any, upper: Any, count: Any) -> None:
        first = p.warp_index() // key_parts % channel_parts * query_size
        for lower in range(2):
            token, head = _query_place(upper + 8 * lower, queries)
            at = (row + token) * queries.stride + head * head_size + first + 2 * (p.thread_index() & 3)
            channels = (head_size - first) * (upper + 8 * lower < count)
            for i in range(query_size // 8):
                a, b = p.load_2_floats(queries.data, at + 8 * i, 8 * i < channels)
                words[2 * i + lower] = finite_f16(p.mul(a, queries.scale), p.mul(b, queries.scale))

    return load_queries


def for_kind(heads: HeadClass, kind: int) -> HeadClass:
    """All warps of a decode block share its queries, so that a GPU with room for few tiles still has enough warps."""
    return heads._replace(key_parts=BLOCK_WARPS[DECODE] // heads.channel_parts) if kind == DECODE else heads


def block_queries(heads: HeadClass, kind: int) -> int:
    return 16 * BLOCK_WARPS[kind] // heads.warps


def item_reader(heads: HeadClass, kind: int) -> Any:
    """Makes the function that reads a block's part of a work item, and finds the keys that its queries see."""
    own_queries, is_prefill = block_queries(heads, kind), kind == PREFILL

    @device_function
    def read_item(work: Any, at: Any, queries: Any, keys: Any) -> Any:
        row, position, table = p.load_int(work, at), p.load_int(work, at + 1), p.load_int(work, at + 2)
        first, count, split = p.load_int(work, at + 3), p.load_int(work, at + 4), p.load_int(work, at + 5)
        first += p.block_index()[2] * own_queries
        earliest = position + p.quotient(first, queries.group)
        count = min(first + own_queries, count)
        latest = position + p.quotient(count - 1, queries.group)
        low = max(earliest - keys.window + 1, split * SPLIT_TOKENS)
        least_end = min(p.load_int(work, at + 6), latest + 1 + queries.reach) if is_prefill else 0
        end = max(latest + 1, least_end) if is_prefill else min(latest + 1, (split + 1) * SPLIT_TOKENS)
        return row, position, table, first, count, earliest, latest, low, end * (first < count), least_end

    return read_item


def adjuster(heads: HeadClass, kind: int) -> Any:
    """Makes the function that adds relative biases to a tile's scores, and hides the tokens that were not chosen."""
    own_queries, count, warps = block_queries(heads, kind), heads.tile_keys // 8, heads.warps

    @device_function
    def adjust(scores: Any, place: Any) -> None:
        work, at, start, queries = place
        row, position = p.load_int(work, at), p.load_int(work, at + 1)
        upper = upper_query(p.load_int(work, at + 3) + p.block_index()[2] * own_queries, warps)
        key = start + 2 * (p.thread_index() & 3)
        for lower in range(2):
            token, head = _query_place(upper + 8 * lower, queries)
            live, word = upper + 8 * lower < p.load_int(work, at + 4), np.int64(-1)
            for i in range(count):
                a, b, c, d = scores[i]
                first, second = (c, d) if lower else (a, b)
                if queries.extent:
                    age, own = position + token - key - 8 * i, ((row + token) * queries.heads + head) * queries.extent
                    first = first + p.load_float(queries.biases, own + age, live & (age >= 0) & (age < queries.extent))
                    second = second + p.load_float(
                        queries.biases, own + age - 1, live & (age > 0) & (age <= queries.extent)
                    )
                if queries.chosen_stride:
                    if i % 4 == 0:
                        word = np.int64(
                            p.load_word(
                                queries.chosen, (row + token) * queries.chosen_stride + (start >> 5) + i // 4, live
                            )
                        )
                    bits = word >> (key + 8 * i & 31)
                    first, second = p.choose(bits & 1, first, MASKED), p.choose(bits & 2, second, MASKED)
                scores[i] = (a, b, first, second) if lower else (first, second, c, d)

    return adjust


def finisher(heads: HeadClass, kind: int) -> Any:
    """Makes the function that writes a warp's results: the output in prefill, and partials in decode."""
    results, warps, is_prefill = heads.value_size // 8, heads.warps, kind == PREFILL

    @device_function
    def finish(sums: Any, stats: Any, item: Any, queries: Any, keys: Any, partials: Any, out: Any) -> None:
        row, upper, count, partial, splits = item
        first, lane = p.opaque(p.warp_index() % warps * results * 8), p.opaque(p.thread_index()) & 31
        for lower in range(2):
            token, head = _query_place(p.opaque(upper + 8 * lower), queries)
            live, column = upper + 8 * lower < count, first + 2 * (lane & 3)
            if is_prefill:
                factor = _last_factor(stats[2 * lower], stats[2 * lower + 1], partials, row + token, head, live)
                for i in range(results):
                    a, b = p.mul(sums[i][2 * lower], factor), p.mul(sums[i][2 * lower + 1], factor)
                    at = head * partials.value_size + column + 8 * i
                    put_2(out, row + token, at, a, b, live & (first + 8 * i < partials.value_size))
            else:
                place = (partial + token * splits) * keys.kv_heads * queries.group + head
                weights = stats[2 * lower], quad_sum(stats[2 * lower + 1])
                p.store_2_floats(partials.weights, 2 * place, weights, live & (column == 0))
                for i in range(results):
                    at, pair = (
                        place * partials.value_size + column + 8 * i,
                        (sums[i][2 * lower], sums[i][2 * lower + 1]),
                    )
                    p.store_2_floats(partials.sums, at, pair, live & (first + 8 * i < partials.value_size))

    return finish


@device_function
def own_items(work: Any, kind: Any) -> Any:
    """Returns where the block's first work item lies, and where those of its kind end."""
    first = p.load_int(work, ITEMS_AT) + (kind == PREFILL) * p.load_int(work, DECODE) * ITEM_FIELDS
    return np.int32(first + p.block_index()[1] * ITEM_FIELDS), np.int32(first + p.load_int(work, kind) * ITEM_FIELDS)


@device_function
def upper_query(first: Any, warps: Any) -> Any:
    """Returns the first of the lane's two queries, in a block where so many warps share each 16."""
    return first + p.warp_index() // warps * 16 + (p.thread_index() >> 2 & 7)


@device_function
def _page_of(work: Any, table: Any, position: Any, end: Any) -> Any:
    index: Any = np.int32(table + np.int32(min(position, end - 1)) // PAGE_TOKENS)
    return p.load_int(work, index)


def _total_keeper(results: int, stored: int) -> tuple[Any, Any, Any]:
    """Makes the functions that clear, add to and return a warp's totals, of which `stored` lie in shared memory."""
    held = results - stored

    @device_function
    def place(address: Any, index: Any) -> Any:
        return address + 16 * p.thread_index() + index * BLOCK_WARPS[PREFILL] * FRAGMENT_BYTES

    @device_function
    def clear(address: Any) -> None:
        for i in range(stored):
            p.share_4_floats(place(address, i), ZEROS)

    @device_function
    def merge(totals: Any, address: Any, sums: Any, whole: Any, split: Any) -> Any:
        for i in range(stored):
            totals[held + i] = p.shared_4_floats(place(address, i))
        whole = merge_split(totals, sums, results, whole, split)
        for i in range(stored):
            p.share_4_floats(place(address, i), totals[held + i])
        return whole

    @device_function
    def take(sums: Any, totals: Any, address: Any) -> None:
        for i in range(results):
            sums[i] = totals[i] if i < held else p.shared_4_floats(place(address, i - held))

    return clear, merge, take


def _stored_totals(heads: HeadClass, kind: int) -> int:
    """Counts the fragments of a warp's totals that lie in shared memory. Seven leave room for a tile in 64 KB."""
    return 7 if kind == PREFILL and heads.value_size == CHAIN_CHANNELS else 0


def _kernel(heads: HeadClass, kind: int, is_adjusted: bool) -> Kernel:
    threads, tile_keys, buffer_bytes, warps = 32 * BLOCK_WARPS[kind], heads.tile_keys, heads.buffer_bytes, heads.warps
    query_words, results, is_prefill = heads.query_size // 4, heads.value_size // 8, kind == PREFILL
    load_queries, read_item, finish = query_loader(heads), item_reader(heads, kind), finisher(heads, kind)
    copy_tile, attend_tile = tile_functions(heads, threads, adjuster(heads, kind) if is_adjusted else None)
    clear_totals, add_to_totals, take_totals = _total_keeper(results, _stored_totals(heads, kind))
    totals_bytes = _stored_totals(heads, kind) * FRAGMENT_BYTES

    @device_function
    def attend_item(
        work: Any, at: Any, shared: Any, copies_ahead: Any, queries: Any, keys: Any, partials: Any, out: Any
    ) -> None:
        """What the loop keeps is narrowed to 32 bits or read again after it, because registers would spill."""
        row, position, table, first, count, earliest, latest, low, end, least_end = read_item(work, at, queries, keys)
        if low >= end:
            return
        start, lead = np.int32(low & -tile_keys), copies_ahead * tile_keys
        listed, visible = np.int32(table), (np.int32(low), np.int32(end))
        if copies_ahead:
            copy_tile(
                shared,
                keys,
                _page_of(work, listed, start, visible[1]),
                start,
                visible[0],
                visible[1],
                partials.value_size,
            )
        next_page = _page_of(work, listed, start + lead, visible[1])

        words, upper = registers(query_words, np.uint32(0)), upper_query(first, warps)
        load_queries(words, queries, keys.head_size, row, upper, count)
        seen = keys.window, queries.reach
        upper_age, upper_window = sight(position + p.quotient(upper, queries.group), least_end, 0, *seen)
        lower_age, lower_window = sight(position + p.quotient(upper + 8, queries.group), least_end, 0, *seen)
        last_whole, last_faded = np.int32(earliest + 1 - tile_keys), np.int32(latest - keys.window)
        is_busy, buffer = warps > 1 or first + p.warp_index() * 16 < count, np.int32(0)
        sums, totals = registers(results, ZEROS), registers(results, ZEROS)
        stats, whole, stored = NO_STATS, NO_STATS, shared + (1 + copies_ahead) * buffer_bytes
        clear_totals(stored)
        while start < visible[1]:
            following, other = np.int32(start + tile_keys), np.int32(copies_ahead * buffer_bytes - buffer)
            p.await_copies()
            p.sync_block()
            if np.int32(start + lead) < visible[1]:
                copy_tile(shared + other, keys, next_page, start + lead, visible[0], visible[1], partials.value_size)
                next_page = _page_of(work, listed, following + lead, visible[1])
            if not copies_ahead:
                p.await_copies()
                p.sync_block()
            if is_busy:
                sights = (np.int32(upper_age - start), upper_window), (np.int32(lower_age - start), lower_window)
                needs_mask = start > last_whole or start <= last_faded
                stats = attend_tile(sums, stats, words, shared + buffer, needs_mask, sights, (work, at, start, queries))
                if is_prefill:
                    # Before sm_90, shuffles behind the next branch become calls, around which registers spill.
                    so_far = stats[0], quad_sum(stats[1]), stats[2], quad_sum(stats[3])
                    if following & (SPLIT_TOKENS - 1) == 0 or following >= visible[1]:
                        whole, stats = add_to_totals(totals, stored, sums, whole, so_far), NO_STATS
            start, buffer = following, other
        if is_busy:
            if is_prefill:
                take_totals(sums, totals, stored)
            row, _, _, first, count = read_item(work, at, queries, keys)[:5]
            item = row, upper_query(first, warps), count, p.load_int(work, at + 6), p.load_int(work, at + 7)
            finish(sums, whole if is_prefill else stats, item, queries, keys, partials, out)
        p.sync_block()

    name = f"{heads.size} {'prefill' if is_prefill else 'decode'}" + " adjusted" * is_adjusted

    @kernel(threads, lockstep=True, variant=name, shared_bytes=buffer_bytes + BLOCK_WARPS[kind] * totals_bytes)
    def attend(
        work: Ints, workers: int, buffers: int, queries: Queries, keys: Keys, partials: Partials, out: Target
    ) -> None:
        """The grid is KV heads, workers that share the work items, and parts of an item. `buffers` is 1 or 2."""
        p.follow_previous_kernel()
        (at, end), shared = own_items(work, kind), shared_start()
        while at < end:
            attend_item(work, np.int64(at), shared, buffers > 1, queries, keys, partials, out)
            at = np.int32(at + workers * ITEM_FIELDS)

    return attend


ADJUSTED_CLASSES = HEAD_CLASSES[:-1]
KERNELS = {
    (heads, kind, is_adjusted): _kernel(for_kind(heads, kind), kind, is_adjusted)
    for is_adjusted, classes in ((False, (*HEAD_CLASSES, LATENT_CLASS)), (True, ADJUSTED_CLASSES))
    for heads in classes
    for kind in (DECODE, PREFILL)
}


@kernel(HEAD_CLASSES[-1].size // 4, lockstep=True)
def merge_partials(rows: Ints, partials: Partials, heads: int, window: int, out: Target) -> None:
    p.follow_previous_kernel()
    head_size = partials.value_size
    (row, head, _), column = p.block_index(), 4 * p.thread_index()
    own, position = p.load_int(rows, row * ROW_FIELDS + LAST_PARTIAL), p.load_int(rows, row * ROW_FIELDS + POSITION)
    if own < 0:
        return
    split, last = max(position - window + 1, 0) // SPLIT_TOKENS, position // SPLIT_TOKENS
    total, peak, mass, live = ZEROS, NO_STATS[0], ZERO, column < head_size
    sums, weights = registers(MERGE_BATCH, ZEROS), registers(MERGE_BATCH, (ZERO, ZERO))
    while split <= last:
        for i in range(MERGE_BATCH):
            place = (own - last + split + i) * heads + head
            weights[i] = p.load_2_floats(partials.weights, 2 * place, split + i <= last)
            sums[i] = p.load_4_floats(partials.sums, place * head_size + column, live & (split + i <= last))
        for i in range(MERGE_BATCH):
            if split + i <= last:
                peak, mass, old, new = _merge_factors(peak, mass, weights[i][0], weights[i][1])
                total = add_times(times(total, old), sums[i], new)
        split += MERGE_BATCH
    put_4(out, row, head * head_size + column, times(total, _last_factor(peak, mass, partials, row, head, True)), live)
