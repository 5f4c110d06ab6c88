"""Turns a lane's codes into their levels times the layout's unit, which f16 holds exactly.

Each reader fills the lane's words, in the order of `slabs.py`. It takes a `place` as in `records.py`, and the address
of the codebook in shared memory.
"""

from typing import Any

import numpy as np

from warmslot.kernels.cuda.matmul.records import record_reader, shifted
from warmslot.kernels.cuda.matmul.slabs import Slab, plane_places, plane_widths, top_bytes
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.layouts import Layout


def twice(value: float) -> int:
    """Returns a word with this f16 in both halves."""
    assert float(np.float16(value)) == value
    return int(np.float16(value).view(np.uint16)) * 0x10001


PLUS_1024 = twice(1024)
"""A small integer in the low bits of 1024.0 is that much more, so it becomes an f16 with no conversion."""


@device_function
def from_fp8(tops: Any) -> Any:
    """Takes an E4M3 byte at the top of each half. Moving all bits but the sign down by one gives 1/256 of it in f16."""
    return p.and_or(tops, 0x80008000, p.and_or(tops >> 1, 0x3F803F80, 0))


@device_function
def _held(constant: Any) -> Any:
    """Hides that a word is constant. The assembler would otherwise move it to a register anew for every look-up."""
    return p.word_at(constant, constant, p.thread_index() & 32)


def _bytes(layout: Layout, slab: Slab, zero: int) -> Any:
    read_codes, count, is_float = record_reader(slab.sections["low"]), slab.lane_words, layout.is_float
    unit, bias = twice(layout.unit), twice((-1024 - zero) * layout.unit)
    assert not is_float or layout.unit == 1

    @device_function
    def read(levels: Any, place: Any, codebook: Any) -> None:
        codes = read_codes(place)
        for i in range(count):
            if is_float:
                levels[i] = from_fp8(p.pick_bytes(codes[i >> 1], 0, 0x2404 + 0x1010 * (i & 1)))
            else:
                levels[i] = p.fma_f16x2(p.pick_bytes(codes[i >> 1], PLUS_1024, 0x5250 + 0x0101 * (i & 1)), unit, bias)

    return read


def _planes(layout: Layout, slab: Slab, zero: int) -> Any:
    """A code's low part stays where it is in its byte, and the conversion divides by that power of two."""
    (low_bits, high_bits), count = plane_widths(layout), slab.lane_words
    read_low = record_reader(slab.sections["low"])
    read_high = record_reader(slab.sections["high"]) if high_bits else read_low
    low_mask, high_mask = ((1 << low_bits) - 1) * 0x10001, ((1 << high_bits) - 1 << low_bits) * 0x10001
    high_places, is_half_word = plane_places(low_bits, high_bits or low_bits, count), high_bits * count == 8
    shifts = range(0, 8, low_bits)
    assert max(shifts) + layout.code_bits <= 10  # the bits of an f16's fraction
    factors = tuple(twice(layout.unit / (1 << shift)) for shift in shifts)
    biases = tuple(twice(layout.unit * (-(1024 >> shift) - zero)) for shift in shifts)

    @device_function
    def read(levels: Any, place: Any, codebook: Any) -> None:
        low = read_low(place)
        high = read_high(place) if high_bits else low
        for i in range(count):
            at = low_bits * i
            codes = p.and_or(low[at >> 4] >> (at & 8), low_mask << (at & 7), PLUS_1024)
            if high_bits:
                word = p.pick_bytes(high[0], 0, 0x4140) if is_half_word else high[high_places[i] >> 4]
                aligned = shifted(word, (at & 7) + low_bits - (high_places[i] & 15))
                codes = p.and_or(aligned, high_mask << (at & 7), codes)
            levels[i] = p.fma_f16x2(codes, factors[(at & 7) // low_bits], biases[(at & 7) // low_bits])

    return read


def _table_reader(layout: Layout) -> Any:
    """Holds the table in four constants. One instruction looks up four codes in each half of it, and one picks."""
    a, b, c, d = np.array([level + 128 for level in layout.table], np.uint8).view("<u4").tolist()
    unit, bias = twice(layout.unit), twice((-1024 - 128) * layout.unit)

    @device_function
    def look_up(levels: Any, eight: Any, lows: Any, tops: Any) -> None:
        """Each nibble of `lows` has a code's low three bits, and bit 2 of that nibble of `tops` has its fourth."""
        first, picks = 8 * (eight >> 1) + (eight & 1), p.and_or(tops, 0x44444444, 0x32103210)
        for i in range(2):
            either = p.pick_bytes(_held(a), b, lows >> 16 * i), p.pick_bytes(_held(c), d, lows >> 16 * i)
            four = p.pick_bytes(either[0], either[1], picks >> 16 * i)
            for j in range(2):
                levels[first + 4 * i + 2 * j] = p.fma_f16x2(
                    p.pick_bytes(four, PLUS_1024, 0x5150 + 0x0202 * j), unit, bias
                )

    return look_up


def _table(layout: Layout, slab: Slab) -> Any:
    read_codes, look_up, eights = record_reader(slab.sections["codes"]), _table_reader(layout), slab.lane_words // 4

    @device_function
    def read(levels: Any, place: Any, codebook: Any) -> None:
        codes = read_codes(place)
        for eight in range(eights):
            look_up(levels, eight, p.and_or(codes[eight], 0x77777777, 0), codes[eight] >> 1)

    return read


def _signed_table(tops: bytes, slab: Slab) -> Any:
    """Looks up the top byte of each f16, and gives it the code's sign. That takes about half the instructions."""
    read_codes, eights = record_reader(slab.sections["codes"]), slab.lane_words // 4
    a, b = np.frombuffer(tops, "<u4").tolist()

    @device_function
    def read(levels: Any, place: Any, codebook: Any) -> None:
        codes = read_codes(place)
        for eight in range(eights):
            first, lows = 8 * (eight >> 1) + (eight & 1), p.and_or(codes[eight], 0x77777777, 0)
            for i in range(2):
                four = p.and_or(codes[eight] << 4 * i, 0x80808080, p.pick_bytes(_held(a), b, lows >> 16 * i))
                for j in range(2):
                    levels[first + 4 * i + 2 * j] = p.pick_bytes(four, 0, 0x1404 + 0x2020 * j)

    return read


def _sign_reader(layout: Layout, slab: Slab) -> Any:
    """Makes a function that gives a word with all the lane's 32 signs."""
    read_signs, bits, has_parity = (
        record_reader(slab.sections["signs"]),
        slab.sections["signs"].record_bits,
        layout.has_parity,
    )
    mask = (1 << bits) - 1
    repeater = 1 if has_parity else 0xFFFFFFFF // mask
    assert bits in (2, 4, 28, 32)

    @device_function
    def read(place: Any) -> Any:
        signs = p.and_or(read_signs(place)[0], mask, 0) * repeater
        if not has_parity:
            return signs
        folded = signs ^ signs << 16
        folded ^= folded << 8
        return p.and_or(folded ^ folded << 4, 0xF0000000, signs)

    return read


def _codebook(layout: Layout, slab: Slab) -> Any:
    assert layout.entries and layout.codebook_shape and slab.lane_words == 16
    read_entries, read_signs = record_reader(slab.sections["entries"]), _sign_reader(layout, slab)
    look_up, width, columns = _table_reader(layout), layout.entries.width, layout.codebook_shape[1]
    in_eight, mask = 8 // columns, (1 << width) - 1

    @device_function
    def read(levels: Any, place: Any, codebook: Any) -> None:
        entries, signs = read_entries(place), read_signs(place)
        for eight in range(4):
            lows = 0
            for i in range(in_eight):
                at = ((2 * (eight & 1) + (eight >> 1)) * in_eight + i) * width
                entry = p.and_or(p.word_at(entries[at >> 5], entries[(at >> 5) + 1], at), mask, 0)
                lows += p.shared_word(codebook + 4 * entry) << 4 * columns * i
            look_up(levels, eight, lows, shifted(signs, 2 - eight))

    return read


def level_reader(layout: Layout, slab: Slab) -> Any:
    if not layout.codes:
        return _codebook(layout, slab)
    if layout.table:
        return _signed_table(tops, slab) if (tops := top_bytes(layout)) else _table(layout, slab)
    return (_bytes if layout.code_bits == 8 else _planes)(layout, slab, layout.codes.zero)
