"""Holds the sequences' states. The recurrent part lies as in a blob, and each ring has a pool of its own."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.attention.pool import Pool
from warmslot.kernels.cpu.runtime.memory import reserve_bytes
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.states.base import BaseStates
from warmslot.kernels.states.history import History


class OnThreads(NamedTuple):
    """The work that the runner does on all its threads."""

    copy: Callable[[NDArray[np.uint8], NDArray[np.uint8]], None]  # (source, target)
    replay: Callable[[int, int, int], None]  # advances a state by another's first drafts: (target, source, how many)


class States(BaseStates[Pool]):
    def __init__(self, kv: KvShape, limits: EngineLimits, owner: "States | None" = None) -> None:
        super().__init__(kv, limits, max(1, limits.states), Pool, owner)
        shape, self._spare = kv.recurrent, self._count
        self.recurrent = _floats(self._count + 1, shape.layers, shape.layer_floats)
        self.draft_inputs = _floats(shape.layers, limits.sequences, limits.draft_tokens * shape.input_floats)
        self.history = History(kv.history, limits, _floats(self._count, kv.history.capacity(limits), kv.history.width))

    def copy(self, source: int, target: int, position: int, threads: OnThreads) -> None:
        self._copy_rows(source, target, position)
        self._copy_recurrent(source, target, position, threads)

    def read(self, state: int, position: int, threads: OnThreads) -> bytes:
        self.check(state)
        parts = self.history.blob(state, position, self.history.rows[state]), *self._read_rings(state, position)
        if self._accepted(state, position):
            self._copy_recurrent(state, state := self._spare, position, threads)
        sources = [self._bytes_of(state), *(np.frombuffer(part, np.uint8) for part in parts)]
        blob = bytes(sum(map(len, sources)))  # filled before anything else sees it, which spares a copy
        rest = np.frombuffer(blob, np.uint8)
        for source in sources:
            threads.copy(source, rest[: len(source)])
            rest = rest[len(source) :]
        return blob

    def _write_history(self, state: int, rows: NDArray[np.float32]) -> None:
        self.history.rows[state] = rows

    def _write_recurrent(self, state: int, data: NDArray[np.uint8]) -> None:
        self._bytes_of(state)[:] = data

    def _copy_recurrent(self, source: int, target: int, position: int, threads: OnThreads) -> None:
        threads.copy(self._bytes_of(source), self._bytes_of(target))
        if accepted := self._accepted(source, position):
            threads.replay(target, source, accepted)
        self._drafts.pop(target, None)

    def _bytes_of(self, state: int) -> NDArray[np.uint8]:
        return self.recurrent[state].reshape(-1).view(np.uint8)


def _floats(*shape: int) -> np.ndarray:
    return reserve_bytes(4 * int(np.prod(shape)), huge_pages=False).view(np.float32).reshape(shape)
