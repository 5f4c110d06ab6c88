"""Attention over compact pages and their exact tail, with the tiles, spans and sums of `attention.py`.

A tile that some of a block's queries see in its page and others in the tail is visited twice, and each visit is hidden
from the others. That changes none of their bits.
"""

from functools import cache
from typing import Any

import numpy as np

from warmslot.kernels.cuda.attention.paged import Attender, Queries, Shares, finisher, fold_span, load_queries, sliced
from warmslot.kernels.cuda.attention.tiles import (
    HEAD_CLASSES,
    ROW_PADDING_BYTES,
    UNSEEN,
    HeadClass,
    Keys,
    quad_sum,
    tile_functions,
)
from warmslot.kernels.cuda.kv_quant.pool import Pages, Side
from warmslot.kernels.cuda.kv_quant.tail_table import Tail, tail_page, tail_start
from warmslot.kernels.cuda.kv_quant.tiles import reader
from warmslot.kernels.cuda.matmul.activations import ZEROS, Target
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Ints, kernel
from warmslot.kernels.cuda.runtime.step_inputs import NARROW, PIECE_FIELDS, PIECE_QUERIES, SPAN_TOKENS, WIDE
from warmslot.kernels.kv_format import FloatType, KvType
from warmslot.kernels.paging import PAGE_TOKENS

WIDE_VALUE_SIZE = 64
"""Of a slice. With more, no registers would be left for unpacking."""


@device_function
def _listed(work: Any, table: Any, start: Any, end: Any) -> Any:
    """The page of a tile and the two of its group, as far as there are any."""
    index, last = start // PAGE_TOKENS, (end - 1) // PAGE_TOKENS
    own, first, second = min(index, last), min(index | 1, last), min((index | 1) + 1, last)
    return p.load_int(work, table + own), p.load_int(work, table + first), p.load_int(work, table + second)


@device_function
def _age(tail: Any, position: Any, start: Any, is_paged: Any) -> Any:
    """Negative, unless this is the visit that the query sees."""
    sees_page = (start >= tail.first_tokens) & (start < position - tail.tokens & -tail.grain)
    return (position - start + 1) * (sees_page == is_paged) - 1


@cache
def variant(whole: HeadClass, kind: int, key_type: KvType, value_type: KvType, tail_type: FloatType | None) -> Attender:
    heads = whole._replace(value_size=WIDE_VALUE_SIZE) if kind == WIDE else sliced(whole, kind)
    piece_queries, tile_keys, threads = PIECE_QUERIES[kind], heads.tile_keys, 2 * PIECE_QUERIES[kind]
    steps, results, folds, has_tail = heads.size // 16, heads.value_size // 8, kind == WIDE, tail_type is not None
    query_words, finish, (copy_tile, attend_tile) = 4 * steps, finisher(heads, kind), tile_functions(heads, threads)
    key_bytes, prefetch_keys, fetch_keys, unpack_keys = reader(key_type, heads, True, threads)
    value_bytes, prefetch_values, fetch_values, unpack_values = reader(value_type, heads, False, threads)
    narrow_keys, narrow_values = (reader(tail_type or "f16", heads, each, threads).unpack for each in (True, False))
    values_at, raw_keys_at = tile_keys * (2 * heads.size + ROW_PADDING_BYTES), heads.stage_bytes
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
        """A thread converts just what it copied."""
        copy_tile(tile, exact, page, view[0], view[1], view[2])
        p.await_copies()
        narrow_keys(tile, tile, cache[0], cache[1], view)
        narrow_values(tile + values_at, tile, cache[0], cache[2], view)

    @device_function
    def attend_piece(
        work: Any, at: Any, tile: Any, queries: Any, keys: Any, cache: Any, tail: Any, shares: Any, out: Any
    ) -> None:
        row, position, table = p.load_int(work, at), p.load_int(work, at + 1), p.load_int(work, at + 2)
        first, count, span = p.load_int(work, at + 3), p.load_int(work, at + 4), p.load_int(work, at + 5)
        earliest = position + p.quotient(first, queries.group)
        latest = position + p.quotient(min(first + piece_queries, count) - 1, queries.group)
        low = max(earliest - keys.window + 1, span * SPAN_TOKENS)
        end = latest + 1 if folds else min(latest + 1, (span + 1) * SPAN_TOKENS)
        if low >= end:
            return
        start, paged_end, exact_start = low & -tile_keys, end, end
        if has_tail:
            paged_end, exact_start = min(end, tail_start(tail, latest)), tail_start(tail, earliest)
        ahead = max(start, tail.first_tokens)
        listed = _listed(work, table, ahead, latest + 1)
        if ahead < paged_end:
            prefetch(tile, cache, listed, ahead)

        upper, words = first + p.warp_index() * 16 + (p.thread_index() >> 2 & 7), registers(query_words, np.uint32(0))
        load_queries(words, steps, queries, keys.head_size, row, upper, count)
        positions = position + p.quotient(upper, queries.group), position + p.quotient(upper + 8, queries.group)
        is_busy, is_paged = first + p.warp_index() * 16 < count, tail.first_tokens <= start < paged_end
        sums, totals = registers(results, ZEROS), registers(results, ZEROS)
        state, so_far, whole, page = UNSEEN, UNSEEN, UNSEEN, listed[0]
        while start < end:
            following = start + tile_keys
            p.sync_block()
            if is_paged or not has_tail:
                listed = _listed(work, table, following, latest + 1)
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
                is_cut = following > earliest + 1 or start <= latest - keys.window
                ages = positions[0] - start, positions[1] - start
                if has_tail:
                    is_cut = is_cut or exact_start <= start < paged_end
                    ages = _age(tail, positions[0], start, is_paged), _age(tail, positions[1], start, is_paged)
                state = attend_tile(sums, state, words, tile, is_cut, ages, keys.window)
                if folds:
                    so_far = state[0], quad_sum(state[1]), state[2], quad_sum(state[3])
                    if (following & (SPAN_TOKENS - 1) == 0 or following >= end) and not comes_again:
                        whole, state = fold_span(totals, sums, results, whole, so_far), UNSEEN
            start = start if comes_again else following
            is_paged = tail.first_tokens <= start < paged_end and not comes_again
        piece = row, upper, count, p.load_int(work, at + 6), p.load_int(work, at + 7)
        if is_busy:
            finish(totals if folds else sums, whole if folds else state, piece, queries, keys, shares, out)

    name = f"{key_type} {value_type} {tail_type or 'bare'} {heads.size} {'wide' if folds else 'narrow'}"

    @kernel(threads, lockstep=True, variant=name)
    def attend_compact(
        work: Ints,
        workers: int,
        queries: Queries,
        keys: Keys,
        shares: Shares,
        out: Target,
        pages: Pages,
        key_side: Side,
        value_side: Side,
        tail: Tail,
    ) -> None:
        """`keys` are those of the tail."""
        p.follow_previous_kernel()
        skipped, tile = p.load_int(work, NARROW) if folds else 0, shared_start()
        piece, end, first = skipped + p.block_index()[1], skipped + p.load_int(work, kind), p.load_int(work, 2)
        cache = pages, key_side, value_side
        while piece < end:
            attend_piece(work, first + piece * PIECE_FIELDS, tile, queries, keys, cache, tail, shares, out)
            piece += workers

    return Attender(attend_compact, heads.value_size, raw_values_at + value_bytes, kind, {})


_SAMPLES: list[tuple[KvType, KvType, FloatType | None]] = [
    ("kvarn4", "kvarn4", "f16"),
    ("q8_0", "q8_0", None),
    ("q4_0", "q4_0", None),
    ("q4_0", "kvarn7", "bf16"),
    ("bf16", "bf16", None),
]
SAMPLES = [variant(heads, kind, *types) for heads in HEAD_CLASSES for kind in (NARROW, WIDE) for types in _SAMPLES]
"""Of two thousand variants, those that are declared without a model, for `--compile-for`."""
