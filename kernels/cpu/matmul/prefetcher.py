"""Prefetches the weights of a later step while one is multiplied.

The prefetches are spread over the arithmetic, because a burst stalls the CPU. So does a second prefetch of a line.
"""

from collections.abc import Iterator
from itertools import cycle

from warmslot.kernels.cpu.isa.choice import TUNING
from warmslot.kernels.cpu.isa.emit import I64, LINE_BYTES, Emitter, Value
from warmslot.kernels.cpu.matmul.packing import QUADS, Packing


class Prefetcher:
    """Reads `TUNING.streams` streams, of which the first starts at `ahead`, and the others follow `apart` bytes apart.

    `pace` is 1, or their number if they are neighbouring lines of one stream. `share` is the bytes of each stream that
    fall to one turn.
    """

    def __init__(self, e: Emitter, ahead: Value, apart: Value, pace: Value, share: Value) -> None:
        self._e, self._apart, self._stride, self._share = e, apart, e.b.mul(pace, I64(LINE_BYTES)), share
        self._next, self._owed = e.variable(ahead), e.variable(I64(0))

    def evenly(self, packing: Packing) -> Iterator[None]:
        """Emits a quad's prefetches for each item, when one row has all the turns."""
        lines, rest = divmod(-(-packing.chunk_bytes // TUNING.streams), LINE_BYTES)
        for quad in cycle(range(QUADS)):
            if quad == 0 and rest:
                self._catch_up(I64(rest))
            for _ in range(lines * quad // QUADS, lines * (quad + 1) // QUADS):
                self._next_lines()
            yield

    def in_turns(self, turns: int) -> Iterator[None]:
        """Emits a quad's prefetches for each item, in a tile that has so many turns in each chunk."""
        for quad in cycle(range(QUADS)):
            if quad == 0:
                self.take_turns(turns)
            yield

    def take_turns(self, turns: int) -> None:
        self._catch_up(self._e.b.mul(self._share, I64(turns)))

    def _catch_up(self, more_bytes: Value) -> None:
        b = self._e.b
        b.store(b.add(b.load(self._owed), more_bytes), self._owed)
        test, body, end = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        with b.goto_block(test):
            b.cbranch(b.icmp_signed(">", b.load(self._owed), I64(0)), body, end)
        with b.goto_block(body):
            self._next_lines()
            b.store(b.sub(b.load(self._owed), I64(LINE_BYTES)), self._owed)
            b.branch(test)
        b.position_at_end(end)

    def _next_lines(self) -> None:
        e, first = self._e, self._e.opaque(self._e.b.load(self._next))
        for stream in range(TUNING.streams):
            e.prefetch(e.at(first, self._apart, stream))
        e.b.store(e.at(first, self._stride), self._next)
