"""The instruction sets of 64-bit ARM. A register has four lanes, and both sides of a product are signed bytes."""

from collections.abc import Sequence
from functools import partial

from llvmlite import ir

from warmslot.kernels.cpu.isa.emit import I8, I16, I32, INTS, LANES, Emitter, Value, vector
from warmslot.kernels.cpu.isa.record import Cells, InstructionSet, Interleaved, Quads, Tuning

_REGISTER_LANES = 4
_WORDS, _BYTES = vector(I32, _REGISTER_LANES), vector(I8, 4 * _REGISTER_LANES)


def _in_each_register(e: Emitter, a: Value, b: Value, order: Sequence[int]) -> Value:
    """Shuffles each register of `a` with the same one of `b`, whose lanes are numbered from 4."""
    return e.by_registers(_REGISTER_LANES, lambda a, b: e.shuffle(a, b, order), a, b)


def _multiply(e: Emitter, name: str, total: Value, *operands: Value) -> Value:
    return e.call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", _WORDS, total, *(e.b.bitcast(x, _BYTES) for x in operands))


def _four_quads(e: Emitter, x: Value, quad: int) -> Value:
    """Loads the register of the input that holds the quad. LLVM loads it only once."""
    return e.load(_WORDS, x, 4 * (quad - quad % _REGISTER_LANES))


def _dots(e: Emitter, weights: Quads, quads: range, inputs: list[Value], starts: list[Value] | None) -> Cells:
    """`sdot` can take its quad of the input from any lane of a register, which saves broadcasting it."""
    sums: Cells = {}
    for quad in quads:
        for v, own in enumerate(weights(quad)):
            for r, x in enumerate(inputs):
                four, total = _four_quads(e, x, quad), sums.get((r, v), starts[r] if starts else INTS(None))
                values = e.shuffle(four, four, [quad % _REGISTER_LANES] * LANES)
                sums[r, v] = e.by_registers(_REGISTER_LANES, partial(_multiply, e, "sdot"), total, own, values)
    return sums


def _interleave(e: Emitter, first: Value, second: Value) -> list[Value]:
    """Gives a register eight columns of two rows, as `smmla` takes them, in place of four columns of four rows."""
    return [_in_each_register(e, first, second, order) for order in ((0, 4, 1, 5), (2, 6, 3, 7))]


def _matrix_dots(e: Emitter, weights: Quads, quads: range, inputs: list[Value], starts: list[Value] | None) -> Cells:
    """`smmla` multiplies two rows of input by two of weights, over eight columns. An odd last row goes twice."""
    pairs = [(r, min(r + 1, len(inputs) - 1)) for r in range(0, len(inputs), 2)]
    squares: dict[tuple[int, int, int], Value] = {}
    for quad in quads:
        column = quad % _REGISTER_LANES - quad % 2
        for v, own in enumerate(weights(quad)):
            for r, other in pairs:
                a, b = (_four_quads(e, inputs[row], quad) for row in (r, other))
                values = e.shuffle(a, b, [column, column + 1, column + 4, column + 5] * (LANES // _REGISTER_LANES))
                start = e.shuffle(starts[r], starts[other], [0, 1, LANES, LANES + 1] * 4) if starts else INTS(None)
                cell, add = (r, v, quad % 2), partial(_multiply, e, "smmla")
                squares[cell] = e.by_registers(_REGISTER_LANES, add, squares.get(cell, start), values, own)
    return {
        (r, v): _in_each_register(e, squares[r - r % 2, v, 0], squares[r - r % 2, v, 1], order)
        for r, order in zip(range(len(inputs)), [(0, 1, 4, 5), (2, 3, 6, 7)] * len(pairs), strict=False)
        for v in sorted({v for _, v, _ in squares})
    }


def _add_pairs(e: Emitter, total: Value | None, a: Value, b: Value) -> Value:
    def add(total: Value, *operands: Value) -> Value:
        shorts = [e.b.bitcast(each, vector(I16, 2 * _REGISTER_LANES)) for each in operands]
        for first in 0, 1:
            parts = (e.shuffle(each, each, range(first, 2 * _REGISTER_LANES, 2)) for each in shorts)
            total = e.b.add(total, e.call("llvm.aarch64.neon.smull.v4i32", _WORDS, *parts))
        return total

    return e.by_registers(_REGISTER_LANES, add, total or INTS(None), a, b)


def _look_up(e: Emitter, table: Sequence[int], codes: Value) -> Value:
    def look_up(own: Value) -> Value:
        found = e.call("llvm.aarch64.neon.tbl1.v16i8", _BYTES, ir.Constant(_BYTES, [*table]), e.b.bitcast(own, _BYTES))
        return e.b.bitcast(found, _WORDS)

    return e.by_registers(_REGISTER_LANES, look_up, codes)


_TUNING = Tuning((5, 1), (3, 1), streams=1, attention_tile=(6, 1), code_tile=(3, 8), strip_vectors=2, row_vectors=1)

NEON_DOTPROD = InstructionSet(
    "neon-dotprod",
    {"dotprod"},
    _TUNING,
    _dots,
    _add_pairs,
    _look_up,
    takes_signed=True,
    shifts_bytes=True,
)
NEON_I8MM = NEON_DOTPROD._replace(
    name="neon-i8mm",
    features={"dotprod", "i8mm"},
    tuning=_TUNING._replace(integer_tile=(4, 1)),
    interleaved=Interleaved(_interleave, _matrix_dots),
)
