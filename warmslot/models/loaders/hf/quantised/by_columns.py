"""Reads GPTQ and AWQ, which store a matrix transposed: a column of each tensor belongs to a row of the matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmslot.models.loaders.hf.quantised.config import ZeroPoints
from warmslot.models.loaders.hf.quantised.matrix import Bytes, Floats, QuantisedMatrix, as_floats, unpacked
from warmslot.models.loaders.tensors import StoredTensor, Tensor

_GRAIN_ROWS = 1024  # any read touches the whole tensor's pages
_AWQ_FIELDS = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}
"""The field of a word that each of its rows is in, for codes of 4 and 8 bits."""


@dataclass(frozen=True, eq=False)
class Gptq(QuantisedMatrix):
    """A word of codes has neighbouring columns of one row, and a word of zero points has neighbouring rows."""

    codes: StoredTensor
    scales: StoredTensor
    zero_points: StoredTensor
    bits: int
    convention: ZeroPoints
    zero_bias: StoredTensor | None  # a bias that the quantiser made up for a module that has none

    @property
    def grain(self) -> int:
        return _GRAIN_ROWS

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return (*super().sources, self.zero_bias) if self.zero_bias else super().sources

    def read_rows(self, start: int, stop: int) -> Bytes:
        if self.zero_bias and self.zero_bias.read_vector().any():
            raise self._damaged("it has a bias, and its family's experts have none")
        if not self._layout.zero_points:  # symmetric files often name the wrong convention, so either will do
            stored, middle = self._fields(self._words(self.zero_points, start, stop), start, stop), 1 << self.bits - 1
            if stored.min() != stored.max() or stored.min() not in (middle - 1, middle):
                raise self._damaged("it has zero points, and the configuration says that it is symmetric")
        return super().read_rows(start, stop)

    def _codes(self, start: int, stop: int) -> Callable[[slice], Bytes]:
        words = self.codes.read_columns(start, stop)
        return lambda rows: unpacked(np.ascontiguousarray(words[:, rows]).T, self.bits)

    def _scales(self, start: int, stop: int) -> Floats:
        return as_floats(self.scales.read_columns(start, stop).T, self.scales_dtype)

    def _zero_points(self, start: int, stop: int) -> Bytes:
        words, largest = self._words(self.zero_points, start, stop), (1 << self.bits) - 1
        if self.convention == "words less 1":
            words += np.uint32(0xFFFFFFFF // largest)
        fields = self._fields(words, start, stop)
        return fields + np.uint8(1) & np.uint8(largest) if self.convention == "fields less 1" else fields

    def _words(self, tensor: StoredTensor, start: int, stop: int) -> NDArray[np.uint32]:
        """Reads the words that hold these rows, from a tensor that packs neighbouring rows."""
        return tensor.read_columns(start * self.bits // 32, -(-stop * self.bits // 32))

    def _fields(self, words: NDArray[np.uint32], start: int, stop: int) -> Bytes:
        """Unpacks the result of `_words` into rows."""
        return unpacked(words, self.bits).T[start % (32 // self.bits) :][: stop - start]


@dataclass(frozen=True, eq=False)
class Awq(Gptq):
    """Words of codes have neighbouring rows too, and all words have them in an order of AWQ's own."""

    def _codes(self, start: int, stop: int) -> Callable[[slice], Bytes]:
        words, count = self._words(self.codes, start, stop), 32 // self.bits

        def codes_of(rows: slice) -> Bytes:
            first, end = start % count + rows.start, start % count + rows.stop
            return self._fields(words[:, first // count : -(-end // count)], first, end)

        return codes_of

    def _fields(self, words: NDArray[np.uint32], start: int, stop: int) -> Bytes:
        by_rows, fields = np.ascontiguousarray(np.ascontiguousarray(words).T), _AWQ_FIELDS[self.bits]
        rows = np.empty((len(by_rows), len(fields), len(words)), np.uint8)
        for row, field in enumerate(fields):
            rows[:, row] = by_rows >> self.bits * field
        rows &= (1 << self.bits) - 1
        return rows.reshape(-1, len(words))[start % len(fields) :][: stop - start]
