"""Says how a quantised type is multiplied on this CPU, and so in what form it needs its input.

Products take a weight as a byte, which is its level plus a *bias*. The input's int8 values come with what takes the
bias out of the sums again. A *chain* is the quads whose products are added before anything else is done with them: all
that share a scale, or with 16-bit sums as many of those as cannot overflow.

    a block        32 int8, a float32 scale, a correction for each of the weights' scales, and maybe 4 multipliers
    a superblock   256 int8, a float32 scale, and the start of each chain or the int16 sum of each sub-scale's columns

A correction is an int32 that starts a sum. For weights with offsets it is the float32 sum of the values instead.

With 16-bit sums, a block for levels that take a whole byte is rounded in four groups of 8 columns, as (4, group, 2). A
group's positive values add up to at most 128, and so do its negative ones, so its products with bytes cannot overflow.
That alone would be coarser than rounding to 127. But each group also has its own int16 multiple of the block's scale,
which widening a sum applies for free, so one large value coarsens 8 columns instead of 32.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.matmul.merges import STEP_COLUMNS
from warmslot.kernels.cpu.matmul.packing import QUADS
from warmslot.kernels.layouts import BLOCK, INTEGER_TYPES, LAYOUTS, SUPERBLOCK, WeightType

GROUPS = 4
MULTIPLIERS_AT = BLOCK + 8

LARGEST_LEVEL_SUM = (2**15 - 1) // 127
"""One 16-bit sum can take the products of levels that add up to this."""


class Rounding(NamedTuple):
    columns: int  # that share the input's scale
    is_grouped: bool
    scale_quads: int  # that share a scale or a sub-scale of the weights
    chain_quads: int
    bias: int
    has_offsets: bool

    @property
    def scale_at(self) -> int:
        return self.columns

    @property
    def corrections_at(self) -> int:
        """The place of the corrections, the starts or the sums."""
        return self.columns + 4

    @property
    def block_bytes(self) -> int:
        if self.columns == BLOCK:
            return self.corrections_at + 4 * QUADS // self.scale_quads + 2 * GROUPS * self.is_grouped
        starts, sums = self.columns // self.chain_quads, self.columns // self.scale_quads // 2
        return self.corrections_at + starts * bool(self.bias) + sums * self.has_offsets

    @property
    def step_bytes(self) -> int:
        return STEP_COLUMNS // self.columns * self.block_bytes

    @property
    def chains(self) -> list[range]:
        """The chains of a chunk."""
        if self.is_grouped:
            return [range(first, QUADS, 2) for first in range(2)]
        return [range(first, first + self.chain_quads) for first in range(0, QUADS, self.chain_quads)]


@cache
def rounding_for(kind: WeightType) -> Rounding | None:
    """Returns None for a type that multiplies floats."""
    if kind not in INTEGER_TYPES:
        return None
    layout = LAYOUTS[kind]
    levels = layout.levels.astype(int)
    bias = -int(levels.min())
    if ISA.takes_signed and (layout.table or layout.code_bits == 8):  # shorter codes are signed bytes as they stand
        bias = -128 if levels.max() > 127 else 0
    is_grouped = ISA.has_short_sums and 2 * int(np.ptp(levels)) > LARGEST_LEVEL_SUM
    columns = BLOCK if is_grouped else layout.columns
    chain_quads = scale_quads = layout.columns // layout.groups // 4
    # A superblock's chain starts at minus its bias, and may wrap around, so only the levels themselves count.
    largest = np.abs(levels).max() if columns == SUPERBLOCK else levels.max() + bias
    while ISA.has_short_sums and not is_grouped and 2 * chain_quads * largest > LARGEST_LEVEL_SUM:
        chain_quads //= 2
    assert chain_quads > 1 and not (layout.offsets and bias)
    return Rounding(columns, is_grouped, scale_quads, chain_quads, bias, layout.has_offsets)
