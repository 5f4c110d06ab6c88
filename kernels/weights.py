"""The few layouts to which all weight types of model files are unpacked. Each backend repacks them for itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

WeightType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_1", "iq4_nl", "mxfp4", "q6_h", "q3_h", "q2_h"]

BLOCK = 32
"""The number of columns in a block of a quantised type."""


class Layout(NamedTuple):
    """A block of codes. Each weight is scale * level + offset, where the level is `table[code]` or `code - zero`.

    The block holds its f16 scales, its f16 offsets if it has any, and then the codes' planes, lowest bits first. A
    plane of w bits has 4 w bytes, and field k of its byte j, from the low end, belongs to column j + 4 w k.
    """

    planes: tuple[int, ...]
    zero: int = 0
    groups: int = 1  # equal parts of the block, each with a scale and an offset of its own
    has_offsets: bool = False
    table: tuple[int, ...] = ()

    @property
    def head_bytes(self) -> int:
        return 2 * self.groups * (1 + self.has_offsets)

    @property
    def block_bytes(self) -> int:
        return self.head_bytes + sum(self.planes) * BLOCK // 8


LAYOUTS: dict[WeightType, Layout] = {
    "q4_0": Layout((4,), zero=8),
    "q4_1": Layout((4,), has_offsets=True),
    "q5_1": Layout((4, 1), has_offsets=True),
    "iq4_nl": Layout((4,), table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    "mxfp4": Layout((4,), table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)),
    "q6_h": Layout((4, 2), zero=32, groups=2),
    "q3_h": Layout((2, 1), zero=4, groups=2),
    "q2_h": Layout((2,), groups=2, has_offsets=True),
}
"""All the quantised types but q8_0, whose block is an f16 scale and 32 signed bytes."""

QUANTISED: tuple[WeightType, ...] = ("q8_0", *LAYOUTS)
BLOCK_BYTES: dict[WeightType, int] = {"f32": 128, "f16": 64, "bf16": 64, "q8_0": 34}
BLOCK_BYTES |= {kind: layout.block_bytes for kind, layout in LAYOUTS.items()}


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix that is read on demand, so loading holds one at a time. Tied weights are the same object."""

    type: WeightType
    rows: int
    columns: int  # a multiple of BLOCK
    read: Callable[[], NDArray[np.uint8]]  # (rows, row_bytes)

    @property
    def row_bytes(self) -> int:
        return self.columns // BLOCK * BLOCK_BYTES[self.type]

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes
