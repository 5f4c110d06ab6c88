"""From the blocks of GGUF's types to the kernels' layouts.

Every code keeps its value. Where a type scales in two steps, their product is rounded to f16.

A piece of a matrix is first transposed into 32-bit words by blocks, so that each of numpy's loops runs over all the
blocks and moves four codes at a time. `codes` below is (blocks of 32 columns in a stored block, 8, stored blocks),
with a column's code in each byte.
"""

from collections.abc import Callable

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from warmslot.kernels.weights import LAYOUTS, WeightType

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

VERSION = 1
"""Raise it with any change to the bytes that come out, since stored pages are named after it."""

SUPPORTED_TYPES: dict[TensorType, WeightType] = {
    TensorType.F32: "f32",
    TensorType.F16: "f16",
    TensorType.BF16: "bf16",
    TensorType.Q8_0: "q8_0",
    TensorType.Q6_K: "q6_h",
    TensorType.Q5_K: "q5_1",
    TensorType.Q5_1: "q5_1",
    TensorType.Q5_0: "q5_1",
    TensorType.Q4_K: "q4_1",
    TensorType.Q4_1: "q4_1",
    TensorType.Q4_0: "q4_0",
    TensorType.IQ4_NL: "nl4",
    TensorType.IQ4_XS: "nl4",
    TensorType.MXFP4: "fp4",
    TensorType.Q3_K: "q3_h",
    TensorType.Q2_K: "q2_h",
}
SUPPORTED_TYPE_NAMES = ", ".join(kind.name for kind in SUPPORTED_TYPES)

_ONES = 0x01010101
_HALF_EXPONENT = 0x7C00  # all set in an infinity or a NaN
_BAD_SCALE = "it has a scale that is no number, or too large for float16"


def unsupported(type_name: str) -> str:
    return f"{type_name} weights are not supported (supported: {SUPPORTED_TYPE_NAMES})"


def _words(stored: Bytes) -> Words:
    return np.ascontiguousarray(stored.view(np.uint32).T)


def _fields(words: NDArray, bits: int, ones: int = _ONES) -> NDArray:
    """Splits each byte into fields of so many bits, from the low end, along a new axis before the last two."""
    shifts = np.arange(0, 8, bits, dtype=words.dtype)[:, None, None]
    fields = words[..., None, :, :] >> shifts
    fields &= ones * ((1 << bits) - 1)
    return fields


def _small_fields(stored: Bytes, bits: int) -> Bytes:
    """(fields of a byte, bytes, blocks)."""
    return _fields(np.ascontiguousarray(stored.T), bits, ones=1)


def _half_at(stored: Bytes, at: int) -> NDArray[np.float32]:
    return stored[:, at : at + 2].view(np.float16)[:, 0].astype(np.float32)


def _rounded(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """An f16 times an integer cannot underflow, and it overflows only where the weights are in the thousands."""
    halves = values.astype(np.float16, order="C").view(np.uint16)
    if (halves & _HALF_EXPONENT).max() == _HALF_EXPONENT:
        raise OverflowError(_BAD_SCALE)
    return halves


def _write(out: Bytes, kind: WeightType, codes: Words, *head: NDArray[np.float32]) -> None:
    """`head` is the scales and any offsets, each as (groups in a stored block, stored blocks)."""
    layout, count = LAYOUTS[kind], codes.shape[-1]
    codes = codes.reshape(-1, 8, count)
    halves = np.concatenate([_rounded(part).reshape(len(codes), layout.groups, count) for part in head], axis=1)
    words = [halves[:, ::2] | halves[:, 1::2].astype(np.uint32) << 16]
    low_bits = 0
    for bits in layout.planes:
        fields = (codes >> low_bits if low_bits else codes) & _ONES * ((1 << bits) - 1)
        fields = fields.reshape(len(codes), -1, bits, count)
        fields <<= np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
        words.append(np.bitwise_or.reduce(fields, axis=1))
        low_bits += bits
    out.reshape(count, -1).view(np.uint32)[:] = np.concatenate(words, axis=1).reshape(-1, count).T


def _write_nibbles(out: Bytes, scales: NDArray[np.uint16], nibbles: Bytes) -> None:
    """For the types whose 16 bytes of codes are in the layout's order already."""
    out[:, :2].view(np.uint16)[:, 0] = scales.ravel()
    out[:, 2:].view("V16")[:, 0] = nibbles.view("V16").ravel()


def _five_bit_codes(stored: Bytes) -> Words:
    """From a word with each column's top bit, and 16 bytes of nibbles."""
    words = _words(stored)
    fours = words[0] >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15
    return _fields(words[1:], 4).reshape(8, -1) | (fours * 0x00204081 & _ONES) << 4  # the product spreads four bits


def _q5_0(stored: Bytes, out: Bytes) -> None:
    scale = _half_at(stored, 0)
    _write(out, "q5_1", _five_bit_codes(stored[:, 2:]), scale, -16 * scale)


def _q5_1(stored: Bytes, out: Bytes) -> None:
    _write(out, "q5_1", _five_bit_codes(stored[:, 4:]), _half_at(stored, 0), _half_at(stored, 2))


def _six_bit_head(stored: Bytes) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Of Q4_K and Q5_K: two f16 and eight 6-bit factors for each. The last four are spread over the spare bits."""
    packed = np.ascontiguousarray(stored[:, 4:16].T).reshape(3, 4, -1)
    scales, minima = np.concatenate([packed[:2] & 63, _fields(packed[2], 4, ones=1) | packed[:2] >> 6 << 4], axis=1)
    return scales * _half_at(stored, 0), minima * -_half_at(stored, 2)


def _q4_k(stored: Bytes, out: Bytes) -> None:
    codes = _fields(_words(stored[:, 16:]).reshape(4, 8, -1), 4)
    _write(out, "q4_1", codes, *_six_bit_head(stored))


def _q5_k(stored: Bytes, out: Bytes) -> None:
    words = _words(stored[:, 16:]).reshape(5, 8, -1)
    codes = _fields(words[1:], 4).reshape(8, 8, -1) | _fields(words[0], 1) << 4
    _write(out, "q5_1", codes, *_six_bit_head(stored))


def _q6_k(stored: Bytes, out: Bytes) -> None:
    words = _words(stored[:, :192])
    codes = (
        _fields(words[:32].reshape(2, 16, -1), 4).reshape(2, 4, 8, -1) | _fields(words[32:].reshape(2, 8, -1), 2) << 4
    )
    _write(out, "q6_h", codes, np.ascontiguousarray(stored[:, 192:208].view(np.int8).T) * _half_at(stored, 208))


def _q3_k(stored: Bytes, out: Bytes) -> None:
    words = _words(stored[:, :96]).reshape(3, 8, -1)
    codes = _fields(words[1:], 2).reshape(8, 8, -1) | _fields(words[0], 1) << 2
    low, high = _small_fields(stored[:, 96:104], 4), _small_fields(stored[:, 104:108], 2)
    factors = (low.reshape(16, -1) | high.reshape(16, -1) << 4).view(np.int8) - 32
    _write(out, "q3_h", codes, factors * _half_at(stored, 108))


def _q2_k(stored: Bytes, out: Bytes) -> None:
    scales, minima = _small_fields(stored[:, :16], 4)
    codes = _fields(_words(stored[:, 16:80]).reshape(2, 8, -1), 2)
    _write(out, "q2_h", codes, scales * _half_at(stored, 80), minima * -_half_at(stored, 82))


def _iq4_xs(stored: Bytes, out: Bytes) -> None:
    high, low = (
        _small_fields(part, bits).swapaxes(0, 1).reshape(8, -1)
        for part, bits in ((stored[:, 2:4], 2), (stored[:, 4:8], 4))
    )
    factors = (low | high << 4).view(np.int8) - 32
    _write_nibbles(out, _rounded((factors * _half_at(stored, 0)).T), stored[:, 8:])


_LARGEST_EXPONENT = 143
_MXFP4_SCALES = np.ldexp(1.0, np.arange(_LARGEST_EXPONENT + 1) - 128).astype(np.float16).view(np.uint16)
"""Halved, as the levels are doubled. A scale below 2^-24 becomes 0: such a block's weights are under 4e-7."""


def _mxfp4(stored: Bytes, out: Bytes) -> None:
    if stored[:, 0].max() > _LARGEST_EXPONENT:
        raise OverflowError(_BAD_SCALE)
    _write_nibbles(out, _MXFP4_SCALES.take(stored[:, 0]), stored[:, 1:])


UNPACKERS: dict[TensorType, Callable[[Bytes, Bytes], None]] = {
    TensorType.Q6_K: _q6_k,
    TensorType.Q5_K: _q5_k,
    TensorType.Q5_1: _q5_1,
    TensorType.Q5_0: _q5_0,
    TensorType.Q4_K: _q4_k,
    TensorType.IQ4_XS: _iq4_xs,
    TensorType.MXFP4: _mxfp4,
    TensorType.Q3_K: _q3_k,
    TensorType.Q2_K: _q2_k,
}
"""Each fills a row for each block of the layout from a row for each stored block. The other types need no change."""
