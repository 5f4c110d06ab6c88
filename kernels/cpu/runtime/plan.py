"""Collects the phases of a step, and the memory that they work in."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS
from warmslot.kernels.cpu.runtime.kernel import BoundKernel
from warmslot.kernels.cpu.runtime.memory import reserve_floats
from warmslot.kernels.cpu.runtime.thread_pool import Pause, Phase
from warmslot.kernels.ops import Buffer


class Counters(NamedTuple):
    """Two indices into a step's counts: that of a number of rows, and that of whether there are any."""

    rows: int
    any_rows: int


def row_floats(width: int) -> int:
    """Returns a buffer's stride. A row has room for a panel past its end, which also avoids powers of two."""
    return (-(-width // PANEL_ROWS) + 1) * PANEL_ROWS


def floats(*values: float) -> NDArray[np.float32]:
    """Wraps numbers in an array, since a kernel takes only integers and pointers."""
    return np.array(values, np.float32)


class Plan:
    def __init__(self, counts: NDArray[np.int64], max_rows: int, max_sampled: int, threads: int) -> None:
        self.counts, self.threads = counts, threads
        self.phases: list[Phase] = []
        self.pauses: list[Pause] = []
        self._max_rows, self._max_sampled = max_rows, max_sampled
        self._buffers: dict[Buffer, NDArray[np.float32]] = {}
        self._scratch: dict[tuple[str, int, int], NDArray[np.float32]] = {}
        self._row_phase: Phase | None = None

    def array(self, buffer: Buffer) -> NDArray[np.float32]:
        if buffer not in self._buffers:
            count = self._max_sampled if buffer.sampled_only else self._max_rows
            self._buffers[buffer] = reserve_floats(count, row_floats(buffer.width))
        return self._buffers[buffer]

    def scratch(self, purpose: str, count: int, width: int) -> NDArray[np.float32]:
        """Returns an array that all layers share."""
        if (purpose, count, width) not in self._scratch:
            self._scratch[purpose, count, width] = reserve_floats(count, width)
        return self._scratch[purpose, count, width]

    def pause(self, counter: int, call: Callable[[int], None]) -> None:
        """Has Python make a call after the phases so far. It is given the count, and is left out if that is 0."""
        self.pauses.append(Pause(len(self.phases), counter, call))
        self.barrier()

    def barrier(self) -> None:
        """Has the next kernel wait until those so far have done all rows, because it reads others than its own."""
        self._row_phase = None

    def by_rows(self, counter: int, kernel: BoundKernel) -> None:
        """Adds a kernel whose work units are rows. Consecutive kernels on the same rows need no barrier."""
        if not self._row_phase or self._row_phase is not self.phases[-1] or self._row_phase.counter != counter:
            self._row_phase = Phase(counter, 1, self.threads)
            self.phases.append(self._row_phase)
        self._row_phase.kernels.append(kernel)
