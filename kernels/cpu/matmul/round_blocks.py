"""Rounds activations 32 at a time, to the blocks that `rounding.py` describes."""

from collections.abc import Callable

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
from warmslot.kernels.cpu.isa.simd import MEMORY, at, is_given, operation, row_at
from warmslot.kernels.cpu.matmul.merges import STEP_COLUMNS
from warmslot.kernels.cpu.matmul.packing import QUADS
from warmslot.kernels.cpu.matmul.rounding import GROUPS, MULTIPLIERS_AT, Rounding, rounding_for
from warmslot.kernels.cpu.runtime.kernel import Bytes, Ints, Kernel, Rows, Work
from warmslot.kernels.layouts import BLOCK, INTEGER_TYPES

STEP_BLOCKS = STEP_COLUMNS // BLOCK
AT_ONCE = LANES // GROUPS
"""This many blocks are rounded together, with a lane for each of their groups."""

GROUP_SUM = 124.875
"""The bound on a group's sum before rounding, which adds at most a half for each of its 8 values."""

LARGEST_MULTIPLE = 30.875
"""Multipliers up to 31 keep a block's sum below 2**22, so that adding it to ROUNDER_BITS makes it a float."""

Blocks = list[tuple[Value, Value]]  # the two halves of each
Combine = Callable[[Value, Value], Value]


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
    """The last three fields of `rounding` are IR values."""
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
    parts = [rounded]
    if rounding.scale_quads < QUADS:
        parts = [[(pair[i], INTS(None)) for pair in rounded] for i in (0, 1)]
    corrections = [_correction(e, rounding, part, scales, multipliers) for part in parts]
    shorts = b.bitcast(b.trunc(multipliers, vector(I16)), vector(I64, AT_ONCE))
    for index, out in enumerate(targets):
        for number, lanes in enumerate([scales, *corrections]):
            e.store(b.extract_element(lanes, I32(index * GROUPS)), out, rounding.scale_at + 4 * number)
        if rounding.is_grouped:
            e.store(b.extract_element(shorts, I32(index)), out, MULTIPLIERS_AT)


def _correction(e: Emitter, rounding: Rounding, rounded: Blocks, scales: Value, multipliers: Value) -> Value:
    b = e.b
    totals = _over_blocks(e, b.mul(_over_groups(e, rounded, b.add), multipliers), b.add)
    whole = b.sub(constant(INTS, ROUNDER_BITS), b.mul(totals, e.splat(rounding.bias)))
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
    for form in sorted({own[:3] for own in map(rounding_for, INTEGER_TYPES) if own and own.columns == BLOCK}):
        with b.if_then(b.and_(*(e.equals(fields[i], int(form[i])) for i in (1, 2)))):
            _round_blocks(e, Rounding(*form, *fields[3:]), sources, targets)


@Kernel
def round_blocks(
    work: Work, x: Rows, sources: Ints, columns: int, rounding: Ints, out: Bytes, row_step: int, step_stride: int
) -> None:
    """Work units are the rows of `out`. `sources` may say which row of `x` each is made from."""
    blocks, block_step = columns // BLOCK, row_step // STEP_BLOCKS
    for row in range(work.first, work.last):
        source = row_at(x, sources[row] if is_given(sources) else row)
        for block in range(0, blocks, AT_ONCE):
            target = at(out, row * row_step + block // STEP_BLOCKS * step_stride + block % STEP_BLOCKS * block_step)
            _quantise_blocks(at(source, block * BLOCK), blocks - block, target, block_step, rounding)
