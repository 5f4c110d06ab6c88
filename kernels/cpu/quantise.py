"""Activations as a quantised matmul reads them: blocks of 32 int8, a float32 scale and an int32 offset."""

from numba import types

from warmslot.kernels.cpu.emit import F32, FLOATS, I8, I32, LANES, Emitter, Value, vector
from warmslot.kernels.cpu.simd import MEMORY, at, operation
from warmslot.kernels.cpu.stage import Bytes, Floats, Kernel
from warmslot.kernels.weights import BLOCK

INPUT_SCALE_AT, INPUT_OFFSET_AT, INPUT_BLOCK_BYTES = BLOCK, BLOCK + 4, BLOCK + 8


@operation(types.none, MEMORY, MEMORY, types.int32)
def _quantise_block(e: Emitter, x: Value, out: Value, zero_point: Value) -> None:
    b = e.b
    low, high = e.load(FLOATS, x), e.load(FLOATS, x, 4 * LANES)
    largest = e.reduce(e.maximum(e.absolute(low), e.absolute(high)), e.maximum)
    inverse = e.splat(b.fdiv(F32(127), e.maximum(largest, F32(1e-30))))
    (_, low), (_, high) = e.round(b.fmul(low, inverse)), e.round(b.fmul(high, inverse))
    e.store(b.trunc(low, vector(I8)), out)
    e.store(b.trunc(high, vector(I8)), out, LANES)
    e.store(b.fmul(largest, F32(1 / 127)), out, INPUT_SCALE_AT)
    e.store(b.mul(e.reduce(b.add(low, high), b.add), b.sub(I32(0), zero_point)), out, INPUT_OFFSET_AT)


@Kernel
def quantise(
    first: int, last: int, thread: int, x: Floats, x_stride: int, blocks: int, zero_point: int, out: Bytes
) -> None:
    for row in range(first, last):
        for block in range(blocks):
            target = at(out, (row * blocks + block) * INPUT_BLOCK_BYTES)
            _quantise_block(at(x, row * x_stride + block * BLOCK), target, zero_point)
