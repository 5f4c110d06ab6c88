"""Holds the steps that all unpackers share: splitting a stored block into fields, and writing a layout's blocks.

A piece of a matrix is first transposed into 32-bit words by blocks, so that each of numpy's loops runs over all the
blocks and moves four codes at a time. The shape of `codes` is (blocks of 32 columns in a stored block, 8, stored
blocks), with a column's code in each byte.
"""

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.layouts import LAYOUTS, WeightType

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

BAD_SCALE = "it has a scale that is no number, or too large for float16"

_ONES = 0x01010101
_F16_EXPONENT = 0x7C00  # these bits are all set in an infinity or a NaN


def as_words(stored: Bytes) -> Words:
    return np.ascontiguousarray(stored.view(np.uint32).T)


def split_fields(words: NDArray, bits: int, ones: int = _ONES) -> NDArray:
    """Splits each byte into fields of so many bits, from the low end, along a new axis before the last two."""
    shifts = np.arange(0, 8, bits, dtype=words.dtype)[:, None, None]
    fields = words[..., None, :, :] >> shifts
    fields &= ones * ((1 << bits) - 1)
    return fields


def small_fields(stored: Bytes, bits: int) -> Bytes:
    """Splits single bytes. The result has the shape (fields of a byte, bytes, stored blocks)."""
    return split_fields(np.ascontiguousarray(stored.T), bits, ones=1)


def in_turn(fields: NDArray) -> NDArray:
    """Orders the result of `small_fields` so that all the fields of a byte come before those of the next."""
    return fields.swapaxes(0, 1).reshape(-1, fields.shape[-1])


def f16_at(stored: Bytes, at: int) -> NDArray[np.float32]:
    return stored[:, at : at + 2].view(np.float16)[:, 0].astype(np.float32)


def rounded(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounds scales to float16. They overflow only where the weights are in the thousands."""
    f16_bits = values.astype(np.float16, order="C").view(np.uint16)
    if (f16_bits & _F16_EXPONENT).max() == _F16_EXPONENT:
        raise OverflowError(BAD_SCALE)
    return f16_bits


def write_blocks(out: Bytes, kind: WeightType, codes: Words, *head: NDArray[np.float32]) -> None:
    """`head` is the scales and any offsets, each as (groups in a stored block, stored blocks)."""
    layout, count = LAYOUTS[kind], codes.shape[-1]
    codes = codes.reshape(-1, 8, count)
    f16_bits = np.concatenate([rounded(part).reshape(len(codes), layout.groups, count) for part in head], axis=1)
    words = [f16_bits[:, ::2] | f16_bits[:, 1::2].astype(np.uint32) << 16]
    low_bits = 0
    for bits in layout.planes:
        fields = (codes >> low_bits if low_bits else codes) & _ONES * ((1 << bits) - 1)
        fields = fields.reshape(len(codes), -1, bits, count)
        fields <<= np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
        words.append(np.bitwise_or.reduce(fields, axis=1))
        low_bits += bits
    out.reshape(count, -1).view(np.uint32)[:] = np.concatenate(words, axis=1).reshape(-1, count).T
