"""The part of holding the sequences' states that is alike on the CPU and on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import EngineLimits, KvBlob, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RingShape
from warmslot.kernels.states.history import History
from warmslot.kernels.states.rings import Ring


class PagePool(Protocol):
    def copy_page(self, source: int, target: int) -> None: ...
    def read_rows(self, page: int, offset: int, count: int) -> bytes: ...
    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int) -> None: ...


P = TypeVar("P", bound=PagePool)


class PooledRing(Ring, Generic[P]):
    def __init__(self, shape: RingShape, limits: EngineLimits, make_pool: Callable[[KvShape, int], P]) -> None:
        self.shape, self.pool = shape, make_pool(shape.pages, shape.pool_pages(limits))
        super().__init__(shape, limits, self.pool.copy_page)


class BorrowedRing(PooledRing[P]):
    """Reads the ring of another runner, which alone gives out its pages."""

    def __init__(self, shape: RingShape, owner: PooledRing[P]) -> None:
        self.shape, self.pool, self._tables = shape, owner.pool, owner._tables

    def begin_step(self, batch: Sequence[SequenceChunk]) -> None: ...

    def end_step(self, batch: Sequence[SequenceChunk]) -> None: ...


class BaseStates(ABC, Generic[P]):
    """Holds the rings, and notes where drafts lie. A backend adds the history and the recurrent layers' memory.

    That memory holds no draft. The drafts' inputs lie beside it, and the accepted ones are replayed from there.
    """

    history: History

    def __init__(
        self,
        kv: KvShape,
        limits: EngineLimits,
        count: int,
        make_pool: Callable[[KvShape, int], P],
        owner: "BaseStates[P] | None",
    ) -> None:
        """`owner` has the rings if the KV is borrowed."""
        self._kv, self._limits, self._count = kv, limits, count
        self.window: PooledRing[P]
        self.tail: PooledRing[P]
        if owner:
            self.window, self.tail = BorrowedRing(kv.window_ring, owner.window), BorrowedRing(kv.tail_ring, owner.tail)
        else:
            self.window, self.tail = (PooledRing(shape, limits, make_pool) for shape in (kv.window_ring, kv.tail_ring))
        self.rings = [ring for ring in (self.window, self.tail) if ring.shape.pages.paged]
        self._drafts: dict[int, range] = {}  # the positions of each state's drafts

    def check(self, state: int, drafts: int = 0) -> None:
        """Refuses a state or drafts that there is no room for, because a kernel would write past the end."""
        if not 0 <= state < self._count:
            raise ValueError(f"there is no state {state}: the runner was built for {self._count}")
        if drafts > (most := self._limits.draft_tokens if state < self._limits.sequences else 0):
            raise ValueError(f"state {state} takes {most} drafts, not {drafts}")

    def advance(self, chunk: SequenceChunk) -> int:
        """Notes the chunk's drafts, and returns how many of the state's earlier drafts the chunk accepts."""
        accepted = self._accepted(chunk.state, chunk.position)
        self._drafts[chunk.state] = range(chunk.end - len(chunk.checks), chunk.end)
        return accepted

    def write(self, state: int, position: int, blob: KvBlob) -> None:
        self.check(state)
        data, done = np.frombuffer(blob, np.uint8), self._kv.float_bytes
        if len(data) != (size := self._kv.state_blob_bytes(position)):
            raise ValueError(f"a state after {position} tokens has {size} bytes, not {len(data)}")
        self._drafts.pop(state, None)
        for ring in self.rings:
            ring.renew(state, position)
            for page, offset, count in ring.pieces(state, position):
                start, done = done, done + count * ring.shape.pages.token_bytes
                ring.pool.write_rows(page, offset, data[start:done].data, 0)
        if len(history := data[self._kv.recurrent_bytes : self._kv.float_bytes]):
            self._write_history(state, self.history.take_blob(state, position, history))
        self._write_recurrent(state, data[: self._kv.recurrent_bytes])

    @abstractmethod
    def _write_history(self, state: int, rows: NDArray[np.float32]) -> None: ...

    @abstractmethod
    def _write_recurrent(self, state: int, data: NDArray[np.uint8]) -> None: ...

    def _accepted(self, state: int, position: int) -> int:
        drafts = self._drafts.get(state, range(0))
        return len(range(drafts.start, min(position, drafts.stop)))

    def _copy_rows(self, source: int, target: int, position: int) -> None:
        """Copies the history, and shares the rings' pages."""
        self.check(source)
        self.check(target)
        self.history.copy(source, target, position)
        for ring in self.rings:
            ring.share(source, target, position)

    def _read_rings(self, state: int, position: int) -> list[bytes]:
        return [ring.pool.read_rows(*piece) for ring in self.rings for piece in ring.pieces(state, position)]
