"""A weight matrix as model files store it. Each backend repacks it into a layout of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

WeightType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]

BLOCK = 32
"""Weights that share one scale in the quantised types."""

BLOCK_BYTES: dict[WeightType, int] = {"f32": 128, "f16": 64, "bf16": 64, "q8_0": 34, "q4_0": 18}
QUANTISED: tuple[WeightType, ...] = ("q8_0", "q4_0")


@dataclass(frozen=True, eq=False)
class Weight:
    """Read on demand, so that loading holds one unpacked matrix at a time. Tied weights are the same object."""

    type: WeightType
    rows: int
    columns: int  # a multiple of BLOCK
    read: Callable[[], NDArray[np.uint8]]  # (rows, row_bytes), in GGUF's block layout

    @property
    def row_bytes(self) -> int:
        return self.columns // BLOCK * BLOCK_BYTES[self.type]

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes
