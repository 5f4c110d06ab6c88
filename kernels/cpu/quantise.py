"""Activations as a quantised matmul reads them: blocks of 32 int8, a float32 scale and an int32 offset.

The offset takes the weights' zero point out of the sum again.

Where sums are 16 bits wide, a block for Q8_0 weights is rounded in four groups of 8 columns, as (4, group, 2). A
group's positive values add up to at most 128, and so do its negative ones, so its products with bytes cannot overflow.
That alone would be coarser than rounding to 127. But each group also has its own int16 multiple of the block's scale,
which widening a sum applies for free, so one large value coarsens 8 columns instead of 32.
"""

from collections.abc import Callable

from numba import types

from warmslot.kernels.cpu.emit import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    ROUNDER_BITS,
    Emitter,
    Value,
    constant,
    vector,
)
from warmslot.kernels.cpu.isa import HAS_SHORT_SUMS
from warmslot.kernels.cpu.panels import ZERO_POINT
from warmslot.kernels.cpu.simd import MEMORY, at, operation
from warmslot.kernels.cpu.stage import Bytes, Floats, Kernel
from warmslot.kernels.weights import BLOCK, QUANTISED, WeightType

INPUT_SCALE_AT, INPUT_OFFSET_AT, INPUT_MULTIPLIERS_AT = BLOCK, BLOCK + 4, BLOCK + 8

GROUPS = 4
AT_ONCE = LANES // GROUPS
"""Blocks that are rounded together, with a lane for each of their groups."""

GROUP_SUM = 124.875
"""Before rounding, which adds at most a half for each of the 8."""

LARGEST_MULTIPLE = 30.875
"""Multipliers up to 31 keep a block's sum below 2**22, so that adding it to ROUNDER_BITS makes it a float."""

Blocks = list[tuple[Value, Value]]  # the two halves of each
Combine = Callable[[Value, Value], Value]


def is_grouped(kind: WeightType) -> bool:
    return HAS_SHORT_SUMS and kind == "q8_0"


def input_block_bytes(kind: WeightType) -> int:
    return BLOCK + (16 if is_grouped(kind) else 8)


def _over_groups(e: Emitter, blocks: Blocks, combine: Combine) -> Value:
    def merge(a: Value, b: Value, distance: int) -> Value:
        near = [lane for lane in range(2 * LANES) if not lane & distance]
        return combine(e.shuffle(a, b, near), e.shuffle(a, b, (lane + distance for lane in near)))

    a, b, c, d = (combine(low, high) for low, high in blocks)
    return merge(merge(a, b, LANES // 2), merge(c, d, LANES // 2), 1)


def _over_blocks(e: Emitter, groups: Value, combine: Combine) -> Value:
    """Every lane of a block gets the result."""
    for distance in 1, 2:
        groups = combine(groups, e.shuffle(groups, groups, (lane ^ distance for lane in range(LANES))))
    return groups


def _scale_blocks(e: Emitter, sizes: Blocks) -> tuple[Value, Value, Value]:
    """For each group: its block's scale, its multiplier, and the inverse of their product."""
    largest = _over_blocks(e, _over_groups(e, sizes, e.maximum), e.maximum)
    inverse = e.b.fdiv(constant(FLOATS, 127.0), e.maximum(largest, constant(FLOATS, 1e-30)))
    return e.b.fmul(largest, constant(FLOATS, 1 / 127)), constant(INTS, 1), inverse


def _scale_groups(e: Emitter, sizes: Blocks, blocks: Blocks) -> tuple[Value, Value, Value]:
    b = e.b
    doubled = b.fadd(_over_groups(e, sizes, b.fadd), e.absolute(_over_groups(e, blocks, b.fadd)))  # the larger side
    largest = _over_blocks(e, doubled, e.maximum)
    units = b.fdiv(constant(FLOATS, LARGEST_MULTIPLE), e.maximum(largest, constant(FLOATS, 1e-30)))
    _, multipliers = e.round(b.fadd(b.fmul(doubled, units), constant(FLOATS, 0.5 + 2**-10)))  # upwards, and never 0
    inverse = b.fdiv(b.fmul(units, constant(FLOATS, 2 * GROUP_SUM)), b.sitofp(multipliers, FLOATS))
    return b.fmul(largest, constant(FLOATS, 1 / (2 * GROUP_SUM * LARGEST_MULTIPLE))), multipliers, inverse


def _round_blocks(e: Emitter, kind: WeightType, sources: list[Value], targets: list[Value]) -> None:
    b = e.b
    blocks = [(e.load(FLOATS, x), e.load(FLOATS, x, 4 * LANES)) for x in sources]
    sizes = [(e.absolute(low), e.absolute(high)) for low, high in blocks]
    scales, multipliers, inverses = _scale_groups(e, sizes, blocks) if is_grouped(kind) else _scale_blocks(e, sizes)
    rounded = []
    for index, (halves, out) in enumerate(zip(blocks, targets, strict=True)):
        inverse = e.shuffle(inverses, inverses, (index * GROUPS + lane // 2 % GROUPS for lane in range(LANES)))
        low, high = (e.round(b.fmul(half, inverse))[1] for half in halves)
        e.store(b.trunc(low, vector(I8)), out)
        e.store(b.trunc(high, vector(I8)), out, LANES)
        rounded.append((low, high))
    totals = _over_blocks(e, b.mul(_over_groups(e, rounded, b.add), multipliers), b.add)
    offsets = b.sub(constant(INTS, ROUNDER_BITS * HAS_SHORT_SUMS), b.mul(totals, constant(INTS, ZERO_POINT[kind])))
    shorts = b.bitcast(b.trunc(multipliers, vector(I16)), vector(I64, AT_ONCE))
    for index, out in enumerate(targets):
        e.store(b.extract_element(scales, I32(index * GROUPS)), out, INPUT_SCALE_AT)
        e.store(b.extract_element(offsets, I32(index * GROUPS)), out, INPUT_OFFSET_AT)
        if is_grouped(kind):
            e.store(b.extract_element(shorts, I32(index)), out, INPUT_MULTIPLIERS_AT)


@operation(types.none, MEMORY, types.int64, MEMORY, types.int64, types.boolean)
def _quantise_blocks(e: Emitter, x: Value, count: Value, out: Value, block_step: Value, is_q8: Value) -> None:
    """The first AT_ONCE of `count` blocks. If there are fewer, it does the first one again."""
    b = e.b
    indices = [b.select(b.icmp_signed("<", I64(index), count), I64(index), I64(0)) for index in range(AT_ONCE)]
    sources = [b.gep(x, [b.mul(index, I64(BLOCK))]) for index in indices]
    targets = [e.at(out, b.mul(index, block_step)) for index in indices]
    with b.if_else(is_q8) as branches:
        for kind, branch in zip(QUANTISED[:2], branches, strict=True):
            with branch:
                _round_blocks(e, kind, sources, targets)


@Kernel
def quantise(
    first: int,
    last: int,
    thread: int,
    x: Floats,
    x_stride: int,
    blocks: int,
    is_q8: int,
    out: Bytes,
    row_step: int,
    block_step: int,
) -> None:
    for row in range(first, last):
        for block in range(0, blocks, AT_ONCE):
            target = at(out, row * row_step + block * block_step)
            _quantise_blocks(at(x, row * x_stride + block * BLOCK), blocks - block, target, block_step, is_q8)
