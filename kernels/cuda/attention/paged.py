"""Paged attention on tensor cores.

A warp has 16 queries: tokens, times the heads that share a KV head. Each query meets its keys in tiles and splits that
lie at fixed positions, and a tile or split that it cannot see changes none of its bits. So it does not matter which
queries share a warp, nor whether the splits are merged in the same block (prefill) or by a second kernel (decode).
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.attention.tiles import (
    HEAD_CLASSES,
    MASKED,
    NO_STATS,
    HeadClass,
    Keys,
    quad_sum,
    query_word,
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
    put_2,
    put_4,
    times,
)
from warmslot.kernels.cuda.rows import threads_for
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, Kernel, kernel
from warmslot.kernels.cuda.runtime.step_inputs import (
    DECODE,
    ITEM_FIELDS,
    ITEM_QUERIES,
    LAST_PARTIAL,
    POSITION,
    PREFILL,
    ROW_FIELDS,
    SPLIT_TOKENS,
)
from warmslot.kernels.paging import PAGE_TOKENS

MOST_RESIDENT = 8  # the warps of 255 registers that fit on a multiprocessor
MERGE_BATCH = 8  # the partials whose loads are in flight together


class Queries(NamedTuple):
    data: Floats
    stride: int
    group: int
    scale: float  # the softmax scale, for exponentials of base 2
    is_two_way: int


class Partials(NamedTuple):
    """The split-KV partials. Each query and split has a weighted sum of values, a peak score and a sum of weights."""

    sums: Floats
    weights: Floats
    sinks: Floats  # a score for each head, merged last like a split without values
    has_sinks: int


@device_function
def _merge_factors(peak: Any, mass: Any, split_peak: Any, split_mass: Any) -> Any:
    """Returns the merged peak and mass, and the factors for the sums so far and for the split's sums."""
    both = p.maximum(peak, split_peak)
    old, new = p.exp2(peak - both), p.exp2(split_peak - both)
    return both, p.fma(split_mass, new, p.mul(mass, old)), old, new


@device_function
def _last_factor(peak: Any, mass: Any, partials: Any, head: Any) -> Any:
    """Returns the factor that turns the merged sums into the result. An absent sink changes no bit."""
    sink = p.choose(partials.has_sinks, p.mul(p.load_float(partials.sinks, head, partials.has_sinks), LOG2_E), MASKED)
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


@device_function
def _locate_query(query: Any, queries: Any, head_size: Any, row: Any, count: Any) -> Any:
    token, head = _query_place(query, queries)
    at = (row + token) * queries.stride + head * head_size + 2 * (p.thread_index() & 3)
    return queries.data, at, head_size * (query < count), queries.scale


@device_function
def load_queries(words: Any, steps: Any, queries: Any, head_size: Any, row: Any, upper: Any, count: Any) -> Any:
    """Loads the first channels of the lane's two queries, and returns them with the places of both queries."""
    both = (
        _locate_query(upper, queries, head_size, row, count),
        _locate_query(upper + 8, queries, head_size, row, count),
    )
    for lower in range(2):
        for i in range(2 * steps):
            words[2 * i + lower] = query_word(both[lower], 8 * i)
    return words, both


def sliced(heads: HeadClass, kind: int) -> HeadClass:
    """Gives the decode kernel longer slices of each value. It keeps no totals, so it has the registers for them."""
    return heads._replace(value_size=min(heads.size, 128)) if kind == DECODE else heads


def block_threads(heads: HeadClass, kind: int) -> int:
    """Counts a warp for each 16 queries. A thread copies 8 channels, so a wide head adds a warp that only copies."""
    return max(2 * ITEM_QUERIES[kind], heads.size // 8)


def item_reader(kind: int) -> Any:
    """Makes the function that reads a work item, with its queries' first and last position and the keys they see."""
    item_queries, is_prefill = ITEM_QUERIES[kind], kind == PREFILL

    @device_function
    def read_item(work: Any, at: Any, queries: Any, keys: Any) -> Any:
        row, position, table = p.load_int(work, at), p.load_int(work, at + 1), p.load_int(work, at + 2)
        first, count, split = p.load_int(work, at + 3), p.load_int(work, at + 4), p.load_int(work, at + 5)
        earliest = position + p.quotient(first, queries.group)
        count = min(first + item_queries, count)
        latest = position + p.quotient(count - 1, queries.group)
        low = max(earliest - keys.window + 1, split * SPLIT_TOKENS)
        least_end = p.load_int(work, at + 6) * queries.is_two_way if is_prefill else 0
        end = max(latest + 1, least_end) if is_prefill else min(latest + 1, (split + 1) * SPLIT_TOKENS)
        return row, position, table, first, count, earliest, latest, low, end, least_end

    return read_item


def finisher(heads: HeadClass, kind: int) -> Any:
    """Makes the function that writes a warp's results: the output in prefill, and partials in decode."""
    results, is_prefill = heads.value_size // 8, kind == PREFILL

    @device_function
    def finish(sums: Any, stats: Any, item: Any, queries: Any, keys: Any, partials: Any, out: Any) -> None:
        row, upper, count, partial, splits = item
        first, lane = p.block_index()[2] * results * 8, p.thread_index() & 31
        for lower in range(2):
            token, head = _query_place(p.opaque(upper + 8 * lower), queries)
            live, column = upper + 8 * lower < count, first + 2 * (lane & 3)
            if is_prefill:
                factor = _last_factor(stats[2 * lower], stats[2 * lower + 1], partials, head)
                for i in range(results):
                    a, b = p.mul(sums[i][2 * lower], factor), p.mul(sums[i][2 * lower + 1], factor)
                    at = head * keys.head_size + column + 8 * i
                    put_2(out, row + token, at, a, b, live & (first + 8 * i < keys.head_size))
            else:
                place = (partial + token * splits) * keys.kv_heads * queries.group + head
                weights = stats[2 * lower], quad_sum(stats[2 * lower + 1])
                p.store_2_floats(partials.weights, 2 * place, weights, live & (column == 0))
                for i in range(results):
                    at, pair = place * keys.head_size + column + 8 * i, (sums[i][2 * lower], sums[i][2 * lower + 1])
                    p.store_2_floats(partials.sums, at, pair, live & (first + 8 * i < keys.head_size))

    return finish


def _kernel(heads: HeadClass, kind: int) -> Kernel:
    threads, tile_keys, buffer_bytes = block_threads(heads, kind), heads.tile_keys, heads.buffer_bytes
    steps, results, is_prefill = heads.held_steps, heads.value_size // 8, kind == PREFILL
    query_words, read_item, finish = 4 * steps, item_reader(kind), finisher(heads, kind)
    copy_tile, attend_tile = tile_functions(heads, threads)

    @device_function
    def attend_item(work: Any, at: Any, shared: Any, queries: Any, keys: Any, partials: Any, out: Any) -> None:
        row, position, table, first, count, earliest, latest, low, end, least_end = read_item(work, at, queries, keys)
        if low >= end:
            return
        start, last_page = low & -tile_keys, table + (end - 1) // PAGE_TOKENS
        copy_tile(shared, keys, p.load_int(work, table + start // PAGE_TOKENS), start, low, end)
        next_page = p.load_int(work, min(table + (start + tile_keys) // PAGE_TOKENS, last_page))

        upper, words = first + p.warp_index() * 16 + (p.thread_index() >> 2 & 7), registers(query_words, np.uint32(0))
        own = load_queries(words, steps, queries, keys.head_size, row, upper, count)
        positions = position + p.quotient(upper, queries.group), position + p.quotient(upper + 8, queries.group)
        is_busy, buffer = first + p.warp_index() * 16 < count, 0
        sums, totals = registers(results, ZEROS), registers(results, ZEROS)
        stats, whole = NO_STATS, NO_STATS
        while start < end:
            following = start + tile_keys
            p.await_copies()
            p.sync_block()
            if following < end:
                copy_tile(shared + buffer_bytes - buffer, keys, next_page, following, low, end)
                next_page = p.load_int(work, min(table + (following + tile_keys) // PAGE_TOKENS, last_page))
            if is_busy:
                needs_mask = following > earliest + 1 or start <= latest - keys.window
                sights = (
                    sight(positions[0], least_end, start, keys.window),
                    sight(positions[1], least_end, start, keys.window),
                )
                stats = attend_tile(sums, stats, own, shared + buffer, needs_mask, sights, keys)
                if is_prefill:
                    # Before sm_90, shuffles behind the next branch become calls, around which registers spill.
                    so_far = stats[0], quad_sum(stats[1]), stats[2], quad_sum(stats[3])
                    if following & (SPLIT_TOKENS - 1) == 0 or following >= end:
                        whole, stats = merge_split(totals, sums, results, whole, so_far), NO_STATS
            start, buffer = following, buffer_bytes - buffer
        item = row, upper, count, p.load_int(work, at + 6), p.load_int(work, at + 7)
        if is_busy:
            finish(totals if is_prefill else sums, whole if is_prefill else stats, item, queries, keys, partials, out)
        p.sync_block()

    name = f"{heads.size} {'prefill' if is_prefill else 'decode'}"

    @kernel(threads, lockstep=True, variant=name, shared_bytes=2 * buffer_bytes)
    def attend(work: Ints, workers: int, queries: Queries, keys: Keys, partials: Partials, out: Target) -> None:
        """The grid is KV heads, workers that share the work items, and slices of a value."""
        p.follow_previous_kernel()
        skipped, shared = p.load_int(work, DECODE) if is_prefill else 0, shared_start()
        item, end, first = skipped + p.block_index()[1], skipped + p.load_int(work, kind), p.load_int(work, 2)
        while item < end:
            attend_item(work, first + item * ITEM_FIELDS, shared, queries, keys, partials, out)
            item += workers

    return attend


KERNELS = {(heads, kind): _kernel(sliced(heads, kind), kind) for heads in HEAD_CLASSES for kind in (DECODE, PREFILL)}


@kernel(HEAD_CLASSES[-1].size // 4, lockstep=True)
def merge_partials(rows: Ints, partials: Partials, heads: int, head_size: int, window: int, out: Target) -> None:
    p.follow_previous_kernel()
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
    put_4(out, row, head * head_size + column, times(total, _last_factor(peak, mass, partials, head)), live)


def head_class(head_size: int) -> HeadClass:
    for heads in HEAD_CLASSES:
        if head_size <= heads.size:
            return heads
    raise ValueError(f"the GPU kernels take heads of at most {HEAD_CLASSES[-1].size} values, not {head_size}")


def queries_of(qkv: torch.Tensor, group: int, head_size: int, is_two_way: bool) -> Queries:
    return Queries(qkv, qkv.shape[1], group, math.log2(math.e) / math.sqrt(head_size), int(is_two_way))


class AttentionKernel(NamedTuple):
    """One variant of the attention kernel, with what its launch needs."""

    kernel: Kernel
    value_size: int  # the channels of each value that one block computes
    kind: int
    more: Mapping[str, Any]  # the further arguments of a kernel for quantised KV

    def launch(self, items: int, keys: Keys, **arguments: Any) -> None:
        """Launches no more decode blocks than fit on the GPU at once, so that a graph serves any context length."""
        slices = -(-keys.head_size // self.value_size)
        fitting = device.shared_bytes_per_block() // self.kernel.shared_bytes
        resident = device.multiprocessors() * min(fitting, MOST_RESIDENT)
        workers = items if self.kind == PREFILL else min(items, max(1, resident // (keys.kv_heads * slices)))
        self.kernel.launch((keys.kv_heads, workers, slices), workers=workers, keys=keys, **arguments, **self.more)


def f16_kernel(head_size: int, kind: int) -> AttentionKernel:
    heads = head_class(head_size)
    return AttentionKernel(KERNELS[heads, kind], sliced(heads, kind).value_size, kind, {})


def merge(count: int, rows: torch.Tensor, partials: Partials, heads: int, keys: Keys, out: Target) -> None:
    sizes = {"heads": heads, "head_size": keys.head_size, "window": keys.window}
    merge_partials.launch((count, heads), threads_for(keys.head_size), rows=rows, partials=partials, out=out, **sizes)
