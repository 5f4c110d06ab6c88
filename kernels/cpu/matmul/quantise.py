"""Rounds activations for a quantised matmul: to blocks of 32 int8, a float32 scale and a correction.

A correction is an int32 that takes the weights' zero point out of the sum again. For weights with offsets it is the
float32 sum of the values, which multiplies the offset. If the weights scale each half of a block, each half has one.

Where sums are 16 bits wide, a block for 8-bit weights is rounded in four groups of 8 columns, as (4, group, 2). A
group's positive values add up to at most 128, and so do its negative ones, so its products with bytes cannot overflow.
That alone would be coarser than rounding to 127. But each group also has its own int16 multiple of the block's scale,
which widening a sum applies for free, so one large value coarsens 8 columns instead of 32.
"""

from collections.abc import Callable
from typing import NamedTuple

from numba import types

from warmslot.kernels.cpu.isa.emit import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    ROUNDER_BITS,
    VECTOR_BYTES,
    Emitter,
    Value,
    constant,
    vector,
)
from warmslot.kernels.cpu.isa.features import HAS_SHORT_SUMS
from warmslot.kernels.cpu.isa.simd import MEMORY, at, is_given, operation, row_at
from warmslot.kernels.cpu.matmul.panels import PANEL_LAYOUTS, zero_point
from warmslot.kernels.cpu.runtime.kernel import Bytes, Ints, Kernel, Rows, Work
from warmslot.kernels.layouts import BLOCK, INTEGER_TYPES, WeightType

INPUT_SCALE_AT, INPUT_CORRECTIONS_AT, INPUT_MULTIPLIERS_AT = BLOCK, BLOCK + 4, BLOCK + 8

GROUPS = 4
AT_ONCE = LANES // GROUPS
"""This many blocks are rounded together, with a lane for each of their groups."""

GROUP_SUM = 124.875
"""The bound on a group's sum before rounding, which adds at most a half for each of its 8 values."""

LARGEST_MULTIPLE = 30.875
"""Multipliers up to 31 keep a block's sum below 2**22, so that adding it to ROUNDER_BITS makes it a float."""

Blocks = list[tuple[Value, Value]]  # the two halves of each
Combine = Callable[[Value, Value], Value]


class Rounding(NamedTuple):
    is_grouped: bool
    corrections: int
    zero_point: int
    has_offsets: bool

    @property
    def block_bytes(self) -> int:
        return BLOCK + 4 + 4 * self.corrections + 2 * GROUPS * self.is_grouped


def rounding_for(kind: WeightType) -> Rounding:
    layout = PANEL_LAYOUTS[kind]
    assert layout.groups <= 2 and not (layout.has_offsets and zero_point(kind))
    return Rounding(HAS_SHORT_SUMS and layout.planes == (8,), layout.groups, zero_point(kind), layout.has_offsets)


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
    """Returns for each group its block's scale, its multiplier, and the inverse of their product."""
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


def _round_blocks(e: Emitter, rounding: Rounding, sources: list[Value], targets: list[Value]) -> None:
    """The last two fields of `rounding` are IR values."""
    b = e.b
    blocks = [(e.load(FLOATS, x), e.load(FLOATS, x, VECTOR_BYTES)) for x in sources]
    sizes = [(e.absolute(low), e.absolute(high)) for low, high in blocks]
    scales, multipliers, inverses = _scale_groups(e, sizes, blocks) if rounding.is_grouped else _scale_blocks(e, sizes)
    rounded = []
    for index, (halves, out) in enumerate(zip(blocks, targets, strict=True)):
        inverse = e.shuffle(inverses, inverses, (index * GROUPS + lane // 2 % GROUPS for lane in range(LANES)))
        low, high = (e.round(b.fmul(half, inverse))[1] for half in halves)
        e.store(b.trunc(low, vector(I8)), out)
        e.store(b.trunc(high, vector(I8)), out, LANES)
        rounded.append((low, high))
    parts = [rounded] if rounding.corrections == 1 else [[(pair[i], INTS(None)) for pair in rounded] for i in (0, 1)]
    corrections = [_correction(e, rounding, part, scales, multipliers) for part in parts]
    shorts = b.bitcast(b.trunc(multipliers, vector(I16)), vector(I64, AT_ONCE))
    for index, out in enumerate(targets):
        for number, lanes in enumerate([scales, *corrections]):
            e.store(b.extract_element(lanes, I32(index * GROUPS)), out, INPUT_SCALE_AT + 4 * number)
        if rounding.is_grouped:
            e.store(b.extract_element(shorts, I32(index)), out, INPUT_MULTIPLIERS_AT)


def _correction(e: Emitter, rounding: Rounding, rounded: Blocks, scales: Value, multipliers: Value) -> Value:
    b = e.b
    totals = _over_blocks(e, b.mul(_over_groups(e, rounded, b.add), multipliers), b.add)
    whole = b.sub(constant(INTS, ROUNDER_BITS * HAS_SHORT_SUMS), b.mul(totals, e.splat(rounding.zero_point)))
    scaled = b.bitcast(b.fmul(b.sitofp(totals, FLOATS), scales), INTS)
    return b.select(b.icmp_signed("!=", rounding.has_offsets, I32(0)), scaled, whole)


@operation(types.none, MEMORY, types.int64, MEMORY, types.int64, MEMORY)
def _quantise_blocks(e: Emitter, x: Value, count: Value, out: Value, block_step: Value, rounding: Value) -> None:
    """Rounds the first AT_ONCE of `count` blocks. If there are fewer, it repeats the first one."""
    b = e.b
    indices = [b.select(b.icmp_signed("<", I64(index), count), I64(index), I64(0)) for index in range(AT_ONCE)]
    sources = [b.gep(x, [b.mul(index, I64(BLOCK))]) for index in indices]
    targets = [e.at(out, b.mul(index, block_step)) for index in indices]
    fields = [e.load(I32, rounding, 4 * index) for index in range(len(Rounding._fields))]
    for form in sorted({rounding_for(kind)[:2] for kind in INTEGER_TYPES}):
        with b.if_then(b.and_(*(b.icmp_signed("==", fields[i], I32(int(form[i]))) for i in (0, 1)))):
            _round_blocks(e, Rounding(*form, *fields[2:]), sources, targets)


@Kernel
def quantise(
    work: Work, x: Rows, sources: Ints, blocks: int, rounding: Ints, out: Bytes, row_step: int, block_step: int
) -> None:
    """Work units are the rows of `out`. `sources` may say which row of `x` each is made from."""
    for row in range(work.first, work.last):
        source = row_at(x, sources[row] if is_given(sources) else row)
        for block in range(0, blocks, AT_ONCE):
            target = at(out, row * row_step + block * block_step)
            _quantise_blocks(at(source, block * BLOCK), blocks - block, target, block_step, rounding)
