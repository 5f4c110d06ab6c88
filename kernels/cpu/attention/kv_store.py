"""Writes a step's keys or values to their own rows of pages, as floats or in blocks, and spreads heads."""

import math

from warmslot.kernels.cpu.isa.emit import LANES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import (
    at,
    fma,
    helper,
    lanes_type,
    load,
    max_lanes,
    maximum,
    minimum,
    nearest,
    operation,
    scatter_halves,
    splat,
    store,
    store_half,
    store_halves,
    sum_lanes,
)
from warmslot.kernels.cpu.kv_quant.kv_codes import write_codes
from warmslot.kernels.cpu.runtime.kernel import Floats, Halves, Ints, Kernel, Longs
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
def hadamard(first: int, last: int, thread: int, x: Floats, stride: int, width: int, size: int) -> None:
    """Each `size` of a row's first columns, in place. Work units are rows."""
    scale = splat(1 / math.sqrt(size))
    for row in range(first, last):
        own, gap = at(x, row * stride), LANES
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
    first: int,
    last: int,
    thread: int,
    x: Floats,
    x_stride: int,
    positions: Ints,
    row_pages: Ints,
    side: Halves,
    head_stride: int,
    page_stride: int,
    heads: int,
    head_size: int,
    is_key: int,
    is_bf16: int,
) -> None:
    """Work units are rows."""
    for row in range(first, last):
        token = positions[row] % PAGE_TOKENS
        for head in range(heads):
            source, target = (
                at(x, row * x_stride + head * head_size),
                at(side, row_pages[row] * page_stride + head * head_stride),
            )
            for i in range(0, head_size, LANES):
                if is_key:
                    scatter_halves(target, i * PAGE_TOKENS + token, PAGE_TOKENS, load(source, i), is_bf16)
                else:
                    store_halves(target, token * head_size + i, load(source, i), is_bf16)


@helper
def _round_block(block: Floats, bits: int, codes: Floats) -> float:
    """Answers with its scale."""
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
    return (
        positions[row] % LANES > 0 and positions[row] == positions[row - 1] + 1 and row_pages[row] == row_pages[row - 1]
    )


@Kernel
def store_blocks(
    first: int,
    last: int,
    thread: int,
    x: Floats,
    x_stride: int,
    positions: Ints,
    row_pages: Ints,
    side: Halves,
    head_stride: int,
    page_stride: int,
    row_count: Longs,
    head_size: int,
    is_key: int,
    bits: int,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """Work units are (head, row). Up to 16 tokens partial words, so the first of those writes them all."""
    rows, codes = row_count[0], at(scratch, thread * scratch_stride)
    matrix, code_words = at(codes, BLOCK_CHANNELS), PAGE_TOKENS * head_size * bits // 16
    terms, lanes = (head_size, PAGE_TOKENS) if is_key else (PAGE_TOKENS, head_size)
    for unit in range(first, last):
        head, row = divmod(unit, rows)
        if row and _continues(positions, row_pages, row):
            continue
        target = at(side, row_pages[row] * page_stride + head * head_stride)
        start = token = positions[row] % PAGE_TOKENS
        while token == start or (row < rows and _continues(positions, row_pages, row)):
            for i in range(0, head_size, BLOCK_CHANNELS):
                block = at(x, row * x_stride + head * head_size + i)
                scale = _round_block(block, bits, codes if is_key else at(matrix, token * head_size + i))
                store_half(target, code_words + i // BLOCK_CHANNELS * PAGE_TOKENS + token, scale)
                for j in range(BLOCK_CHANNELS * is_key):
                    matrix[(i + j) * PAGE_TOKENS + token] = codes[j]
            row, token = row + 1, token + 1
        write_codes(target, bits, BLOCK_CHANNELS, terms, lanes, matrix, lanes, is_key, (start, token))
