"""Prefetches the weights of a later step while one is multiplied.

The prefetches are spread over the arithmetic, because a burst stalls the CPU. So does a second prefetch of a line.
"""

from collections.abc import Iterator
from itertools import cycle

from warmslot.kernels.cpu.isa.choice import TUNING
from warmslot.kernels.cpu.isa.emit import I64, LINE_BYTES, Emitter, Value
from warmslot.kernels.cpu.matmul.packing import PANEL_VECTORS, QUADS, Packing

PARTS = 1024
BURST_BYTES = 1024
"""A tile of several rows checks whether prefetches are due once for each chunk, or for this much of a larger one."""


class Prefetcher:
    """Reads `TUNING.streams` streams, of which the first starts at `ahead`, and the others follow `apart` bytes apart.

    `pace` is 1, or their number if they are neighbouring lines of one stream. A *turn* is the product of one row and
    one vector of a chunk, and `share` is what it prefetches of each stream, in PARTS of a byte.
    """

    def __init__(self, e: Emitter, ahead: Value, apart: Value, pace: Value, share: Value) -> None:
        self._e, self._apart, self._stride, self._share = e, apart, e.b.mul(pace, I64(LINE_BYTES)), share
        self._next, self._owed = e.variable(ahead), e.variable(I64(0))

    def evenly(self, packing: Packing, turns: int) -> Iterator[None]:
        """Emits a quad's prefetches for each item, in a tile of the only row."""
        share = PARTS * packing.chunk_bytes // (TUNING.streams * PANEL_VECTORS)
        lines, rest = divmod(share * turns, PARTS * LINE_BYTES)
        for quad in cycle(range(QUADS)):
            self._e.keep_order()
            if quad == 0 and rest:
                self._catch_up(I64(rest))
            for _ in range(lines * quad // QUADS, lines * (quad + 1) // QUADS):
                self._next_lines()
            yield

    def in_turns(self, packing: Packing, turns: int) -> Iterator[None]:
        """Emits a quad's prefetches for each item, in a tile that has so many turns in each chunk."""
        b, looks = self._e.b, min(QUADS, max(1, packing.chunk_bytes // BURST_BYTES))
        for quad in cycle(range(QUADS)):
            if quad * looks % QUADS < looks:
                self._catch_up(b.udiv(b.mul(self._share, I64(turns)), I64(looks)))
            yield

    def take_turns(self, turns: int) -> None:
        if turns:
            self._catch_up(self._e.b.mul(self._share, I64(turns)))

    def _catch_up(self, more: Value) -> None:
        b = self._e.b
        b.store(b.add(b.load(self._owed), more), self._owed)
        test, body, end = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        with b.goto_block(test):
            b.cbranch(b.icmp_signed(">", b.load(self._owed), I64(0)), body, end)
        with b.goto_block(body):
            self._next_lines()
            b.store(b.sub(b.load(self._owed), I64(PARTS * LINE_BYTES)), self._owed)
            b.branch(test)
        b.position_at_end(end)

    def _next_lines(self) -> None:
        e, first = self._e, self._e.opaque(self._e.b.load(self._next))
        for stream in range(TUNING.streams):
            e.prefetch(e.at(first, self._apart, stream))
        e.b.store(e.at(first, self._stride), self._next)
