"""Writes a quantised matrix's codes, scales and zero points in one of the kernels' layouts, keeping their values."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels.layouts import BLOCK, LAYOUTS, Layout, ScaleType, bytes_of
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.quant import Scheme

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

BAD_SCALE = "it has a scale that is no number"

_PIECE_VALUES = 1 << 19  # the codes of a piece stay in the CPU's cache
_SCALE_DTYPES: dict[ScaleType, str] = {"f32": "f4", "f16": "f2", "e8m0": "u1", "ue4m3": "u1"}
_FP8_UNIT = 256  # the number that FP8's level 1 stands for

_LARGEST_SCALE_EXPONENT = 8
"""A row's scales are moved to just below 2 to this power. That is as high as lets a GPU hold each weight in f16."""

_LARGEST_ZERO_POINT_GROUP = 128
"""A 4-bit matrix with zero points takes 4.75 bits a weight, which is 1.143 times its size with groups of this many."""


@dataclass(frozen=True, eq=False)
class QuantisedMatrix(Tensor):
    """Presents the tensors of one quantised module as rows in a layout. A subclass knows how a format arranges them."""

    type: Scheme
    codes: Tensor
    scales: Tensor
    scales_dtype: str
    group_size: int  # the columns that share a scale
    zero_points: Tensor | None
    groups: StoredTensor | None  # each column's group, which files call g_idx

    @abstractmethod
    def _codes(self, start: int, stop: int) -> Callable[[slice], Bytes]:
        """Reads these rows. The result unpacks some of them to a byte for each code, with integers unsigned."""

    @abstractmethod
    def _scales(self, start: int, stop: int) -> Floats:
        """Returns a scale for each row and group."""

    @abstractmethod
    def _zero_points(self, start: int, stop: int) -> Bytes:
        """Returns an unsigned zero point for each row and group."""

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(part for part in (self.codes, self.scales, self.zero_points, self.groups) if part)

    def transposed(self) -> "QuantisedMatrix":
        """Swaps the rows and columns in a stack of matrices."""
        raise StartupError(
            f"tensor {self.name} is a stack of transposed {self.type.name} matrices, which is not supported"
        )

    def require_whole_blocks(self) -> None:
        """Also refuses what no layout holds exactly, or in about the file's size."""
        layout, columns, size = self._layout, self.shape[-1], self.group_size
        if columns % BLOCK:
            problem = f"rows of {columns} are not supported (supported: multiples of {BLOCK})"
        elif size % (least := BLOCK // layout.groups):
            problem = f"groups of {size} are not supported (supported: multiples of {least})"
        elif self.scales_dtype == "F32" and size < columns and not layout.is_float:
            problem = "F32 scales for groups are not supported (supported: F16 and BF16, or F32 for whole rows)"
        elif self.type.layout == "q4_z" and size > _LARGEST_ZERO_POINT_GROUP:
            problem = (
                f"zero points for groups of {size} are not supported (supported: {_LARGEST_ZERO_POINT_GROUP} or fewer)"
            )
        else:
            return
        raise StartupError(f"tensor {self.name} is {self.type.name}, and its {problem}")

    def read_order(self) -> NDArray[np.int32]:
        """Sorts the columns by their groups."""
        assert self.groups
        groups = self.groups.read_rows(0, 1).view(np.int32)[0]
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], np.arange(len(groups)) // self.group_size):
            raise self._damaged(f"its g_idx does not make groups of {self.group_size}")
        return order[None]

    def read_rows(self, start: int, stop: int) -> Bytes:
        layout, columns = self._layout, self.shape[-1]
        rows = np.empty((stop - start, self.type.row_bytes(columns)), np.uint8)
        blocks = self._blocks_in(rows)
        group_of = np.arange(0, columns, BLOCK // layout.groups).reshape(-1, layout.groups) // self.group_size
        scales, factors = self._scales_and_factors(start, stop)
        if factors is not None:
            rows[:, -4:].view(np.float32)[:] = factors
        _copy_items(blocks["scales"], scales.take(group_of, 1))
        if layout.zero_points:
            blocks["zero_points"] = self._zero_points(start, stop)[:, group_of]
        self._write_codes(blocks["codes"], self._codes(start, stop))
        return rows

    @property
    def _layout(self) -> Layout:
        return LAYOUTS[self.type.layout]

    def _blocks_in(self, rows: Bytes) -> NDArray[np.void]:
        """Views the blocks as records. Every layout that a scheme can have keeps its fields in this order."""
        layout = self._layout
        scales = "scales", _SCALE_DTYPES[layout.scale_type], (layout.groups,)
        zero_points = "zero_points", "u1", (1 if layout.zero_points else 0,)
        codes = "codes", "u1", (BLOCK * layout.code_bits // 8,)
        return rows[:, : bytes_of(self.type.layout, self.shape[-1])].view(np.dtype([scales, zero_points, codes]))

    def _scales_and_factors(self, start: int, stop: int) -> tuple[NDArray, Floats | None]:
        """Returns the scales in the layout's type, and any factors of the rows."""
        if not np.isfinite(scales := self._scales(start, stop)).all():
            raise self._damaged(BAD_SCALE)
        factors = None
        if self.type.has_factors:
            scales, factors = _split_off_factors(scales, _FP8_UNIT if self._layout.is_float else 1)
        if self._layout.scale_type == "e8m0":
            return (scales.view(np.uint32) >> 23).astype(np.uint8), factors
        return scales.astype(_SCALE_DTYPES[self._layout.scale_type]), factors

    def _write_codes(self, out: Bytes, codes_of: Callable[[slice], Bytes]) -> None:
        order, step = self._scattered_order(), max(1, _PIECE_VALUES // self.shape[-1])
        out = out.view(f"V{out.shape[-1]}")[..., 0]  # a block's codes are copied as one item
        for first in range(0, len(out), step):
            codes = codes_of(slice(first, min(first + step, len(out))))
            codes = np.ascontiguousarray(codes) if order is None else codes.take(order, 1)
            if self.type.layout == "nvfp4":  # column j + 8 goes above column j
                words = codes.view(np.uint64).ravel()
                codes = (words[::2] | words[1::2] << 4).view(np.uint8)
            elif self._layout.code_bits == 4:  # column j + 16 goes above column j
                words = codes.view(np.uint64).ravel()
                codes = (words[:-2] | words[2:] << 4).view("V16")[::2]
            elif self.type.layout == "q8_0":
                codes = codes ^ np.uint8(0x80)
            elif self._layout.is_float and (codes & 0x7F).max() == 0x7F:
                raise self._damaged("it has a weight that is no number")
            out[first : first + step] = codes.view(out.dtype).reshape(-1, out.shape[1])

    def _scattered_order(self) -> NDArray[np.int32] | None:
        """Returns the order of the columns, if the matrix has one of its own."""
        if not self.groups:
            return None
        order: NDArray[np.int32] = self.read_order()[0]
        if not self.type.has_order and (np.diff(order) != 1).any():
            raise self._damaged("its g_idx is in act-order, which the configuration's desc_act or static_groups denies")
        return order if self.type.has_order else None

    def _damaged(self, reason: str) -> StartupError:
        return StartupError(f"tensor {self.name} is damaged: {reason}")


def _split_off_factors(scales: Floats, unit: float) -> tuple[Floats, Floats]:
    """Gives each row a factor: its only scale, or else a power of two, which changes no scale's digits."""
    if scales.shape[1] == 1:
        return np.full_like(scales, unit), scales
    exponents = np.frexp(np.abs(scales).max(1, keepdims=True))[1] - _LARGEST_SCALE_EXPONENT
    factors = np.ldexp(np.float32(1), exponents.clip(-100))
    return scales / factors, factors * unit


def _copy_items(out: NDArray, values: NDArray) -> None:
    """Copies the last axis as one integer, since numpy is slow where its innermost loop is short."""
    item = f"u{values.shape[-1] * values.itemsize}"
    out.view(item)[..., 0] = values.view(item)[..., 0]


def split_nibbles(packed: Bytes) -> Bytes:
    """Makes two bytes of each along the last axis, with the low half first."""
    wide = packed.astype(np.uint16)
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def unpacked(words: NDArray, bits: int) -> Bytes:
    """Splits the last axis into fields of 4 or 8 bits, from the low end."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return split_nibbles(packed) if bits == 4 else packed


def as_floats(stored: NDArray, dtype: str) -> Floats:
    """Converts scales. Those of one unsigned byte are exponents (E8M0)."""
    stored = np.ascontiguousarray(stored)
    if dtype == "BF16":
        return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype in ("F16", "F32"):
        return stored.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)
    codes = np.arange(256)
    if dtype == "F8_E4M3":
        values = np.where(codes & 0x7F == 0x7F, np.nan, 256 * LAYOUTS["fp8"].levels)
    else:
        values = np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    return values.astype(np.float32).take(stored.view(np.uint8))
