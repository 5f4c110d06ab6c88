"""Attention's two products for each type of KV: a tile of queries times keys, and their weights times values.

A reader covers the tokens from `begin` up to `end` of a split, whose part of the page table is `pages`. `own` is its
side in page 0, and `other` the opposite one, which is read next. The table ends in spare entries, for prefetching.
Other tokens may hold anything. They get scores, but their values enter no sum.

Codes are never turned back into KV. Factors that go by term are moved into the left operand, zero points and lows into
a bias for each row, and factors that go by lane are applied to the sums.
"""

from functools import cache
from typing import Any

from numba.extending import overload

from warmslot.kernels.cpu.attention.kv_layout import Side
from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.features import ISA
from warmslot.kernels.cpu.isa.simd import (
    at,
    fma,
    helper,
    keep_between,
    load,
    load_halves,
    prefetch,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.kv_quant.kv_codes import CODE_ROWS, code_product, term_scales
from warmslot.kernels.cpu.matmul.tiles import float_tile
from warmslot.kernels.cpu.runtime.kernel import Floats, Halves, Ints, Kernel
from warmslot.kernels.kv_format import BLOCK_CHANNELS, GROUP_TOKENS, is_grouped, is_quantised
from warmslot.kernels.paging import PAGE_TOKENS

SPLIT_PAGES = 4
SPLIT_TOKENS = SPLIT_PAGES * PAGE_TOKENS

TILE_ROWS, TILE_VECTORS = {"avx512-vnni": (6, 4), "avx512": (6, 4), "avx2": (6, 1), "portable": (3, 1)}[ISA]
TILE_COLUMNS = TILE_VECTORS * LANES
LINE_WORDS = 32

# A reader's scratch: steps and lows by term, and then operands, each the rows' biases and the scaled rows.
BLOCK_OPERAND = LANES + TILE_ROWS * BLOCK_CHANNELS


def reader_scratch_floats(head_size: int) -> int:
    terms = max(head_size, PAGE_TOKENS)
    return 2 * terms + -(-terms // BLOCK_CHANNELS) * BLOCK_OPERAND


def reader(side: Side) -> Kernel:
    if not is_quantised(side.kind):
        return (_score_floats if side.is_key else _mix_floats)(side.kind)
    if side.is_key:
        return _score_groups(side.bits, side.square) if is_grouped(side.kind) else _score_blocks(side.bits)
    return _mix_groups(side.bits, side.square) if is_grouped(side.kind) else _mix_blocks(side.bits)


def _float_product(kind: str, vectors: int, *arguments: Any) -> None:
    """The tile for a type that is known at compile time."""


@overload(_float_product, prefer_literal=True, jit_options={"forceinline": True})
def _choose_product(kind, vectors, *arguments):  # type: ignore[no-untyped-def]
    tile = float_tile(kind.literal_value, TILE_ROWS, vectors.literal_value)
    return lambda kind, vectors, *arguments: tile(*arguments)


@cache
def _score_floats(kind: str) -> Kernel:
    def score_floats(
        rows: int,
        queries: Floats,
        head_size: int,
        own: Halves,
        other: Halves,
        page_stride: int,
        pages: Ints,
        begin: int,
        end: int,
        scores: Floats,
        adds: int,
        scratch: Floats,
    ) -> None:
        first_values, step = at(other, pages[begin // PAGE_TOKENS] * page_stride), 2 * TILE_COLUMNS
        for start in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            page = start // PAGE_TOKENS
            keys = at(own, pages[page] * page_stride)
            ahead = first_values if start + PAGE_TOKENS >= end else at(own, pages[page + 1] * page_stride)
            for i in range(0, min(PAGE_TOKENS, end - start), TILE_COLUMNS):
                b, out, soon = at(keys, i), at(scores, start + i), at(ahead, i * head_size)
                _float_product(
                    kind,
                    TILE_VECTORS,
                    rows,
                    queries,
                    head_size,
                    b,
                    PAGE_TOKENS,
                    head_size,
                    out,
                    SPLIT_TOKENS,
                    0,
                    soon,
                    step,
                )

    return Kernel(score_floats)


@cache
def _mix_floats(kind: str) -> Kernel:
    def mix_floats(
        rows: int,
        weights: Floats,
        head_size: int,
        own: Halves,
        other: Halves,
        page_stride: int,
        pages: Ints,
        begin: int,
        end: int,
        partials: Floats,
        adds: int,
        scratch: Floats,
    ) -> None:
        size, step = head_size + 2 * LANES, 2 * TILE_COLUMNS
        wide_end = head_size - head_size % TILE_COLUMNS
        for start in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            page, skipped = start // PAGE_TOKENS, max(0, begin - start)
            values = at(own, pages[page] * page_stride + skipped * head_size)
            ahead = at(other if start + PAGE_TOKENS >= end else own, pages[page + 1] * page_stride)
            a, terms = at(weights, start + skipped), min(PAGE_TOKENS, end - start) - skipped
            for i in range(0, wide_end, TILE_COLUMNS):
                b, out, soon = at(values, i), at(partials, i), at(ahead, i * PAGE_TOKENS)
                _float_product(
                    kind, TILE_VECTORS, rows, a, SPLIT_TOKENS, b, head_size, terms, out, size, adds, soon, step
                )
            for i in range(wide_end, head_size, LANES):
                b, out, soon = at(values, i), at(partials, i), at(ahead, i * PAGE_TOKENS)
                _float_product(kind, 1, rows, a, SPLIT_TOKENS, b, head_size, terms, out, size, adds, soon, 2 * LANES)
            adds = 1

    return Kernel(mix_floats)


@helper
def _prepare(rows: int, a: Floats, a_stride: int, terms: int, steps: Floats, lows: Floats, operand: Floats) -> None:
    for r in range(rows):
        bias = splat(0)
        for i in range(0, terms, LANES):
            left = load(a, r * a_stride + i)
            store(operand, LANES + r * terms + i, left * load(steps, i))
            bias = fma(left, load(lows, i), bias)
        operand[r] = sum_lanes(bias)


@helper
def _hide_unseen(rows: int, a: Floats, stride: int, first: int, end: int) -> None:
    """Zeroes what belongs to a page's other tokens."""
    if first > 0 or end < PAGE_TOKENS:
        for r in range(rows):
            for i in range(0, PAGE_TOKENS, LANES):
                store(a, r * stride + i, keep_between(load(a, r * stride + i), first - i, end - i, 0))


@helper
def _prefetch_factors(side: Halves, code_words: int, count: int) -> None:
    for i in range(0, count, LINE_WORDS):
        prefetch(side, code_words + i)


@cache
def _score_blocks(bits: int) -> Kernel:
    square = BLOCK_CHANNELS

    def score_blocks(
        rows: int,
        queries: Floats,
        head_size: int,
        own: Halves,
        other: Halves,
        page_stride: int,
        pages: Ints,
        begin: int,
        end: int,
        scores: Floats,
        adds: int,
        scratch: Floats,
    ) -> None:
        blocks, code_words = head_size // square, PAGE_TOKENS * head_size * bits // 16
        lows, operands = at(scratch, square), at(scratch, 2 * square)
        for i in range(0, square, LANES):
            store(scratch, i, term_scales(bits, square, i))
            store(lows, i, splat(-(1 << bits - 1)))
        for block in range(blocks):
            _prepare(
                rows, at(queries, block * square), head_size, square, scratch, lows, at(operands, block * BLOCK_OPERAND)
            )
        first_values = at(other, pages[begin // PAGE_TOKENS] * page_stride)
        for start in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            page = start // PAGE_TOKENS
            keys = at(own, pages[page] * page_stride)
            ahead = first_values if start + PAGE_TOKENS >= end else at(own, pages[page + 1] * page_stride)
            _prefetch_factors(ahead, code_words, blocks * PAGE_TOKENS)
            for lane in range(0, min(PAGE_TOKENS, end - start), square):
                for block in range(blocks):
                    operand, offset = (
                        at(operands, block * BLOCK_OPERAND),
                        (lane * head_size + block * square * square) * bits // 16,
                    )
                    codes, scales = at(keys, offset), at(keys, code_words + block * PAGE_TOKENS + lane)
                    for r in range(0, rows, CODE_ROWS):
                        a, out = at(operand, LANES + r * square), at(scores, r * SPLIT_TOKENS + start + lane)
                        code_product(
                            bits,
                            square,
                            True,
                            min(CODE_ROWS, rows - r),
                            a,
                            at(operand, r),
                            codes,
                            square,
                            scales,
                            out,
                            SPLIT_TOKENS,
                            block,
                            at(ahead, offset),
                        )

    return Kernel(score_blocks)


@cache
def _mix_blocks(bits: int) -> Kernel:
    square = BLOCK_CHANNELS

    def mix_blocks(
        rows: int,
        weights: Floats,
        head_size: int,
        own: Halves,
        other: Halves,
        page_stride: int,
        pages: Ints,
        begin: int,
        end: int,
        partials: Floats,
        adds: int,
        scratch: Floats,
    ) -> None:
        size, code_words = head_size + 2 * LANES, PAGE_TOKENS * head_size * bits // 16
        lows, operand = at(scratch, PAGE_TOKENS), at(scratch, 2 * PAGE_TOKENS)
        for start in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            page = start // PAGE_TOKENS
            values = at(own, pages[page] * page_stride)
            ahead = at(other if start + PAGE_TOKENS >= end else own, pages[page + 1] * page_stride)
            _prefetch_factors(ahead, code_words, head_size // square * PAGE_TOKENS)
            _hide_unseen(rows, at(weights, start), SPLIT_TOKENS, begin - start, end - start)
            for lane in range(0, head_size, square):
                for i in range(0, PAGE_TOKENS, LANES):
                    scales = load_halves(values, code_words + lane // square * PAGE_TOKENS + i, False)
                    store(scratch, i, scales * term_scales(bits, square, i))
                    store(lows, i, scales * splat(-(1 << bits - 1)))
                _hide_unseen(2, scratch, PAGE_TOKENS, begin - start, end - start)
                _prepare(rows, at(weights, start), SPLIT_TOKENS, PAGE_TOKENS, scratch, lows, operand)
                offset = lane * PAGE_TOKENS * bits // 16
                for r in range(0, rows, CODE_ROWS):
                    a, out = at(operand, LANES + r * PAGE_TOKENS), at(partials, r * size + lane)
                    code_product(
                        bits,
                        square,
                        False,
                        min(CODE_ROWS, rows - r),
                        a,
                        at(operand, r),
                        at(values, offset),
                        PAGE_TOKENS,
                        values,
                        out,
                        size,
                        adds,
                        at(ahead, offset),
                    )
            adds = 1

    return Kernel(mix_blocks)


@cache
def _score_groups(bits: int, square: int) -> Kernel:
    def score_groups(
        rows: int,
        queries: Floats,
        head_size: int,
        own: Halves,
        other: Halves,
        page_stride: int,
        pages: Ints,
        begin: int,
        end: int,
        scores: Floats,
        adds: int,
        scratch: Floats,
    ) -> None:
        code_words, lows, operand = (
            PAGE_TOKENS * head_size * bits // 16,
            at(scratch, head_size),
            at(scratch, 2 * head_size),
        )
        first_values = at(other, pages[begin // PAGE_TOKENS + 1] * page_stride)
        for start in range(begin - begin % GROUP_TOKENS, end, PAGE_TOKENS):
            page = start // PAGE_TOKENS + 1
            keys, following = at(own, pages[page] * page_stride), at(own, pages[page + 1] * page_stride)
            if start % GROUP_TOKENS == 0:
                _prefetch_factors(at(own, pages[page + 2] * page_stride), code_words, PAGE_TOKENS + head_size)
                _prefetch_factors(at(own, pages[page + 3] * page_stride), code_words, PAGE_TOKENS + head_size)
                for i in range(0, head_size, LANES):
                    store(
                        scratch,
                        i,
                        load_halves(keys, code_words + PAGE_TOKENS + i, False) * term_scales(bits, square, i),
                    )
                    store(lows, i, load_halves(following, code_words + PAGE_TOKENS + i, False))
                _prepare(rows, queries, head_size, head_size, scratch, lows, operand)
            ahead = following
            if start + PAGE_TOKENS >= end:
                ahead = first_values
                _prefetch_factors(ahead, code_words, GROUP_TOKENS + head_size)
            for lane in range(0, PAGE_TOKENS, square):
                offset, gains = lane * head_size * bits // 16, at(keys, code_words + lane)
                for r in range(0, rows, CODE_ROWS):
                    a, out = at(operand, LANES + r * head_size), at(scores, r * SPLIT_TOKENS + start + lane)
                    code_product(
                        bits,
                        square,
                        True,
                        min(CODE_ROWS, rows - r),
                        a,
                        at(operand, r),
                        at(keys, offset),
                        head_size,
                        gains,
                        out,
                        SPLIT_TOKENS,
                        0,
                        at(ahead, offset),
                    )

    return Kernel(score_groups)


@cache
def _mix_groups(bits: int, square: int) -> Kernel:
    def mix_groups(
        rows: int,
        weights: Floats,
        head_size: int,
        own: Halves,
        other: Halves,
        page_stride: int,
        pages: Ints,
        begin: int,
        end: int,
        partials: Floats,
        adds: int,
        scratch: Floats,
    ) -> None:
        size, code_words = head_size + 2 * LANES, PAGE_TOKENS * head_size * bits // 16
        lows, operand = at(scratch, PAGE_TOKENS), at(scratch, 2 * PAGE_TOKENS)
        page_gains = (head_size + GROUP_TOKENS - 1) // GROUP_TOKENS * PAGE_TOKENS
        for start in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            page, group = start // PAGE_TOKENS + 1, start // GROUP_TOKENS
            values = at(own, pages[page] * page_stride)
            ahead = at(other if start + PAGE_TOKENS >= end else own, pages[page + 1] * page_stride)
            _prefetch_factors(ahead, code_words, GROUP_TOKENS + page_gains)
            _hide_unseen(rows, at(weights, start), SPLIT_TOKENS, begin - start, end - start)
            for i in range(0, PAGE_TOKENS, LANES):
                store(scratch, i, load_halves(values, code_words + i, False) * term_scales(bits, square, i))
                store(lows, i, load_halves(values, code_words + PAGE_TOKENS + i, False))
            _prepare(rows, at(weights, start), SPLIT_TOKENS, PAGE_TOKENS, scratch, lows, operand)
            for lane in range(0, head_size, square):
                is_late, offset = lane >= page_gains, lane * PAGE_TOKENS * bits // 16
                holder = at(own, pages[2 * group + 1 + is_late] * page_stride)
                gains = at(holder, code_words + GROUP_TOKENS + lane - is_late * page_gains)
                for r in range(0, rows, CODE_ROWS):
                    a, out = at(operand, LANES + r * PAGE_TOKENS), at(partials, r * size + lane)
                    code_product(
                        bits,
                        square,
                        True,
                        min(CODE_ROWS, rows - r),
                        a,
                        at(operand, r),
                        at(values, offset),
                        PAGE_TOKENS,
                        gains,
                        out,
                        size,
                        adds,
                        at(ahead, offset),
                    )
            adds = 1

    return Kernel(mix_groups)
