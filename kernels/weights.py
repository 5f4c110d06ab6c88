"""The few layouts to which all weight types of model files are unpacked. Each backend repacks them for itself."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

WeightType = Literal[
    "f32",
    "f16",
    "bf16",
    "q8_0",
    "q4_0",
    "q4_1",
    "q5_1",
    "iq4_nl",
    "mxfp4",
    "q6_h",
    "q3_h",
    "q2_h",
    "q8_z",
    "q4_z",
    "nvfp4",
    "fp8",
]

BLOCK = 32
"""The number of columns in a block of a quantised type."""

FACTOR_BYTES = 4


class Layout(NamedTuple):
    """A block of codes. Each weight is scale * level + offset, where the level is `table[code]` or `code - zero`.

    The block holds its scales, its offsets if it has any, and then the codes' planes, lowest bits first. A plane of w
    bits has 4 w bytes, and field k of its byte j, from the low end, belongs to column j + 4 w k.
    """

    planes: tuple[int, ...]
    zero: int = 0
    groups: int = 1  # equal parts of the block, each with a scale and an offset of its own
    has_offsets: bool = False
    table: tuple[int, ...] = ()
    has_zero_points: bool = False  # an offset is stored as a byte, and is -scale times that byte
    is_float: bool = False  # a code is an FP8 (E4M3) number, its level is 1/256 of that, and scales are f32

    @property
    def scale_bytes(self) -> int:
        return 4 if self.is_float else 2

    @property
    def offset_bytes(self) -> int:
        return 1 if self.has_zero_points else 2 * self.has_offsets

    @property
    def head_bytes(self) -> int:
        return self.groups * (self.scale_bytes + self.offset_bytes)

    @property
    def block_bytes(self) -> int:
        return self.head_bytes + sum(self.planes) * BLOCK // 8

    @property
    def record(self) -> np.dtype[np.void]:
        """A block as a numpy record."""
        scales = "scales", f"f{self.scale_bytes}", (self.groups,)
        offsets = "offsets", "u1" if self.has_zero_points else "f2", (self.groups * self.has_offsets,)
        return np.dtype([scales, offsets, ("codes", "u1", (sum(self.planes) * BLOCK // 8,))])

    @property
    def levels(self) -> NDArray[np.float32]:
        """The level of each code."""
        codes = np.arange(1 << sum(self.planes))
        if self.is_float:  # f16 has one more bit of exponent, and a bias that is 8 higher
            return ((codes & 0x80) << 8 | (codes & 0x7F) << 7).astype(np.uint16).view(np.float16).astype(np.float32)
        return np.array(self.table or codes - self.zero, np.float32)


_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

LAYOUTS: dict[WeightType, Layout] = {
    "q4_0": Layout((4,), zero=8),
    "q4_1": Layout((4,), has_offsets=True),
    "q5_1": Layout((4, 1), has_offsets=True),
    "iq4_nl": Layout((4,), table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    "mxfp4": Layout((4,), table=_TWICE_FP4),
    "q6_h": Layout((4, 2), zero=32, groups=2),
    "q3_h": Layout((2, 1), zero=4, groups=2),
    "q2_h": Layout((2,), groups=2, has_offsets=True),
    "q8_z": Layout((8,), has_offsets=True, has_zero_points=True),
    "q4_z": Layout((4,), has_offsets=True, has_zero_points=True),
    "nvfp4": Layout((4,), groups=2, table=_TWICE_FP4),
    "fp8": Layout((8,), is_float=True),
}
"""All the quantised types but q8_0, whose block is an f16 scale and 32 signed bytes."""

QUANTISED: tuple[WeightType, ...] = ("q8_0", *LAYOUTS)
INTEGER_TYPES: tuple[WeightType, ...] = ("q8_0", *(kind for kind, layout in LAYOUTS.items() if not layout.is_float))
"""The types whose levels are integers. A CPU multiplies them by an input that it has rounded to int8."""

BLOCK_BYTES: dict[WeightType, int] = {"f32": 128, "f16": 64, "bf16": 64, "q8_0": 34}
BLOCK_BYTES |= {kind: layout.block_bytes for kind, layout in LAYOUTS.items()}


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix that is read on demand, so loading holds one at a time. Tied weights are the same object.

    `read_order` returns the column of the input that each stored column multiplies, as (experts or 1, columns). A
    quantiser's act-order scatters each group over the columns, and this order brings them together again.
    """

    type: WeightType
    rows: int
    columns: int  # a multiple of BLOCK
    read: Callable[[], NDArray[np.uint8]]  # (rows, row_bytes)
    _: KW_ONLY
    has_factors: bool = False  # each row of blocks ends with a float32, which multiplies all its weights
    read_order: Callable[[], NDArray[np.int32]] | None = None

    @property
    def blocks_bytes(self) -> int:
        """The size of one row's blocks."""
        return self.columns // BLOCK * BLOCK_BYTES[self.type]

    @property
    def row_bytes(self) -> int:
        return self.blocks_bytes + FACTOR_BYTES * self.has_factors

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def read_apart(self) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Returns the rows' blocks and their factors, which are 1 if the weight has none."""
        rows, end = self.read(), self.blocks_bytes
        factors = rows[:, end:].copy().view(np.float32)[:, 0] if self.has_factors else np.ones(self.rows, np.float32)
        return rows[:, :end], factors
