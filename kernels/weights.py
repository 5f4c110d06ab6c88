"""A matrix of weights as the backends receive it. `layouts.py` describes its blocks, and each backend repacks them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.dequantise import floats_of
from warmslot.kernels.layouts import WeightType, bytes_of

FACTOR_BYTES = 4


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix that is read on demand, so loading holds one at a time. Tied weights are the same object.

    `read_order` returns the column of the input that each stored column multiplies, as (experts or 1, columns). A
    quantiser's act-order scatters each group over the columns, and this order brings them together again.
    """

    type: WeightType
    rows: int
    columns: int  # a multiple of BLOCK, and of the columns in the type's block
    read: Callable[[], NDArray[np.uint8]]  # (rows, row_bytes)
    _: KW_ONLY
    has_factors: bool = False  # each row of blocks ends with a float32, which multiplies all its weights
    read_order: Callable[[], NDArray[np.int32]] | None = None
    codebook: NDArray[np.uint8] | None = None  # of `Layout.codebook_shape`, and the same for all weights of a type

    @property
    def blocks_bytes(self) -> int:
        """The size of one row's blocks."""
        return bytes_of(self.type, self.columns)

    @property
    def row_bytes(self) -> int:
        return self.blocks_bytes + FACTOR_BYTES * self.has_factors

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Returns some of the rows. A weight that can read those alone overrides this and `grain`."""
        return self.read()[start:stop]

    @property
    def grain(self) -> int:
        """The number of rows that take no longer to read than one of them. Reads should start at its multiples."""
        return self.rows

    def read_apart(self, start: int = 0, stop: int | None = None) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Returns the rows' blocks and their factors, which are 1 if the weight has none."""
        rows, end = self.read_rows(start, self.rows if stop is None else stop), self.blocks_bytes
        factors = rows[:, end:].copy().view(np.float32)[:, 0] if self.has_factors else np.ones(len(rows), np.float32)
        return rows[:, :end], factors

    def read_floats(self) -> NDArray[np.float32]:
        """Returns the matrix with its columns in the order of the input's."""
        rows, factors = self.read_apart()
        with np.errstate(all="ignore"):
            values = floats_of(self.type, rows, self.codebook) * factors[:, None]
        if self.read_order:
            order = self.read_order().argsort(1)
            values = np.take_along_axis(values, order.repeat(self.rows // len(order), 0), 1)
        return values

    def row_picker(self) -> Callable[[NDArray[np.int64]], NDArray[np.float32]]:
        """Returns a function that gives the rows with some numbers. A table that stays on disk reads only those."""
        return lambda rows: self.read_floats()[rows]
