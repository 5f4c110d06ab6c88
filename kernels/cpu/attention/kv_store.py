"""Writes a step's keys or values to their rows of pages, as floats or in blocks, and applies the Hadamard rotation."""

import math

from warmslot.kernels.cpu.isa.emit import LANES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import (
    at,
    fma,
    head_at,
    helper,
    lanes_type,
    load,
    max_lanes,
    maximum,
    minimum,
    nearest,
    operation,
    row_at,
    scatter_words,
    splat,
    store,
    store_f16,
    store_words,
    sum_lanes,
)
from warmslot.kernels.cpu.kv_quant.kv_codes import write_codes
from warmslot.kernels.cpu.runtime.kernel import Floats, Heads, Ints, Kernel, Longs, Rows, Work
from warmslot.kernels.kv_codec import MIN_STEP
from warmslot.kernels.kv_format import BLOCK_CHANNELS
from warmslot.kernels.paging import PAGE_TOKENS


@operation(lanes_type, lanes_type)
def _hadamard_lanes(e: Emitter, x: Value) -> Value:
    for gap in 1, 2, 4, 8:
        partner = e.shuffle(x, x, (lane ^ gap for lane in range(LANES)))
        order = (lane + LANES * bool(lane & gap) for lane in range(LANES))
        x = e.shuffle(e.b.fadd(x, partner), e.b.fsub(partner, x), order)
    return x


@Kernel
def hadamard(work: Work, x: Rows, width: int, size: int) -> None:
    """Rotates each `size` of a row's first `width` columns, in place. Work units are rows."""
    scale = splat(1 / math.sqrt(size))
    for row in range(work.first, work.last):
        own, gap = row_at(x, row), LANES
        for i in range(0, width, LANES):
            store(own, i, _hadamard_lanes(load(own, i)))
        while gap < size:
            for i in range(0, width, LANES):
                if not i & gap:
                    low, high = load(own, i), load(own, i + gap)
                    store(own, i, low + high)
                    store(own, i + gap, low - high)
            gap *= 2
        for i in range(0, width, LANES):
            store(own, i, load(own, i) * scale)


@Kernel
def store_floats(
    work: Work,
    x: Rows,
    positions: Ints,
    row_pages: Ints,
    row_count: Longs,
    side: Heads,
    head_size: int,
    is_key: int,
    is_bf16: int,
) -> None:
    """Work units are (head, row), because the keys of neighbouring rows share their cache lines."""
    for unit in range(work.first, work.last):
        head, row = unit // row_count[0], unit % row_count[0]
        token = positions[row] % PAGE_TOKENS
        source, target = at(row_at(x, row), head * head_size), head_at(side, row_pages[row], head)
        for i in range(0, head_size, LANES):
            if is_key:
                scatter_words(target, i * PAGE_TOKENS + token, PAGE_TOKENS, load(source, i), is_bf16)
            else:
                store_words(target, token * head_size + i, load(source, i), is_bf16)


@helper
def _round_block(block: Floats, bits: int, codes: Floats) -> float:
    """Writes a block's codes, and returns its scale."""
    a, b, zero = load(block, 0), load(block, LANES), 1 << bits - 1
    highest, lowest = max_lanes(maximum(a, b)), -max_lanes(splat(0) - minimum(a, b))
    peak = highest if highest > -lowest else lowest
    if highest == -lowest:
        for i in range(BLOCK_CHANNELS - 1, -1, -1):
            peak = block[i] if abs(block[i]) == highest else peak
    inverse = splat(-zero) / splat(peak) if abs(peak) > MIN_STEP else splat(0)
    products = squares = splat(0)
    for i in range(0, BLOCK_CHANNELS, LANES):
        levels = minimum(maximum(nearest(load(block, i) * inverse), splat(-zero)), splat(zero - 1))
        products, squares = fma(load(block, i), levels, products), fma(levels, levels, squares)
        store(codes, i, levels + splat(zero))
    return sum_lanes(products) / max(1, sum_lanes(squares))


@helper
def _continues(positions: Ints, row_pages: Ints, row: int) -> bool:
    """Tells whether a row follows the one before it within the same 16 tokens of a page."""
    position = positions[row]
    return position % LANES > 0 and position == positions[row - 1] + 1 and row_pages[row] == row_pages[row - 1]


@Kernel
def store_blocks(
    work: Work,
    x: Rows,
    positions: Ints,
    row_pages: Ints,
    side: Heads,
    row_count: Longs,
    head_size: int,
    is_key: int,
    bits: int,
    scratch: Rows,
) -> None:
    """Work units are (head, row). Up to 16 tokens share their words, so the first of those writes them all."""
    rows, codes = row_count[0], row_at(scratch, work.thread)
    matrix, code_words = at(codes, BLOCK_CHANNELS), PAGE_TOKENS * head_size * bits // 16
    terms, lanes = (head_size, PAGE_TOKENS) if is_key else (PAGE_TOKENS, head_size)
    for unit in range(work.first, work.last):
        head, row = divmod(unit, rows)
        if row and _continues(positions, row_pages, row):
            continue
        target = head_at(side, row_pages[row], head)
        start = token = positions[row] % PAGE_TOKENS
        while token == start or (row < rows and _continues(positions, row_pages, row)):
            for i in range(0, head_size, BLOCK_CHANNELS):
                block = at(row_at(x, row), head * head_size + i)
                scale = _round_block(block, bits, codes if is_key else at(matrix, token * head_size + i))
                store_f16(target, code_words + i // BLOCK_CHANNELS * PAGE_TOKENS + token, scale)
                for j in range(BLOCK_CHANNELS * is_key):
                    matrix[(i + j) * PAGE_TOKENS + token] = codes[j]
            row, token = row + 1, token + 1
        write_codes(target, bits, BLOCK_CHANNELS, terms, lanes, matrix, lanes, is_key, (start, token))
