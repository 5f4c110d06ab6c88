"""What the kernels need to know about an instruction set. Its operations take and return 16 lanes of 32 bits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmslot.kernels.cpu.isa.emit import I32, Emitter, Value

Cells = dict[tuple[int, int], Value]
"""A value for each row of a tile and each of its vectors."""

Quads = Callable[[int], list[Value]]
"""Gives a tile's vectors of weights for the number of a quad, which is four columns. A lane has a row's four bytes."""

Dots = Callable[[Emitter, Quads, range, list[Value], list[Value] | None], Cells]
"""Takes weights, the quads to multiply, a pointer to the int8 input of each row, and maybe a start for each row's sums.

It returns the exact sums. Short sums are two int16 in a lane, for the first and the last two columns of the quads.
"""

Add = Callable[[Emitter, Value | None, Value, Value], Value]
"""Takes a total, or None for zero, and two vectors. It adds the products of each lane's parts to the total."""


class Tuning(NamedTuple):
    """How much work each kernel keeps in registers. No size affects a bit of any result."""

    float_tile: tuple[int, int]  # the rows and the vectors of a matmul's tile, with float weights
    integer_tile: tuple[int, int]  # the same with quantised weights
    streams: int  # the places at which a matmul of few rows reads its weights at once, since memory is faster so
    attention_tile: tuple[int, int]  # the queries and the vectors of a tile over float KV
    code_tile: tuple[int, int]  # the queries and the lanes of a register, in a tile over quantised KV
    strip_vectors: int  # in a strip of a delta-net's state
    outer_rows: int = 8  # in the tallest tile whose registers also hold the sums over its chunks
    row_vectors: int = 2  # in the tile of a matmul of one row, which also unpacks its weights in the registers
    word_tile: tuple[int, int] | None = None  # the tile of `matmul/words.py`, where that is faster than floats


class Interleaved(NamedTuple):
    """Another `dots` for many rows, which needs each two quads of the weights rearranged as they are unpacked."""

    arrange: Callable[[Emitter, Value, Value], list[Value]]
    dots: Dots


class InstructionSet(NamedTuple):
    name: str
    features: set[str]  # those that it needs, by LLVM's names
    tuning: Tuning
    dots: Dots
    add_pairs: Add  # a lane's parts are two int16
    look_up: Callable[[Emitter, Sequence[int], Value], Value]  # replaces each byte, below 16, by its entry in a table
    has_short_sums: bool = False  # `dots` adds in 16 bits, since widening would cost as much as multiplying
    takes_signed: bool = False  # `dots` takes the weights' bytes as signed, and not as unsigned
    shifts_bytes: bool = False  # it can shift each byte on its own, which often saves a mask
    interleaved: Interleaved | None = None


def quad_by_quad(add: Add) -> Dots:
    """Makes `dots` of an operation that multiplies four bytes of weights by four of the input, in each lane."""

    def dots(e: Emitter, weights: Quads, quads: range, inputs: list[Value], starts: list[Value] | None) -> Cells:
        sums: Cells = {}
        for quad in quads:
            vectors = weights(quad)
            for r, x in enumerate(inputs):
                values = e.splat(e.load(I32, x, 4 * quad))
                for v, own in enumerate(vectors):
                    sums[r, v] = add(e, sums.get((r, v), starts[r] if starts else None), own, values)
        return sums

    return dots
