"""Holds the sequences' states. The recurrent part lies as in a blob, and each ring has a pool of its own.

A recurrent state holds no draft. The drafts' inputs lie beside it, and the accepted ones are replayed from there.
"""

from collections.abc import Callable, Iterator

import numpy as np

from warmslot.kernels.cpu.attention.pool import Pool
from warmslot.kernels.cpu.runtime.memory import reserve_bytes
from warmslot.kernels.interface import EngineLimits, KvBlob, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RingShape
from warmslot.kernels.rings import Ring

Replay = Callable[[int, int, int], None]
"""Advances a recurrent state by the first drafts of another: (target, source, how many)."""


class PooledRing(Ring):
    def __init__(self, shape: RingShape, limits: EngineLimits) -> None:
        self.shape, self.pool = shape, Pool(shape.pages, shape.pool_pages(limits))
        super().__init__(shape, limits, self.pool.copy_page)


class States:
    def __init__(self, kv: KvShape, limits: EngineLimits) -> None:
        self._kv, self._limits, self._count = kv, limits, max(1, limits.states)
        self.window, self.tail = PooledRing(kv.window_ring, limits), PooledRing(kv.tail_ring, limits)
        self.rings = [ring for ring in (self.window, self.tail) if ring.shape.pages.paged]
        shape, self._spare = kv.recurrent, self._count
        self.recurrent = _floats(self._count + 1, shape.layers, shape.layer_floats)
        self.draft_inputs = _floats(shape.layers, limits.sequences, limits.draft_tokens * shape.input_floats)
        self._drafts: dict[int, range] = {}  # the positions of each state's drafts

    def check(self, state: int, drafts: int = 0) -> None:
        if not 0 <= state < self._count:
            raise ValueError(f"there is no state {state}: the runner was built for {self._count}")
        if drafts > (most := self._limits.draft_tokens if state < self._limits.sequences else 0):
            raise ValueError(f"state {state} takes {most} drafts, not {drafts}")

    def advance(self, chunk: SequenceChunk) -> int:
        """Notes the chunk's drafts, and returns how many of the state's earlier drafts the chunk accepts."""
        accepted, end = self._accepted(chunk.state, chunk.position), chunk.position + len(chunk.tokens)
        self._drafts[chunk.state] = range(end - len(chunk.checks), end)
        return accepted

    def copy(self, source: int, target: int, position: int, replay: Replay) -> None:
        self.check(source)
        self.check(target)
        self._copy_recurrent(source, target, position, replay)
        for ring in self.rings:
            ring.share(source, target, position)

    def read(self, state: int, position: int, replay: Replay) -> bytes:
        self.check(state)
        rows = [pool.read_rows(*piece) for pool, *piece in self._pieces(state, position)]
        if self._accepted(state, position):
            self._copy_recurrent(state, state := self._spare, position, replay)
        return b"".join([self.recurrent[state].reshape(-1).data, *rows])

    def write(self, state: int, position: int, blob: KvBlob) -> None:
        self.check(state)
        data, done = np.frombuffer(blob, np.uint8), self._kv.recurrent_bytes
        if len(data) != (size := self._kv.state_blob_bytes(position)):
            raise ValueError(f"a state after {position} tokens has {size} bytes, not {len(data)}")
        self.recurrent[state].reshape(-1).view(np.uint8)[:] = data[:done]
        self._drafts.pop(state, None)
        for ring in self.rings:
            ring.renew(state, position)
        for pool, page, offset, count in self._pieces(state, position):
            start, done = done, done + count * pool.kv.token_bytes
            pool.write_rows(page, offset, data[start:done].data, 0)

    def _accepted(self, state: int, position: int) -> int:
        drafts = self._drafts.get(state, range(0)) if self._kv.recurrent.layers else range(0)
        return len(range(drafts.start, min(position, drafts.stop)))

    def _copy_recurrent(self, source: int, target: int, position: int, replay: Replay) -> None:
        self.recurrent[target] = self.recurrent[source]
        if accepted := self._accepted(source, position):
            replay(target, source, accepted)
        self._drafts.pop(target, None)

    def _pieces(self, state: int, position: int) -> Iterator[tuple[Pool, int, int, int]]:
        return ((ring.pool, *piece) for ring in self.rings for piece in ring.pieces(state, position))


def _floats(*shape: int) -> np.ndarray:
    return reserve_bytes(4 * int(np.prod(shape)), huge_pages=False).view(np.float32).reshape(shape)
