"""Reads the formats that store a matrix row by row: compressed-tensors, FP8 and ModelOpt's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from warmslot.models.loaders.hf.quantised.matrix import BAD_SCALE, Bytes, Floats, QuantisedMatrix, as_floats, unpacked
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.loaders.views import Transposed


@dataclass(frozen=True, eq=False)
class ByRows(QuantisedMatrix):
    """`scales` has the shape (experts or 1, blocks of rows, groups). Zero points have that too, or are packed."""

    bits: int
    is_signed: bool  # the codes are int8, and not packed with an offset
    block_rows: int  # the rows that share a scale
    packs_zero_points: bool  # each word has those of several rows

    def transposed(self) -> QuantisedMatrix:
        if self.codes.shape != self.shape or self.zero_points or self.groups:
            return super().transposed()
        codes, scales = Transposed.of(self.codes), Transposed.of(self.scales)
        swapped = replace(self, group_size=self.block_rows, block_rows=self.group_size)
        return replace(swapped, shape=codes.shape, codes=codes, scales=scales)

    @property
    def grain(self) -> int:
        return self.codes.grain

    def _codes(self, start: int, stop: int) -> Callable[[slice], Bytes]:
        stored = self.codes.read_rows(start, stop)
        return lambda rows: stored[rows] ^ np.uint8(0x80) if self.is_signed else unpacked(stored[rows], self.bits)

    def _scales(self, start: int, stop: int) -> Floats:
        return as_floats(self._of_rows(self.scales, self.block_rows, start, stop), self.scales_dtype)

    def _zero_points(self, start: int, stop: int) -> Bytes:
        assert self.zero_points
        if not self.packs_zero_points:
            return self._of_rows(self.zero_points, self.block_rows, start, stop) + np.uint8(1 << self.bits - 1)
        words = self._of_rows(self.zero_points, 32 // self.bits, start, stop).view(np.uint32)
        shifts = np.arange(start, stop, dtype=np.uint32) % self.shape[-2] * self.bits % 32
        return (words >> shifts[:, None] & (1 << self.bits) - 1).astype(np.uint8)

    def _of_rows(self, tensor: Tensor, block_rows: int, start: int, stop: int) -> Bytes:
        """Gives each of these rows of the matrix the row of the tensor that belongs to its block."""
        experts, rows = np.divmod(np.arange(start, stop), self.shape[-2])
        own = experts % tensor.shape[0] * tensor.shape[1] + rows // block_rows
        return tensor.read_rows(int(own.min()), int(own.max()) + 1)[own - own.min()]


@dataclass(frozen=True, eq=False)
class Nvfp4(ByRows):
    """A second scale applies to the whole matrix. ModelOpt multiplies by it, and compressed-tensors divides."""

    global_scale: StoredTensor  # (experts or 1, equal parts of the rows, 1)
    divides: bool
    denominator: StoredTensor | None = None  # one number, by which the second scale is divided

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return (*super().sources, self.global_scale, *filter(None, [self.denominator]))

    def read_rows(self, start: int, stop: int) -> Bytes:
        """The layout's scales have no sign, so a negative one hands its sign to its codes."""
        rows = super().read_rows(start, stop)
        blocks = self._blocks_in(rows)
        if (blocks["scales"].view(np.uint16) & 0x8080).any():
            blocks["codes"] ^= (blocks["scales"] >> 7).repeat(8, axis=-1) * np.uint8(0x88)
            blocks["scales"] &= 0x7F
        return rows

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def _scales_and_factors(self, start: int, stop: int) -> tuple[Bytes, Floats]:
        scales = self._of_rows(self.scales, self.block_rows, start, stop)
        if (scales & 0x7F).max() == 0x7F:
            raise self._damaged(BAD_SCALE)
        part_rows = self.shape[-2] // self.global_scale.shape[1]
        stored = as_floats(self._of_rows(self.global_scale, part_rows, start, stop), self.global_scale.dtype)
        if self.denominator:
            stored = stored / self.denominator.read_vector()
        if not np.isfinite(factors := np.reciprocal(stored) if self.divides else stored).all():
            raise self._damaged("its global scale is no number")
        return scales, factors
