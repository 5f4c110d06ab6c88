"""Reads a lane's records from the slabs of `slabs.py`, once they are in shared memory.

A reader takes a `place`: the addresses of a slab's head and of one of its fragments, that fragment's number in the
slab, and the lane. It returns four words, which begin with the record's bits. What follows those is undefined.
"""

import math
from typing import Any

import numpy as np

from warmslot.kernels.cuda.matmul.slabs import Section
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers

NO_BITS = np.uint32(0)
OVERREAD_BYTES = 4
"""A reader may load this much beyond a section, and then ignores it."""


def record_reader(section: Section) -> Any:
    """A record of one, two or four whole words takes one load. Any other is shifted out of the words that it spans."""
    is_in_head, at, step, bits, sharers = section
    base, lane_shift = int(not is_in_head), sharers.bit_length() - 1
    spanned = -(-(bits + 32 - math.gcd(bits, 32)) // 32)
    assert bits == 128 or bits <= 96

    @device_function
    def read_words(place: Any) -> Any:
        address = place[base] + at + place[2] * step + (place[3] >> lane_shift) * (bits // 8)
        if bits == 128:
            return p.shared_4_words(address)
        first, second = p.shared_2_words(address) if bits == 64 else (p.shared_word(address), NO_BITS)
        return first, second, NO_BITS, NO_BITS

    @device_function
    def read_bits(place: Any) -> Any:
        start, words = (place[3] >> lane_shift) * bits, registers(4, NO_BITS)
        for i in range(spanned):
            words[i] = p.shared_word(place[base] + at + place[2] * step + (start >> 5) * 4 + 4 * i)
        a, b, c, d = words[0], words[1], words[2], words[3]
        return p.word_at(a, b, start), p.word_at(b, c, start), p.word_at(c, d, start), NO_BITS

    return read_words if bits in (32, 64, 128) else read_bits


@device_function
def shifted(word: Any, up: Any) -> Any:
    """Shifts by a constant, which may be negative."""
    return word << max(up, 0) >> max(-up, 0)
