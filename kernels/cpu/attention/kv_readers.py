"""Attention's two products for each KV type: a tile of queries times keys, and their softmax weights times values.

Such a kernel is a *reader*. Other tokens of the pages that it reads may hold anything: they get scores, but their
values enter no sum. A reader of values adds to `out` if `adds` is set.

Codes are never decoded to KV. Factors that go by term are moved into the left operand, zero points and lows into
a bias for each row, and factors that go by lane are applied to the sums.
"""

from functools import cache
from typing import Annotated, Any

from numba import types
from numba.extending import overload

from warmslot.kernels.cpu.attention.kv_layout import Side
from warmslot.kernels.cpu.attention.tiles import float_tile
from warmslot.kernels.cpu.isa.choice import TUNING
from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.simd import (
    at,
    fma,
    helper,
    keep_between,
    load,
    load_words,
    number,
    prefetch,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.kv_quant.kv_codes import code_product, term_scales
from warmslot.kernels.cpu.runtime.kernel import Floats, Kernel, Words
from warmslot.kernels.kv_format import BLOCK_CHANNELS, GROUP_TOKENS, is_grouped, is_quantised
from warmslot.kernels.paging import PAGE_TOKENS

SPLIT_PAGES = 4
SPLIT_TOKENS = SPLIT_PAGES * PAGE_TOKENS

TILE_ROWS, TILE_VECTORS = TUNING.attention_tile
TILE_COLUMNS = TILE_VECTORS * LANES
LINE_WORDS = 32

_WORDS = types.CPointer(types.uint16)
Source = Annotated[Any, types.Tuple((_WORDS, _WORDS, number, types.CPointer(types.int32), number, number))]
"""Says what a reader reads: its side of a head in page 0, the other side (which it prefetches), the stride of pages,
a split's part of the page table (which ends in spare entries for prefetching), and the range of tokens in the split."""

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


def _float_product(kind: str, vectors: int, rows: int, operands: Any, output: Any) -> None:
    """Calls the tile of `tiles.py` for a type and a width that are known at compile time."""


@overload(_float_product, prefer_literal=True, jit_options={"forceinline": True})
def _choose_product(kind, vectors, rows, operands, output):  # type: ignore[no-untyped-def]
    tile = float_tile(kind.literal_value, TILE_ROWS, vectors.literal_value)
    return lambda kind, vectors, rows, operands, output: tile(rows, (*operands, *output))


@cache
def _score_floats(kind: str) -> Kernel:
    def score(kv: Source, rows: int, head_size: int, queries: Floats, out: Floats, adds: int, scratch: Floats) -> None:
        own, other, page_stride, pages, begin, end = kv
        first_values = at(other, pages[begin // PAGE_TOKENS] * page_stride)
        for start in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            page = start // PAGE_TOKENS
            keys = at(own, pages[page] * page_stride)
            ahead = first_values if start + PAGE_TOKENS >= end else at(own, pages[page + 1] * page_stride)
            for i in range(0, min(PAGE_TOKENS, end - start), TILE_COLUMNS):
                operands = queries, head_size, at(keys, i), PAGE_TOKENS, head_size, at(out, start + i)
                _float_product(kind, TILE_VECTORS, rows, operands, (SPLIT_TOKENS, 0, at(ahead, i * head_size)))

    return Kernel(score)


@cache
def _mix_floats(kind: str) -> Kernel:
    def mix(kv: Source, rows: int, head_size: int, weights: Floats, out: Floats, adds: int, scratch: Floats) -> None:
        own, other, page_stride, pages, begin, end = kv
        size, wide_end = head_size + 2 * LANES, head_size - head_size % TILE_COLUMNS
        for start in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            page, skipped = start // PAGE_TOKENS, max(0, begin - start)
            values = at(own, pages[page] * page_stride + skipped * head_size)
            ahead = at(other if start + PAGE_TOKENS >= end else own, pages[page + 1] * page_stride)
            a, terms = at(weights, start + skipped), min(PAGE_TOKENS, end - start) - skipped
            for i in range(0, wide_end, TILE_COLUMNS):
                operands = a, SPLIT_TOKENS, at(values, i), head_size, terms, at(out, i)
                _float_product(kind, TILE_VECTORS, rows, operands, (size, adds, at(ahead, i * PAGE_TOKENS)))
            for i in range(wide_end, head_size, LANES):
                operands = a, SPLIT_TOKENS, at(values, i), head_size, terms, at(out, i)
                _float_product(kind, 1, rows, operands, (size, adds, at(ahead, i * PAGE_TOKENS)))
            adds = 1

    return Kernel(mix)


@helper
def _prepare(rows: int, a: Floats, a_stride: int, terms: int, steps: Floats, lows: Floats, operand: Floats) -> None:
    """Writes the operand of `code_product`: each row's bias, and the rows of `a` scaled by the terms' steps."""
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
def _prefetch_factors(side: Words, code_words: int, count: int) -> None:
    for i in range(0, count, LINE_WORDS):
        prefetch(side, code_words + i)


@cache
def _score_blocks(bits: int) -> Kernel:
    square = BLOCK_CHANNELS

    def score(kv: Source, rows: int, head_size: int, queries: Floats, out: Floats, adds: int, scratch: Floats) -> None:
        own, other, page_stride, pages, begin, end = kv
        blocks, code_words = head_size // square, PAGE_TOKENS * head_size * bits // 16
        lows, operands = at(scratch, square), at(scratch, 2 * square)
        for i in range(0, square, LANES):
            store(scratch, i, term_scales(bits, square, i))
            store(lows, i, splat(-(1 << bits - 1)))
        for block in range(blocks):
            operand = at(operands, block * BLOCK_OPERAND)
            _prepare(rows, at(queries, block * square), head_size, square, scratch, lows, operand)
        first_values = at(other, pages[begin // PAGE_TOKENS] * page_stride)
        for start in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            page = start // PAGE_TOKENS
            keys = at(own, pages[page] * page_stride)
            ahead = first_values if start + PAGE_TOKENS >= end else at(own, pages[page + 1] * page_stride)
            _prefetch_factors(ahead, code_words, blocks * PAGE_TOKENS)
            for lane in range(0, min(PAGE_TOKENS, end - start), square):
                for block in range(blocks):
                    offset = (lane * head_size + block * square * square) * bits // 16
                    a = rows, at(operands, block * BLOCK_OPERAND), square
                    b = at(keys, offset), at(keys, code_words + block * PAGE_TOKENS + lane), at(ahead, offset)
                    code_product(bits, square, True, a, b, at(out, start + lane), SPLIT_TOKENS, block)

    return Kernel(score)


@cache
def _mix_blocks(bits: int) -> Kernel:
    square = BLOCK_CHANNELS

    def mix(kv: Source, rows: int, head_size: int, weights: Floats, out: Floats, adds: int, scratch: Floats) -> None:
        own, other, page_stride, pages, begin, end = kv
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
                    scales = load_words(values, code_words + lane // square * PAGE_TOKENS + i, False)
                    store(scratch, i, scales * term_scales(bits, square, i))
                    store(lows, i, scales * splat(-(1 << bits - 1)))
                _hide_unseen(2, scratch, PAGE_TOKENS, begin - start, end - start)
                _prepare(rows, at(weights, start), SPLIT_TOKENS, PAGE_TOKENS, scratch, lows, operand)
                offset = lane * PAGE_TOKENS * bits // 16
                b = at(values, offset), values, at(ahead, offset)
                code_product(bits, square, False, (rows, operand, PAGE_TOKENS), b, at(out, lane), size, adds)
            adds = 1

    return Kernel(mix)


@cache
def _score_groups(bits: int, square: int) -> Kernel:
    def score(kv: Source, rows: int, head_size: int, queries: Floats, out: Floats, adds: int, scratch: Floats) -> None:
        own, other, page_stride, pages, begin, end = kv
        code_words = PAGE_TOKENS * head_size * bits // 16
        lows, operand = at(scratch, head_size), at(scratch, 2 * head_size)
        first_values = at(other, pages[begin // PAGE_TOKENS + 1] * page_stride)
        for start in range(begin - begin % GROUP_TOKENS, end, PAGE_TOKENS):
            page = start // PAGE_TOKENS + 1
            keys, following = at(own, pages[page] * page_stride), at(own, pages[page + 1] * page_stride)
            if start % GROUP_TOKENS == 0:
                _prefetch_factors(at(own, pages[page + 2] * page_stride), code_words, PAGE_TOKENS + head_size)
                _prefetch_factors(at(own, pages[page + 3] * page_stride), code_words, PAGE_TOKENS + head_size)
                for i in range(0, head_size, LANES):
                    steps = load_words(keys, code_words + PAGE_TOKENS + i, False)
                    store(scratch, i, steps * term_scales(bits, square, i))
                    store(lows, i, load_words(following, code_words + PAGE_TOKENS + i, False))
                _prepare(rows, queries, head_size, head_size, scratch, lows, operand)
            ahead = following
            if start + PAGE_TOKENS >= end:
                ahead = first_values
                _prefetch_factors(ahead, code_words, GROUP_TOKENS + head_size)
            for lane in range(0, PAGE_TOKENS, square):
                offset = lane * head_size * bits // 16
                a, b = (rows, operand, head_size), (at(keys, offset), at(keys, code_words + lane), at(ahead, offset))
                code_product(bits, square, True, a, b, at(out, start + lane), SPLIT_TOKENS, 0)

    return Kernel(score)


@cache
def _mix_groups(bits: int, square: int) -> Kernel:
    def mix(kv: Source, rows: int, head_size: int, weights: Floats, out: Floats, adds: int, scratch: Floats) -> None:
        own, other, page_stride, pages, begin, end = kv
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
                store(scratch, i, load_words(values, code_words + i, False) * term_scales(bits, square, i))
                store(lows, i, load_words(values, code_words + PAGE_TOKENS + i, False))
            _prepare(rows, at(weights, start), SPLIT_TOKENS, PAGE_TOKENS, scratch, lows, operand)
            for lane in range(0, head_size, square):
                is_late, offset = lane >= page_gains, lane * PAGE_TOKENS * bits // 16
                holder = at(own, pages[2 * group + 1 + is_late] * page_stride)
                gains = at(holder, code_words + GROUP_TOKENS + lane - is_late * page_gains)
                b = at(values, offset), gains, at(ahead, offset)
                code_product(bits, square, True, (rows, operand, PAGE_TOKENS), b, at(out, lane), size, adds)
            adds = 1

    return Kernel(mix)
