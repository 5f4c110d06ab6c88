"""Unpacks the types that a layout was made for.

Every code keeps its value. Where a type scales in two steps, their product is rounded to f16.
"""

import numpy as np
from numpy.typing import NDArray

from warmslot.models.quant.blocks import (
    BAD_SCALE,
    Bytes,
    Words,
    as_words,
    f16_at,
    in_turn,
    rounded,
    small_fields,
    split_fields,
    write_blocks,
)


def _write_nibbles(out: Bytes, scales: NDArray[np.uint16], nibbles: Bytes) -> None:
    """Writes the blocks of a type whose 16 bytes of codes are in the layout's order already."""
    out[:, :2].view(np.uint16)[:, 0] = scales.ravel()
    out[:, 2:].view("V16")[:, 0] = nibbles.view("V16").ravel()


def _five_bit_codes(stored: Bytes) -> Words:
    """Joins a word that has each column's top bit with 16 bytes of nibbles."""
    words = as_words(stored)
    fours = words[0] >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15
    top_bits = fours * 0x00204081 & 0x01010101  # the product moves each of four bits into a byte of its own
    return split_fields(words[1:], 4).reshape(8, -1) | top_bits << 4


def q5_0(stored: Bytes, out: Bytes) -> None:
    scale = f16_at(stored, 0)
    write_blocks(out, "q5_1", _five_bit_codes(stored[:, 2:]), scale, -16 * scale)


def q5_1(stored: Bytes, out: Bytes) -> None:
    write_blocks(out, "q5_1", _five_bit_codes(stored[:, 4:]), f16_at(stored, 0), f16_at(stored, 2))


def _six_bit_head(stored: Bytes) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Q4_K and Q5_K store two f16 with eight 6-bit factors each. The last four are stored in the spare bits."""
    packed = np.ascontiguousarray(stored[:, 4:16].T).reshape(3, 4, -1)
    scales, minima = np.concatenate(
        [packed[:2] & 63, split_fields(packed[2], 4, ones=1) | packed[:2] >> 6 << 4], axis=1
    )
    return scales * f16_at(stored, 0), minima * -f16_at(stored, 2)


def q4_k(stored: Bytes, out: Bytes) -> None:
    codes = split_fields(as_words(stored[:, 16:]).reshape(4, 8, -1), 4)
    write_blocks(out, "q4_1", codes, *_six_bit_head(stored))


def q5_k(stored: Bytes, out: Bytes) -> None:
    words = as_words(stored[:, 16:]).reshape(5, 8, -1)
    codes = split_fields(words[1:], 4).reshape(8, 8, -1) | split_fields(words[0], 1) << 4
    write_blocks(out, "q5_1", codes, *_six_bit_head(stored))


def q6_k(stored: Bytes, out: Bytes) -> None:
    words = as_words(stored[:, :192])
    codes = (
        split_fields(words[:32].reshape(2, 16, -1), 4).reshape(2, 4, 8, -1)
        | split_fields(words[32:].reshape(2, 8, -1), 2) << 4
    )
    write_blocks(out, "q6_h", codes, np.ascontiguousarray(stored[:, 192:208].view(np.int8).T) * f16_at(stored, 208))


def q3_k(stored: Bytes, out: Bytes) -> None:
    words = as_words(stored[:, :96]).reshape(3, 8, -1)
    codes = split_fields(words[1:], 2).reshape(8, 8, -1) | split_fields(words[0], 1) << 2
    low, high = small_fields(stored[:, 96:104], 4), small_fields(stored[:, 104:108], 2)
    factors = (low.reshape(16, -1) | high.reshape(16, -1) << 4).view(np.int8) - 32
    write_blocks(out, "q3_h", codes, factors * f16_at(stored, 108))


def q2_k(stored: Bytes, out: Bytes) -> None:
    scales, minima = small_fields(stored[:, :16], 4)
    codes = split_fields(as_words(stored[:, 16:80]).reshape(2, 8, -1), 2)
    write_blocks(out, "q2_h", codes, scales * f16_at(stored, 80), minima * -f16_at(stored, 82))


def iq4_xs(stored: Bytes, out: Bytes) -> None:
    high, low = in_turn(small_fields(stored[:, 2:4], 2)), in_turn(small_fields(stored[:, 4:8], 4))
    factors = (low | high << 4).view(np.int8) - 32
    _write_nibbles(out, rounded((factors * f16_at(stored, 0)).T), stored[:, 8:])


_LARGEST_EXPONENT = 143
_MXFP4_SCALES = np.ldexp(1.0, np.arange(_LARGEST_EXPONENT + 1) - 128).astype(np.float16).view(np.uint16)
"""They are halved, as the levels are doubled. One below 2^-24 becomes 0: such a block's weights are under 4e-7."""


def mxfp4(stored: Bytes, out: Bytes) -> None:
    if stored[:, 0].max() > _LARGEST_EXPONENT:
        raise OverflowError(BAD_SCALE)
    _write_nibbles(out, _MXFP4_SCALES.take(stored[:, 0]), stored[:, 1:])
