"""Copies one side of a group's heads between a page and a blob, and shifts f16 keys. Strides count 16-bit words."""

from typing import NamedTuple

from numba import types

from warmslot.kernels.cpu.isa.emit import I64, LANES, SHORTS, Emitter, Value
from warmslot.kernels.cpu.isa.simd import MEMORY, at, helper, number, operation
from warmslot.kernels.cpu.kv_quant.kv_codes import read_codes, write_codes
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel, Words
from warmslot.kernels.paging import PAGE_TOKENS


class Geometry(NamedTuple):
    """Says where one side of a group's heads lies, in a page and in a blob."""

    layers: int
    heads: int
    head_size: int
    is_key: int
    head_stride: int  # in a page
    token_stride: int  # in a blob, like the next two
    layer_stride: int
    row_words: int


@operation(types.none, MEMORY, MEMORY)
def _copy_lanes(e: Emitter, source: Value, target: Value) -> None:
    e.store(e.load(SHORTS, source), target)


@operation(types.none, MEMORY, number, MEMORY, number)
def _transpose_square(e: Emitter, source: Value, source_stride: Value, target: Value, target_stride: Value) -> None:
    """Three rounds of zips transpose the four quarters, within halves of a vector; then two quarters change places."""
    half = LANES // 2
    rows = [e.load(SHORTS, e.b.gep(source, [e.b.mul(source_stride, I64(r))])) for r in range(LANES)]
    zips = [[side + at + i // 2 + i % 2 * LANES for side in (0, half) for i in range(half)] for at in (0, half // 2)]
    for _ in range(3):
        rows = [e.shuffle(rows[r], rows[r + half // 2], order) for r in range(LANES) if r % half < 4 for order in zips]
    for r in range(LANES):
        columns = range(r // half * half, r // half * half + half)
        row = e.shuffle(rows[r % half], rows[half + r % half], [*columns, *(LANES + c for c in columns)])
        e.store(row, e.b.gep(target, [e.b.mul(target_stride, I64(r))]))


@helper
def transpose(source: Words, source_stride: int, rows: int, columns: int, target: Words, target_stride: int) -> None:
    for r in range(0, rows, LANES):
        for c in range(0, columns, LANES):
            square, mirrored = at(source, r * source_stride + c), at(target, c * target_stride + r)
            if r + LANES <= rows and c + LANES <= columns:
                _transpose_square(square, source_stride, mirrored, target_stride)
                continue
            for i in range(min(LANES, rows - r)):
                for j in range(min(LANES, columns - c)):
                    mirrored[j * target_stride + i] = square[i * source_stride + j]


@Kernel
def move_floats(side: Words, blob: Words, offset: int, count: int, into_page: int, geometry: Geometry) -> None:
    layers, heads, head_size, is_key, head_stride, token_stride, layer_stride, row_words = geometry
    for index in range(layers * heads):
        inside = at(side, index * head_stride)
        outside = at(blob, index // heads * layer_stride + index % heads * row_words)
        if not is_key:
            for token in range(count):
                inner, outer = at(inside, (offset + token) * head_size), at(outside, token * token_stride)
                source, target = (outer, inner) if into_page else (inner, outer)
                for i in range(0, head_size, LANES):
                    _copy_lanes(at(source, i), at(target, i))
        elif into_page:
            transpose(outside, token_stride, count, head_size, at(inside, offset), PAGE_TOKENS)
        else:
            transpose(at(inside, offset), PAGE_TOKENS, head_size, count, outside, token_stride)


@Kernel
def move_codes(
    side: Words,
    blob: Words,
    offset: int,
    count: int,
    into_page: int,
    geometry: Geometry,
    bits: int,
    square: int,
    flip: int,
    code_places: Ints,
    factor_places: Ints,
    matrix: Floats,
) -> None:
    """A blob that this fills must start as zeros. A page's code is the blob's with the bits of `flip` flipped."""
    layers, heads, head_size, is_key, head_stride, token_stride, layer_stride, row_words = geometry
    terms, lanes = (head_size, PAGE_TOKENS) if is_key else (PAGE_TOKENS, head_size)
    channel_step, token_step = (PAGE_TOKENS, 1) if is_key else (1, head_size)
    for index in range(layers * heads):
        inside = at(side, index * head_stride)
        outside = at(blob, index // heads * layer_stride + index % heads * row_words)
        if not into_page:
            read_codes(inside, bits, square, terms, lanes, matrix)
        for token in range(offset, offset + count):
            row, codes = at(outside, (token - offset) * token_stride), at(matrix, token * token_step)
            for channel in range(head_size):
                place = code_places[channel]
                low, high, shift = place >> 4, place + bits - 1 >> 4, place & 15
                if into_page:
                    both = int(row[low]) | int(row[high]) << 16
                    codes[channel * channel_step] = (both >> shift & (1 << bits) - 1) ^ flip
                else:
                    code = (int(codes[channel * channel_step]) ^ flip) << shift
                    row[low] |= code
                    if high > low:
                        row[high] |= code >> 16
            for factor in range(row_words - head_size * bits // 16):
                places = at(factor_places, 3 * factor)
                inner, outer = at(inside, places[1] + token * places[2]), at(row, places[0])
                source, target = (outer, inner) if into_page else (inner, outer)
                target[0] = source[0]
        if into_page:
            write_codes(inside, bits, square, terms, lanes, matrix, lanes, is_key, (offset, offset + count))


@operation(types.none, MEMORY, MEMORY, types.float32, types.float32, number, number)
def _rotate_lanes(e: Emitter, low: Value, high: Value, cos: Value, sin: Value, first: Value, end: Value) -> None:
    b, cos, sin = e.b, e.splat(cos), e.splat(sin)
    chosen = e.lanes_between(first, end)
    x, y = e.load_floats("f16", low), e.load_floats("f16", high)
    for pointer, lanes in (low, b.fsub(b.fmul(x, cos), b.fmul(y, sin))), (high, b.fadd(b.fmul(y, cos), b.fmul(x, sin))):
        e.store(b.select(chosen, e.to_f16(lanes), e.load(SHORTS, pointer)), pointer)


@Kernel
def rotate_keys(page: Words, angles: Floats, layer_pairs: Ints, first: int, end: int, geometry: Geometry) -> None:
    layers, heads, head_size, _, head_stride, _, _, _ = geometry
    for index in range(layers * heads):
        pairs = layer_pairs[index // heads]
        for pair in range(pairs):
            cos = angles[index // heads * head_size + pair]
            sin = angles[index // heads * head_size + head_size // 2 + pair]
            for token in range(first - first % LANES, end, LANES):
                low = at(page, index * head_stride + pair * PAGE_TOKENS + token)
                _rotate_lanes(low, at(low, pairs * PAGE_TOKENS), cos, sin, first - token, end - token)
