"""Unpacks the types that have no layout of their own. Each uses the narrowest layout that holds its levels.

The IQ types store indexes into a grid, whose entries are the levels of four or eight neighbouring columns. The grids
come from the gguf package, and become tables of the layout's codes, so unpacking four columns is one look-up.
"""

from functools import cache

import gguf
import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.layouts import LAYOUTS
from warmslot.models.quant.blocks import (
    Bytes,
    Words,
    as_words,
    f16_at,
    in_turn,
    small_fields,
    split_fields,
    write_blocks,
)

_ZERO = LAYOUTS["q6_h"].zero

_IQ2_UNIT = 1.58
"""The IQ2 types have the levels 8, 25 and 43 and a scale for 16 columns, which no layout holds. Here they are 5, 16 and
27 of this unit. That moves a weight by about 1% of the typical one, where the type itself has moved it by 30%."""

_SIGNS_WITH_PARITY = np.array([low | (low.bit_count() & 1) << 7 for low in range(128)], np.uint8)
_POWERS_OF_THREE = np.array([1, 3, 9, 27, 81], np.uint8)[:, None, None]
_FP4_CODES = (np.array(LAYOUTS["mxfp4"].table) + _ZERO).astype(np.uint8)
_NVFP4_SCALES = gguf.quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype(np.float32)


def _grid(type_name: str) -> NDArray[np.float32]:
    """Returns the levels in rows of four columns, so an entry of eight columns has two rows."""
    quant = getattr(gguf.quants, type_name)
    quant.init_grid()
    return quant.grid.reshape(-1, 4)


@cache
def _signed_table(type_name: str, unit: float, zero: float) -> Words:
    """Holds the four codes for each row of the grid and each value of four sign bits. A code is level / unit + zero."""
    signs = 1 - 2 * (np.arange(16)[:, None] >> np.arange(4) & 1)
    codes = np.rint(_grid(type_name)[:, None] * signs / unit + zero).astype(np.uint8)
    return codes.view(np.uint32).ravel()


@cache
def _ternary_table(step: int, zeros: tuple[int, ...]) -> Words:
    """Holds the codes of IQ1's grid, level * step + zero, once for each of the zeros."""
    return np.concatenate([_grid("IQ1_S") * step + zero for zero in zeros]).astype(np.uint8).view(np.uint32).ravel()


def _indexes(stored: Bytes) -> NDArray[np.uint16]:
    return stored.T.astype(np.uint16, order="C")


def _both_rows(entries: NDArray) -> NDArray:
    """Turns indexes of entries of eight columns into those of their two rows."""
    return (2 * entries[:, None] + np.arange(2, dtype=entries.dtype)[:, None]).reshape(-1, entries.shape[-1])


def _signed_codes(table: Words, rows: NDArray, signs: Bytes) -> Words:
    """`rows` has a row of the grid for every four columns, and `signs` has a byte for every eight."""
    return table.take(rows << 4 | in_turn(split_fields(signs, 4, ones=1)))


def _signs_and_scales(words: Words) -> tuple[Bytes, NDArray[np.float32]]:
    """Splits the XXS types' words. Each covers 32 columns, with four times seven signs and a four-bit scale."""
    sevens = words[:, None] >> np.arange(0, 28, 7, dtype=np.uint32)[:, None] & 127
    return _SIGNS_WITH_PARITY.take(sevens.reshape(32, -1)), (words >> 28).astype(np.float32).repeat(2, axis=0)


def iq3_s(stored: Bytes, out: Bytes) -> None:
    """IQ3_S has as its levels the odd numbers from -15 to 15."""
    rows = _indexes(stored[:, 2:66]) | in_turn(small_fields(stored[:, 66:74], 1)).astype(np.uint16) << 8
    codes = _signed_codes(_signed_table("IQ3_S", 2, 7.5), rows, np.ascontiguousarray(stored[:, 74:106].T))
    scales = (2 * in_turn(small_fields(stored[:, 106:], 4)) + 1) * f16_at(stored, 0)
    write_blocks(out, "q4_1", codes, 2 * scales, -15 * scales)


def iq3_xxs(stored: Bytes, out: Bytes) -> None:
    """IQ3_XXS has as its levels even numbers up to 62."""
    signs, scales = _signs_and_scales(as_words(stored[:, 66:]))
    codes = _signed_codes(_signed_table("IQ3_XXS", 2, _ZERO), _indexes(stored[:, 2:66]), signs)
    write_blocks(out, "q6_h", codes, (scales + 0.5) * f16_at(stored, 0))


def _write_iq2(stored: Bytes, out: Bytes, type_name: str, entries: NDArray, signs: Bytes, scales: NDArray) -> None:
    codes = _signed_codes(_signed_table(type_name, _IQ2_UNIT, _ZERO), _both_rows(entries), signs)
    write_blocks(out, "q6_h", codes, (scales + np.float32(0.5)) * (f16_at(stored, 0) * (_IQ2_UNIT / 4)))


def iq2_xxs(stored: Bytes, out: Bytes) -> None:
    entries = _indexes(stored[:, 2:]).reshape(8, 8, -1)[:, :4].reshape(32, -1)
    _write_iq2(stored, out, "IQ2_XXS", entries, *_signs_and_scales(as_words(stored[:, 2:])[1::2]))


def iq2_xs(stored: Bytes, out: Bytes) -> None:
    both = np.ascontiguousarray(stored[:, 2:66].view(np.uint16).T)
    scales = in_turn(small_fields(stored[:, 66:], 4))
    _write_iq2(stored, out, "IQ2_XS", both & 511, _SIGNS_WITH_PARITY.take(both >> 9), scales)


def iq2_s(stored: Bytes, out: Bytes) -> None:
    entries = _indexes(stored[:, 2:34]) | in_turn(small_fields(stored[:, 66:74], 2)).astype(np.uint16) << 8
    scales = in_turn(small_fields(stored[:, 74:], 4))
    _write_iq2(stored, out, "IQ2_S", entries, np.ascontiguousarray(stored[:, 34:66].T), scales)


def _triples(numbers: NDArray[np.uint16]) -> NDArray:
    """Splits the low 12 bits of each number into four fields."""
    return (numbers[:, None] >> np.arange(0, 12, 3, dtype=np.uint16)[:, None] & 7).reshape(-1, numbers.shape[-1])


def iq1_s(stored: Bytes, out: Bytes) -> None:
    """IQ1_S has the levels -1, 0 and 1, which each group of 32 columns moves up or down by an eighth."""
    high = np.ascontiguousarray(stored[:, 34:].view(np.uint16).T)
    codes = _ternary_table(1, (1,)).take(_both_rows(_indexes(stored[:, 2:34]) | _triples(high) << 8))
    scales = (2 * (high >> 12 & 7) + 1) * f16_at(stored, 0)
    offsets = scales * np.where(high >> 15, np.float32(-9 / 8), np.float32(-7 / 8))
    write_blocks(out, "q2_h", codes, scales.repeat(2, axis=0), offsets.repeat(2, axis=0))


def iq1_m(stored: Bytes, out: Bytes) -> None:
    """IQ1_M moves the levels of each eight columns by the bit above their index, so the codes count eighths."""
    entries = _indexes(stored[:, :32]) | in_turn(small_fields(stored[:, 32:48], 4)).astype(np.uint16) << 8
    codes = _ternary_table(8, (_ZERO + 1, _ZERO - 1)).take(_both_rows(entries))
    head = np.ascontiguousarray(stored[:, 48:].view(np.uint16).T)
    factor = np.bitwise_or.reduce(head >> 12 << np.arange(0, 16, 4, dtype=np.uint16)[:, None])  # a nibble in each
    write_blocks(out, "q6_h", codes, (2 * _triples(head) + 1) * (factor.view(np.float16).astype(np.float32) / 8))


def _write_ternary(out: Bytes, codes: Words, scale: NDArray[np.float32]) -> None:
    scales = np.broadcast_to(scale, (16, len(scale)))
    write_blocks(out, "q2_h", codes, scales, -scales)


def tq2_0(stored: Bytes, out: Bytes) -> None:
    _write_ternary(out, split_fields(as_words(stored[:, :64]).reshape(2, 8, -1), 2), f16_at(stored, 64))


def tq1_0(stored: Bytes, out: Bytes) -> None:
    """A byte is a fraction of 256 whose first digits in base 3 are codes, so multiplying brings the next to the top."""
    runs = ((0, 32, 5), (32, 48, 5), (48, 52, 4))  # the first byte, the end, and the digits in a byte
    shifted = [(stored[:, first:end] * _POWERS_OF_THREE[:digits]).swapaxes(0, 1) for first, end, digits in runs]
    fractions = np.concatenate([part.reshape(len(stored), -1) for part in shifted], axis=1)
    _write_ternary(out, as_words((fractions > 85).view(np.uint8) + (fractions > 170)), f16_at(stored, 52))


def nvfp4(stored: Bytes, out: Bytes) -> None:
    nibbles = stored[:, 4:].reshape(-1, 4, 8)
    codes = _FP4_CODES.take(np.concatenate([nibbles & 15, nibbles >> 4], axis=2)).reshape(-1, 64)
    write_blocks(out, "q6_h", as_words(codes), _NVFP4_SCALES.take(stored[:, :4].T))
