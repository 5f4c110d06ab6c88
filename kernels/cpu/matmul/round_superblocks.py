"""Rounds activations 256 at a time, to the superblocks that `rounding.py` describes."""

from functools import reduce

from numba import types

from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.isa.emit import F32, FLOATS, I8, I16, I32, LANES, Emitter, Value, constant, vector
from warmslot.kernels.cpu.isa.simd import MEMORY, at, is_given, operation, row_at
from warmslot.kernels.cpu.matmul.rounding import Rounding
from warmslot.kernels.cpu.runtime.kernel import Bytes, Ints, Kernel, Rows, Work
from warmslot.kernels.layouts import SUPERBLOCK


def _add_neighbours(e: Emitter, pairs: Value) -> Value:
    """Takes two int16 sums for each run of quads, and returns those of runs that are twice as long."""
    runs = e.b.bitcast(pairs, vector(I32, pairs.type.count // 2))
    halves = (e.shuffle(runs, runs, range(first, runs.type.count, 2)) for first in (0, 1))
    return e.b.add(*(e.b.bitcast(half, vector(I16, runs.type.count)) for half in halves))


def _add_parts(e: Emitter, whole: Value) -> Value:
    """Adds the two signed halves of each lane."""
    shift = constant(whole.type, whole.type.element.width // 2)
    return e.b.add(e.b.ashr(e.b.shl(whole, shift), shift), e.b.ashr(whole, shift))


@operation(types.none, MEMORY, MEMORY, MEMORY)
def _round_superblock(e: Emitter, x: Value, out: Value, fields: Value) -> None:
    b, rounding = e.b, Rounding(*(e.load(I32, fields, 4 * index) for index in range(len(Rounding._fields))))
    values = [e.load(FLOATS, x, 4 * first) for first in range(0, SUPERBLOCK, LANES)]
    largest = e.reduce(reduce(e.maximum, map(e.absolute, values)), e.maximum)
    inverse = e.splat(b.fdiv(F32(127), e.maximum(largest, F32(1e-30))))
    for index, lanes in enumerate(values):
        e.store(b.trunc(e.round(b.fmul(lanes, inverse))[1], vector(I8)), out, LANES * index)
    e.store(b.fmul(largest, F32(1 / 127)), out, SUPERBLOCK)

    # These are the sums of the first and the last two columns of each quad, as 16-bit sums have them.
    pairs, corrections = _add_parts(e, e.load(vector(I16, SUPERBLOCK // 2), out)), e.at(out, SUPERBLOCK + 4)
    for quads in 2, 4, 8:
        pairs = _add_neighbours(e, pairs)
        sums = _add_parts(e, b.bitcast(pairs, vector(I32, pairs.type.count // 2)))
        with b.if_then(b.and_(e.equals(rounding.chain_quads, quads), b.not_(e.equals(rounding.bias, 0)))):
            own = pairs if ISA.has_short_sums else sums
            e.store(b.mul(own, e.splat(b.trunc(b.neg(rounding.bias), own.type.element), own.type.count)), corrections)
        with b.if_then(b.and_(e.equals(rounding.scale_quads, quads), e.equals(rounding.has_offsets, 1))):
            e.store(b.trunc(sums, vector(I16, sums.type.count)), corrections)


@Kernel
def round_superblocks(
    work: Work, x: Rows, sources: Ints, columns: int, rounding: Ints, out: Bytes, row_step: int, step_stride: int
) -> None:
    """Work units are the rows of `out`. `sources` may say which row of `x` each is made from."""
    for row in range(work.first, work.last):
        source = row_at(x, sources[row] if is_given(sources) else row)
        for step in range(columns // SUPERBLOCK):
            _round_superblock(at(source, step * SUPERBLOCK), at(out, row * row_step + step * step_stride), rounding)
