"""Paged attention on tensor cores.

A warp has 16 queries: tokens, times the heads that share a key head. Each query meets its keys in tiles and spans that
lie at fixed positions, and a tile or span that it cannot see changes none of its bits. So it does not matter which
queries share a warp, nor whether the spans are folded in the same block (prefill) or by a second kernel (decode).
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.attention.tiles import (
    HEAD_CLASSES,
    HIDDEN,
    UNSEEN,
    HeadClass,
    Keys,
    quad_sum,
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
from warmslot.kernels.cuda.rows import threads_for
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, Kernel, kernel
from warmslot.kernels.cuda.runtime.step_inputs import (
    LAST_SHARE,
    NARROW,
    PIECE_FIELDS,
    PIECE_QUERIES,
    POSITION,
    ROW_FIELDS,
    SPAN_TOKENS,
    WIDE,
)
from warmslot.kernels.paging import PAGE_TOKENS

MOST_RESIDENT = 8  # warps of 255 registers on a multiprocessor
FOLD_BATCH = 8  # shares whose loads are in flight together
_LOG2_E = math.log2(math.e)


class Queries(NamedTuple):
    data: Floats
    stride: int
    group: int
    scale: float  # of scores, to powers of two


class Shares(NamedTuple):
    """For each query and span: the weighted sum of its values; and its peak score and the sum of its weights."""

    sums: Floats
    weights: Floats
    sinks: Floats  # for each head, a last share, with no value
    has_sinks: int


@device_function
def _fold_factors(peak: Any, mass: Any, span_peak: Any, span_mass: Any) -> Any:
    """The new peak and mass, and what to multiply the old sums and the span's by."""
    both = p.maximum(peak, span_peak)
    old, new = p.exp2(peak - both), p.exp2(span_peak - both)
    return both, p.fma(span_mass, new, p.mul(mass, old)), old, new


@device_function
def _last_factor(peak: Any, mass: Any, shares: Any, head: Any) -> Any:
    """What turns the folded sums into the result. An absent sink changes no bit."""
    sink = p.choose(shares.has_sinks, p.mul(p.load_float(shares.sinks, head, shares.has_sinks), LOG2_E), HIDDEN)
    _, mass, old, _ = _fold_factors(peak, mass, sink, ONE)
    return p.mul(old, p.reciprocal(mass))


@device_function
def fold_span(totals: Any, sums: Any, count: Any, whole: Any, span: Any) -> Any:
    """`whole` and `span` are the peak and mass of a lane's upper query, then of its lower one."""
    peak, mass, old, new = _fold_factors(whole[0], whole[1], span[0], span[1])
    low_peak, low_mass, low_old, low_new = _fold_factors(whole[2], whole[3], span[2], span[3])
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
    """Its token within the chunk, and its head."""
    token = p.quotient(query, queries.group)
    return token, (p.block_index()[0] - token) * queries.group + query


@device_function
def load_queries(words: Any, steps: Any, queries: Any, head_size: Any, row: Any, upper: Any, count: Any) -> None:
    for lower in range(2):
        token, head = _query_place(upper + 8 * lower, queries)
        at = (row + token) * queries.stride + head * head_size + 2 * (p.thread_index() & 3)
        for i in range(2 * steps):
            a, b = p.load_2_floats(queries.data, at + 8 * i, (upper + 8 * lower < count) & (8 * i < head_size))
            words[2 * i + lower] = finite_f16(p.mul(a, queries.scale), p.mul(b, queries.scale))


def sliced(heads: HeadClass, kind: int) -> HeadClass:
    """The narrow kernel keeps no totals, so it has the registers for more of each value, and reads keys less often."""
    return heads._replace(value_size=min(heads.size, 128)) if kind == NARROW else heads


def finisher(heads: HeadClass, kind: int) -> Any:
    results, folds = heads.value_size // 8, kind == WIDE

    @device_function
    def finish(sums: Any, state: Any, piece: Any, queries: Any, keys: Any, shares: Any, out: Any) -> None:
        row, upper, count, share, spans = piece
        first, lane = p.block_index()[2] * results * 8, p.thread_index() & 31
        for lower in range(2):
            token, head = _query_place(p.opaque(upper + 8 * lower), queries)
            live, column = upper + 8 * lower < count, first + 2 * (lane & 3)
            if folds:
                factor = _last_factor(state[2 * lower], state[2 * lower + 1], shares, head)
                for i in range(results):
                    a, b = p.mul(sums[i][2 * lower], factor), p.mul(sums[i][2 * lower + 1], factor)
                    at = head * keys.head_size + column + 8 * i
                    put_2(out, row + token, at, a, b, live & (first + 8 * i < keys.head_size))
            else:
                place = (share + token * spans) * keys.kv_heads * queries.group + head
                weights = state[2 * lower], quad_sum(state[2 * lower + 1])
                p.store_2_floats(shares.weights, 2 * place, weights, live & (column == 0))
                for i in range(results):
                    at, pair = place * keys.head_size + column + 8 * i, (sums[i][2 * lower], sums[i][2 * lower + 1])
                    p.store_2_floats(shares.sums, at, pair, live & (first + 8 * i < keys.head_size))

    return finish


def _kernel(heads: HeadClass, kind: int) -> Kernel:
    piece_queries, tile_keys, stage_bytes = PIECE_QUERIES[kind], heads.tile_keys, heads.stage_bytes
    steps, results, folds = heads.size // 16, heads.value_size // 8, kind == WIDE
    query_words, finish = 4 * steps, finisher(heads, kind)
    copy_tile, attend_tile = tile_functions(heads, 2 * piece_queries)

    @device_function
    def attend_piece(work: Any, at: Any, ring: Any, queries: Any, keys: Any, shares: Any, out: Any) -> None:
        row, position, table = p.load_int(work, at), p.load_int(work, at + 1), p.load_int(work, at + 2)
        first, count, span = p.load_int(work, at + 3), p.load_int(work, at + 4), p.load_int(work, at + 5)
        earliest = position + p.quotient(first, queries.group)
        latest = position + p.quotient(min(first + piece_queries, count) - 1, queries.group)
        low = max(earliest - keys.window + 1, span * SPAN_TOKENS)
        end = latest + 1 if folds else min(latest + 1, (span + 1) * SPAN_TOKENS)
        if low >= end:
            return
        start, last_page = low & -tile_keys, table + (end - 1) // PAGE_TOKENS
        copy_tile(ring, keys, p.load_int(work, table + start // PAGE_TOKENS), start, low, end)
        next_page = p.load_int(work, min(table + (start + tile_keys) // PAGE_TOKENS, last_page))

        upper, words = first + p.warp_index() * 16 + (p.thread_index() >> 2 & 7), registers(query_words, np.uint32(0))
        load_queries(words, steps, queries, keys.head_size, row, upper, count)
        positions = position + p.quotient(upper, queries.group), position + p.quotient(upper + 8, queries.group)
        is_busy, stage = first + p.warp_index() * 16 < count, 0
        sums, totals = registers(results, ZEROS), registers(results, ZEROS)
        state, whole = UNSEEN, UNSEEN
        while start < end:
            following = start + tile_keys
            p.await_copies()
            p.sync_block()
            if following < end:
                copy_tile(ring + stage_bytes - stage, keys, next_page, following, low, end)
                next_page = p.load_int(work, min(table + (following + tile_keys) // PAGE_TOKENS, last_page))
            if is_busy:
                is_cut = following > earliest + 1 or start <= latest - keys.window
                ages = positions[0] - start, positions[1] - start
                state = attend_tile(sums, state, words, ring + stage, is_cut, ages, keys.window)
                if folds:
                    # Before sm_90, shuffles behind the next branch become calls, around which registers spill.
                    so_far = state[0], quad_sum(state[1]), state[2], quad_sum(state[3])
                    if following & (SPAN_TOKENS - 1) == 0 or following >= end:
                        whole, state = fold_span(totals, sums, results, whole, so_far), UNSEEN
            start, stage = following, stage_bytes - stage
        piece = row, upper, count, p.load_int(work, at + 6), p.load_int(work, at + 7)
        if is_busy:
            finish(totals if folds else sums, whole if folds else state, piece, queries, keys, shares, out)
        p.sync_block()

    @kernel(2 * piece_queries, lockstep=True, variant=f"{heads.size} {'wide' if folds else 'narrow'}")
    def attend(work: Ints, workers: int, queries: Queries, keys: Keys, shares: Shares, out: Target) -> None:
        """The grid is key heads, workers that share the pieces, and slices of a value."""
        p.follow_previous_kernel()
        skipped, ring = p.load_int(work, NARROW) if folds else 0, shared_start()
        piece, end, first = skipped + p.block_index()[1], skipped + p.load_int(work, kind), p.load_int(work, 2)
        while piece < end:
            attend_piece(work, first + piece * PIECE_FIELDS, ring, queries, keys, shares, out)
            piece += workers

    return attend


KERNELS = {(heads, kind): _kernel(sliced(heads, kind), kind) for heads in HEAD_CLASSES for kind in (NARROW, WIDE)}


@kernel(64, lockstep=True)
def fold_shares(rows: Ints, shares: Shares, heads: int, head_size: int, window: int, out: Target) -> None:
    p.follow_previous_kernel()
    (row, head, _), column = p.block_index(), 4 * p.thread_index()
    own, position = p.load_int(rows, row * ROW_FIELDS + LAST_SHARE), p.load_int(rows, row * ROW_FIELDS + POSITION)
    if own < 0:
        return
    span, last = max(position - window + 1, 0) // SPAN_TOKENS, position // SPAN_TOKENS
    total, peak, mass, live = ZEROS, UNSEEN[0], ZERO, column < head_size
    sums, weights = registers(FOLD_BATCH, ZEROS), registers(FOLD_BATCH, (ZERO, ZERO))
    while span <= last:
        for i in range(FOLD_BATCH):
            place = (own - last + span + i) * heads + head
            weights[i] = p.load_2_floats(shares.weights, 2 * place, span + i <= last)
            sums[i] = p.load_4_floats(shares.sums, place * head_size + column, live & (span + i <= last))
        for i in range(FOLD_BATCH):
            if span + i <= last:
                peak, mass, old, new = _fold_factors(peak, mass, weights[i][0], weights[i][1])
                total = add_times(times(total, old), sums[i], new)
        span += FOLD_BATCH
    put_4(out, row, head * head_size + column, times(total, _last_factor(peak, mass, shares, head)), live)


def head_class(head_size: int) -> HeadClass:
    for heads in HEAD_CLASSES:
        if head_size <= heads.size:
            return heads
    raise ValueError(f"the GPU kernels take heads of at most {HEAD_CLASSES[-1].size} values, not {head_size}")


def queries_of(qkv: torch.Tensor, group: int, head_size: int) -> Queries:
    return Queries(qkv, qkv.shape[1], group, _LOG2_E / math.sqrt(head_size))


class Attender(NamedTuple):
    kernel: Kernel
    value_size: int  # of a slice
    shared_bytes: int
    kind: int
    more: Mapping[str, Any]  # arguments

    def launch(
        self, pieces: int, work: torch.Tensor, queries: Queries, keys: Keys, shares: Shares, out: Target
    ) -> None:
        """There are only as many narrow blocks as fit on the GPU at once, so a graph's size ignores the context."""
        slices = -(-keys.head_size // self.value_size)
        resident = device.multiprocessors() * min(device.shared_bytes_per_block() // self.shared_bytes, MOST_RESIDENT)
        workers = pieces if self.kind == WIDE else min(pieces, max(1, resident // (keys.kv_heads * slices)))
        self.kernel.launch(
            (keys.kv_heads, workers, slices),
            shared_bytes=self.shared_bytes,
            work=work,
            workers=workers,
            queries=queries,
            keys=keys,
            shares=shares,
            out=out,
            **self.more,
        )


def plain_attender(head_size: int, kind: int) -> Attender:
    own = sliced(heads := head_class(head_size), kind)
    return Attender(KERNELS[heads, kind], own.value_size, 2 * own.stage_bytes, kind, {})


def fold(count: int, rows: torch.Tensor, shares: Shares, heads: int, keys: Keys, out: Target) -> None:
    sizes = {"heads": heads, "head_size": keys.head_size, "window": keys.window}
    fold_shares.launch((count, heads), threads_for(keys.head_size), rows=rows, shares=shares, out=out, **sizes)
