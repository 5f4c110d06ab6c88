"""The small products of attention over float KV, whose sums stay in registers.

Each output adds its terms one after another, in its own lane. So the shape of the tile that it falls in, which
varies with the batch and the CPU, cannot change its bits.
"""

from typing import Any

from numba.core import cgutils

from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.isa.emit import F32, FLOATS, I64, LANES, LINE_BYTES, VECTOR_BYTES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import row_tile

NEAR_PREFETCH_ROWS = 3 if ISA.has_short_sums else 0
"""A tile of up to this many rows waits for memory and soon reaches what it prefetches, so it prefetches into L1."""


def float_tile(kind: str, max_rows: int, vectors: int) -> Any:
    """A term is a column of float32 A times a row of B, which has 16-bit floats of the given kind."""
    term_bytes = 2 * LANES * vectors

    def emit(rows: int, e: Emitter, operands: Value) -> None:
        """out = a @ b, or out += if `adds`. Each term prefetches as many bytes as it reads, from `ahead` on."""
        a, a_stride, b, b_stride, terms, out, out_stride, adds, ahead = operands
        a_rows = [e.opaque(e.b.gep(a, [e.b.mul(a_stride, I64(r))])) for r in range(rows)]
        sums = {(r, v): cgutils.alloca_once_value(e.b, FLOATS(None)) for r in range(rows) for v in range(vectors)}
        for k in e.loop(terms):
            for offset in range(0, term_bytes, LINE_BYTES):
                e.prefetch(e.at(ahead, k, term_bytes), offset, rows <= NEAR_PREFETCH_ROWS)
            term = e.b.gep(b, [e.b.mul(k, b_stride)])
            right = [e.load_floats(kind, term, 2 * LANES * v) for v in range(vectors)]
            left = [e.splat(e.load(F32, e.at(row, k, 4))) for row in a_rows]
            for (r, v), total in sums.items():
                e.b.store(e.fma(left[r], right[v], e.b.load(total)), total)
        out_rows = [e.b.gep(out, [e.b.mul(out_stride, I64(r))]) for r in range(rows)]
        with e.b.if_then(e.b.icmp_signed("!=", adds, I64(0))):
            for (r, v), total in sums.items():
                e.b.store(e.b.fadd(e.b.load(total), e.load(FLOATS, out_rows[r], v * VECTOR_BYTES)), total)
        for (r, v), total in sums.items():
            e.store(e.b.load(total), out_rows[r], v * VECTOR_BYTES)

    return row_tile(f"tile_{kind}_{vectors}", max_rows, emit)
