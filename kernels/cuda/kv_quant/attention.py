"""Attention over quantised pages and their exact tail, with the tiles, splits and sums of `attention/paged.py`.

A tile that some of a block's queries see in its page and others in the tail is visited twice, and each visit is masked
for the other queries. That changes none of their bits.
"""

from functools import cache
from typing import Any

import numpy as np

from warmslot.kernels.cuda.attention.launching import AttentionKernel
from warmslot.kernels.cuda.attention.paged import (
    BLOCK_WARPS,
    Partials,
    Queries,
    adjuster,
    finisher,
    for_kind,
    item_reader,
    merge_split,
    own_items,
    query_loader,
    upper_query,
)
from warmslot.kernels.cuda.attention.tiles import (
    HEAD_CLASSES,
    NO_STATS,
    HeadClass,
    Keys,
    quad_sum,
    sight,
    tile_functions,
)
from warmslot.kernels.cuda.kv_quant.pool import Pages, Side
from warmslot.kernels.cuda.kv_quant.tail_table import Tail, tail_page, tail_start
from warmslot.kernels.cuda.kv_quant.tiles import reader
from warmslot.kernels.cuda.matmul.activations import ZEROS, Target
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Ints, kernel
from warmslot.kernels.cuda.runtime.step_inputs import DECODE, ITEM_FIELDS, PREFILL, SPLIT_TOKENS
from warmslot.kernels.kv_format import FloatType, KvType
from warmslot.kernels.paging import PAGE_TOKENS

PREFILL_VALUE_SIZE = 64
"""The channels of each value that a warp has in prefill. More would leave no registers for unpacking."""


@device_function
def _listed(work: Any, table: Any, start: Any, end: Any) -> Any:
    """Returns a tile's page and the two pages of its group, each clamped to the sequence's last page."""
    index, last = start // PAGE_TOKENS, (end - 1) // PAGE_TOKENS
    own, first, second = min(index, last), min(index | 1, last), min((index | 1) + 1, last)
    return p.load_int(work, table + own), p.load_int(work, table + first), p.load_int(work, table + second)


@device_function
def _in_visit(seen: Any, tail: Any, position: Any, start: Any, is_paged: Any) -> Any:
    """Narrows a query's `sight` to no keys if it sees the tile in the other visit."""
    sees_page = (start >= tail.first_tokens) & (start < position - tail.tokens & -tail.grain)
    return seen[0], seen[1] * (sees_page == is_paged)


@cache
def variant(
    whole: HeadClass,
    kind: int,
    key_type: KvType,
    value_type: KvType,
    tail_type: FloatType | None,
    is_adjusted: bool,
) -> AttentionKernel:
    is_prefill, has_tail = kind == PREFILL, tail_type is not None
    heads = whole._replace(key_parts=whole.query_size // PREFILL_VALUE_SIZE) if is_prefill else for_kind(whole, kind)
    tile_keys, threads, warps = heads.tile_keys, 32 * BLOCK_WARPS[kind], heads.warps
    query_words, results = heads.query_size // 4, heads.value_size // 8
    load_queries, read_item, finish = query_loader(heads), item_reader(heads, kind), finisher(heads, kind)
    copy_tile, attend_tile = tile_functions(heads, threads, adjuster(heads, kind) if is_adjusted else None)
    key_bytes, prefetch_keys, fetch_keys, unpack_keys = reader(key_type, whole, True, threads)
    value_bytes, prefetch_values, fetch_values, unpack_values = reader(value_type, whole, False, threads)
    convert_keys, convert_values = (reader(tail_type or "f16", whole, each, threads).unpack for each in (True, False))
    values_at, raw_keys_at = heads.buffer_bytes // 2, heads.buffer_bytes
    raw_values_at = raw_keys_at + key_bytes

    @device_function
    def prefetch(tile: Any, cache: Any, listed: Any, start: Any) -> None:
        pages, keys, values = cache
        prefetch_keys(tile + raw_keys_at, pages, keys, listed, start)
        prefetch_values(tile + raw_values_at, pages, values, listed, start)
        p.commit_copies()

    @device_function
    def load_paged(tile: Any, cache: Any, page: Any, view: Any) -> None:
        pages, keys, values = cache
        fetch_keys(tile, pages, keys, page, view)
        fetch_values(tile + values_at, pages, values, page, view)
        p.commit_copies()
        p.await_copies()
        p.sync_block()
        unpack_keys(tile, tile + raw_keys_at, pages, keys, view)
        unpack_values(tile + values_at, tile + raw_values_at, pages, values, view)

    @device_function
    def load_exact(tile: Any, cache: Any, exact: Any, page: Any, view: Any) -> None:
        """Loads a tile from the tail. A thread converts just what it copied, so no barrier is needed in between."""
        copy_tile(tile, exact, page, view[0], view[1], view[2], exact.head_size)
        p.await_copies()
        convert_keys(tile, tile, cache[0], cache[1], view)
        convert_values(tile + values_at, tile, cache[0], cache[2], view)

    @device_function
    def attend_item(
        work: Any, at: Any, tile: Any, queries: Any, keys: Any, cache: Any, tail: Any, partials: Any, out: Any
    ) -> None:
        row, position, table, first, count, earliest, latest, low, end, least_end = read_item(work, at, queries, keys)
        if low >= end:
            return
        start, paged_end, exact_start = low & -tile_keys, end, end
        if has_tail:
            paged_end, exact_start = min(end, tail_start(tail, latest)), tail_start(tail, earliest)
        ahead = max(start, tail.first_tokens)
        listed_end = end if is_prefill else latest + 1
        listed = _listed(work, table, ahead, listed_end)
        if ahead < paged_end:
            prefetch(tile, cache, listed, ahead)

        upper = upper_query(first, warps)
        words = registers(query_words, np.uint32(0))
        load_queries(words, queries, keys.head_size, row, upper, count)
        positions = position + p.quotient(upper, queries.group), position + p.quotient(upper + 8, queries.group)
        is_busy = warps > 1 or first + p.warp_index() * 16 < count
        is_paged = tail.first_tokens <= start < paged_end
        sums, totals = registers(results, ZEROS), registers(results, ZEROS)
        stats, so_far, whole, page = NO_STATS, NO_STATS, NO_STATS, listed[0]
        while start < end:
            following = start + tile_keys
            p.sync_block()
            if is_paged or not has_tail:
                listed = _listed(work, table, following, listed_end)
                load_paged(tile, cache, page, (start, low, end))
                p.sync_block()
                if following < paged_end:
                    prefetch(tile, cache, listed, following)
                page = listed[0]
            else:
                load_exact(tile, cache, keys, tail_page(tail, row, start), (start, low, end))
                p.sync_block()
            comes_again = has_tail and is_paged and start >= exact_start
            if is_busy:
                needs_mask = following > earliest + 1 or start <= latest - keys.window
                sights = (
                    sight(positions[0], least_end, start, keys.window, queries.reach),
                    sight(positions[1], least_end, start, keys.window, queries.reach),
                )
                if has_tail:
                    needs_mask = needs_mask or exact_start <= start < paged_end
                    sights = (
                        _in_visit(sights[0], tail, positions[0], start, is_paged),
                        _in_visit(sights[1], tail, positions[1], start, is_paged),
                    )
                stats = attend_tile(sums, stats, words, tile, needs_mask, sights, (work, at, start, queries))
                if is_prefill:
                    so_far = stats[0], quad_sum(stats[1]), stats[2], quad_sum(stats[3])
                    if (following & (SPLIT_TOKENS - 1) == 0 or following >= end) and not comes_again:
                        whole, stats = merge_split(totals, sums, results, whole, so_far), NO_STATS
            start = start if comes_again else following
            is_paged = tail.first_tokens <= start < paged_end and not comes_again
        item = row, upper, count, p.load_int(work, at + 6), p.load_int(work, at + 7)
        if is_busy:
            finish(totals if is_prefill else sums, whole if is_prefill else stats, item, queries, keys, partials, out)

    name = f"{key_type} {value_type} {tail_type or 'bare'} {heads.size} {'prefill' if is_prefill else 'decode'}"
    name += " adjusted" * is_adjusted

    @kernel(threads, lockstep=True, variant=name, shared_bytes=raw_values_at + value_bytes)
    def attend_quantised(
        work: Ints,
        workers: int,
        queries: Queries,
        keys: Keys,
        partials: Partials,
        out: Target,
        pages: Pages,
        key_side: Side,
        value_side: Side,
        tail: Tail,
    ) -> None:
        """Has the grid of `attend`. `keys` locates the exact tail."""
        p.follow_previous_kernel()
        (at, end), tile, cache = own_items(work, kind), shared_start(), (pages, key_side, value_side)
        while at < end:
            attend_item(work, np.int64(at), tile, queries, keys, cache, tail, partials, out)
            at = np.int32(at + workers * ITEM_FIELDS)

    return AttentionKernel(attend_quantised, heads, kind, {})


_SAMPLES: list[tuple[KvType, KvType, FloatType | None]] = [
    ("kvarn4", "kvarn4", "f16"),
    ("q8_0", "q8_0", None),
    ("q4_0", "q4_0", None),
    ("q4_0", "kvarn7", "bf16"),
    ("bf16", "bf16", None),
]
SAMPLES = [
    variant(heads, kind, *types, False) for heads in HEAD_CLASSES for kind in (DECODE, PREFILL) for types in _SAMPLES
]
SAMPLES += [variant(heads, kind, *_SAMPLES[0], True) for heads in HEAD_CLASSES[1:3] for kind in (DECODE, PREFILL)]
"""The few of two thousand variants that are declared without a model, so that `--compile-for` checks them."""
