"""Reads the weight fragments of `packing.py` into shared memory, and from there as f16 into registers.

A lane has eight words of a fragment. Word 4 * s + 2 * c + h holds two neighbouring columns of row 8 * h + g.
"""

from typing import Any

import numpy as np

from warmslot.kernels.cuda.matmul.packing import FRAGMENT_BYTES, Q8_0, TILE_ROWS
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers
from warmslot.kernels.layouts import BLOCK, LAYOUTS, Layout, WeightType

WARP_COPY_BYTES = 32 * 16
_PLANE_BYTES = TILE_ROWS * BLOCK // 8  # the bytes that each bit of a code takes in a fragment
_FIELD_BYTES = TILE_ROWS * 2  # the bytes of one group's scales, or of its offsets


def shared_tile_bytes(kind: WeightType, blocks: int) -> int:
    return -(-blocks * FRAGMENT_BYTES[kind] // WARP_COPY_BYTES) * WARP_COPY_BYTES


@device_function
def copy_fragments(address: Any, weights: Any, start: Any, count: Any, room: Any, lane: Any) -> None:
    """A warp starts to copy `count` bytes, and fills the rest of `room` with zeros. `room` is constant."""
    left = np.int32(count - 16 * lane)
    for offset in range(0, room, WARP_COPY_BYTES):
        p.copy_async(address + 16 * lane + offset, weights, start + 16 * lane + offset, left > offset)


def _twice(value: float) -> int:
    return int(np.float16(value).view(np.uint16)) * 0x10001


# A small integer in the low bits of 1024.0 is that much more, so it becomes an f16 with no conversion.
_PLUS_1024, _MINUS_1024, _ONES, _MINUS_1152 = _twice(1024), _twice(-1024), _twice(1), _twice(-1024 - 128)
_NO_OFFSETS = (np.uint32(_twice(-0.0)),) * 2


@device_function
def _from_bytes(levels: Any, first: Any, four: Any, bias: Any) -> None:
    """Converts four bytes to f16, and adds 1024 and `bias` to each."""
    for h in range(2):
        levels[first + h] = p.fma_f16x2(p.pick_bytes(four, _PLUS_1024, 0x5150 + 0x0202 * h), _ONES, bias)


def _byte_levels(layout: Layout) -> Any:
    bias = _twice(-1024 - layout.zero)

    @device_function
    def read(levels: Any, fragment: Any, lane: Any) -> None:
        words = p.shared_4_words(fragment + 16 * lane)
        for i in range(4):
            _from_bytes(levels, 2 * i, words[i], bias)

    return read


@device_function
def _fp8_levels(levels: Any, fragment: Any, lane: Any) -> None:
    """Puts each byte at the top of an f16, and moves all its bits but the sign down by one."""
    words = p.shared_4_words(fragment + 16 * lane)
    for i in range(8):
        both = p.pick_bytes(words[i >> 1], 0, 0x1404 + 0x2020 * (i & 1))
        levels[i] = p.and_or(both, 0x80008000, p.and_or(both >> 1, 0x3F803F80, 0))


def _table_levels(layout: Layout) -> Any:
    """Holds the table in four constants. One instruction looks up four codes in each half of it, and one picks."""
    assert layout.planes == (4,)
    a, b, c, d = np.array([level + 128 for level in layout.table], np.uint8).view("<u4").tolist()

    @device_function
    def read(levels: Any, fragment: Any, lane: Any) -> None:
        words = p.shared_2_words(fragment + 8 * lane)
        for s in range(2):
            entries, picks = p.and_or(words[s], 0x77777777, 0), p.and_or(words[s] >> 1, 0x44444444, 0x32103210)
            for i in range(2):
                low, high = p.pick_bytes(a, b, entries >> 16 * i), p.pick_bytes(c, d, entries >> 16 * i)
                _from_bytes(levels, 4 * s + 2 * i, p.pick_bytes(low, high, picks >> 16 * i), _MINUS_1152)

    return read


@device_function
def _plane_of_4(plane: Any, lane: Any) -> Any:
    return p.shared_2_words(plane + 8 * lane)


@device_function
def _plane_of_2(plane: Any, lane: Any) -> Any:
    word = p.shared_word(plane + 4 * lane)
    return word, word


@device_function
def _plane_of_1(plane: Any, lane: Any) -> Any:
    even, odd = p.shared_2_words(plane + 2 * (lane & 28))
    word = p.pick_bytes(even, odd, 0x0400 + 0x0101 * (lane & 3))
    return word, word


_READ_PLANE = {4: _plane_of_4, 2: _plane_of_2, 1: _plane_of_1}
"""These read a bit plane. A lane's word i has its fields in result i // 4, at bit width * i % 16 of each half."""


def _code_levels(layout: Layout) -> Any:
    """A low field stays where it is in its byte, and the conversion divides by that power of two."""
    low_bits, high_bits = (*layout.planes, 0)[:2]
    read_low, read_high = _READ_PLANE[low_bits], _READ_PLANE[high_bits or low_bits]
    low_mask, high_mask = ((1 << low_bits) - 1) * 0x10001, ((1 << high_bits) - 1 << low_bits) * 0x10001
    places = [low_bits * i % 8 for i in range(8)]
    assert len(layout.planes) <= 2 and max(places) + sum(layout.planes) <= 10  # the bits of an f16's fraction
    factors = tuple(_twice(2.0**-place) for place in places)
    biases = tuple(_twice(-(1024 >> place) - layout.zero) for place in places)

    @device_function
    def read(levels: Any, fragment: Any, lane: Any) -> None:
        low = read_low(fragment, lane)
        high = read_high(fragment + low_bits * _PLANE_BYTES, lane) if high_bits else low
        for i in range(8):
            place = low_bits * i & 7
            codes = p.and_or(low[i >> 2] >> (low_bits * i & 8), low_mask << place, _PLUS_1024)
            if high_bits:
                up = place + low_bits - (high_bits * i & 15)
                codes = p.and_or(high[i >> 2] << max(up, 0) >> max(-up, 0), high_mask << place, codes)
            levels[i] = p.fma_f16x2(codes, factors[i], biases[i])

    return read


@device_function
def _field(address: Any, lane: Any) -> Any:
    """Returns the scale or offset of row g and that of row g + 8, each in both halves of a word."""
    both = p.shared_word(address + (lane & 28))
    return p.pick_bytes(both, both, 0x1010), p.pick_bytes(both, both, 0x3232)


@device_function
def _float_field(address: Any, lane: Any) -> Any:
    """Is like `_field`, for scales that are stored as float32."""
    first, second = p.shared_2_words(address + 2 * (lane & 28))
    upper, lower = p.bits_float(first), p.bits_float(second)
    return p.pack_f16(upper, upper), p.pack_f16(lower, lower)


@device_function
def _subtract_zero_points(levels: Any, address: Any, lane: Any) -> None:
    four = p.shared_word(address + (lane >> 1 & 12))
    for h in range(2):
        lowered = p.pick_bytes(four, _MINUS_1024, 0x5050 + 0x0101 * ((lane >> 1 & 2) + h))  # -1024 - the zero point
        negated = p.fma_f16x2(lowered, _ONES, _PLUS_1024)
        for i in range(4):
            levels[2 * i + h] = p.fma_f16x2(levels[2 * i + h], _ONES, negated)


def _quantised(layout: Layout) -> Any:
    """Levels are exact in f16, so a weight is rounded once. FP8's scale is rounded to f16 before that."""
    levels_of = _byte_levels if layout.planes == (8,) else _table_levels if layout.table else _code_levels
    read_levels, read_scales = (_fp8_levels, _float_field) if layout.is_float else (levels_of(layout), _field)
    is_halved, has_offsets, has_zero_points = layout.groups == 2, layout.offset_bytes == 2, layout.has_zero_points
    scales_at = sum(layout.planes) * _PLANE_BYTES
    offsets_at = scales_at + layout.groups * _FIELD_BYTES
    assert layout.groups <= (1 if has_zero_points or layout.is_float else 2)

    @device_function
    def read(fragment: Any, lane: Any) -> Any:
        words = registers(8, np.uint32(0))
        read_levels(words, fragment, lane)
        if has_zero_points:
            _subtract_zero_points(words, fragment + offsets_at, lane)
        scales, offsets = _NO_OFFSETS, _NO_OFFSETS
        for s in range(2):
            if s == 0 or is_halved:
                scales = read_scales(fragment + scales_at + s * _FIELD_BYTES, lane)
                if has_offsets:
                    offsets = _field(fragment + offsets_at + s * _FIELD_BYTES, lane)
            for i in range(4):
                words[4 * s + i] = p.fma_f16x2(words[4 * s + i], scales[i & 1], offsets[i & 1])
        return (words[0], words[1], words[2], words[3]), (words[4], words[5], words[6], words[7])

    return read


@device_function
def _read_floats(fragment: Any, lane: Any) -> Any:
    return p.shared_4_words(fragment + 16 * lane), p.shared_4_words(fragment + 16 * lane + 512)


READ_FRAGMENT = {"f16": _read_floats, "bf16": _read_floats, "q8_0": _quantised(Q8_0)}
"""Maps each weight type to the function that loads a fragment from shared memory as the operands of two mma."""
READ_FRAGMENT |= {kind: _quantised(layout) for kind, layout in LAYOUTS.items()}
