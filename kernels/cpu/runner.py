"""The CPU's `ModelRunner`."""

from collections.abc import Callable, Sequence
from ctypes import memmove
from mmap import PAGESIZE
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.lowering import Lowering, weight_stacks
from warmslot.kernels.cpu.matmul.panels import Panels, Stack, pack_all
from warmslot.kernels.cpu.recurrent.states import OnThreads
from warmslot.kernels.cpu.runtime.step_inputs import StepInputs
from warmslot.kernels.cpu.runtime.thread_pool import Workers
from warmslot.kernels.interface import BlockingRunner, EngineLimits, KvBlob, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.progress import Progress
from warmslot.kernels.sampler_io import SamplerOutput

if TYPE_CHECKING:
    from warmslot.kernels.ranks.group import Group

NUMERICS_VERSION = 5
"""Raise it with any change that can alter a bit of KV: another rounding, order of a sum, split length or approximation.

It goes into the hashes of stored pages. Otherwise old KV would mix with new, and results would depend on the cache.
"""

MIN_SHARED_COPY_BYTES = 1 << 18
"""A smaller copy is done before the other threads have woken."""


class CpuRunner(BlockingRunner):
    numerics = f"cpu/{ISA.name}/{NUMERICS_VERSION}"
    has_short_sums = ISA.has_short_sums

    def __init__(
        self,
        ops: Sequence[Op],
        kv: KvShape,
        limits: EngineLimits,
        threads: int,
        show_progress: bool = False,
        beside: "CpuRunner | None" = None,
        group: "Group | None" = None,
    ) -> None:
        """Weights that the runner `beside` has already packed are shared with it, and so is borrowed KV."""
        shared: dict[Stack, Panels] = beside._packed if beside else {}
        stacks = (stack for op in ops for stack in weight_stacks(op) if stack not in shared)
        self._packed: dict[Stack, Panels] = shared | pack_all(stacks, threads, show_progress)
        owner = beside._lowering if beside and kv.is_borrowed else None
        self._lowering: Lowering = Lowering(ops, self._packed, kv, limits, threads, owner, group)
        lowering = self._lowering
        phases = lowering.plan.phases
        used = [kernel for phase in phases for bound in phase.kernels for kernel in bound.needed]
        pools = [lowering.pool, *(ring.pool for ring in lowering.states.rings)]
        kernels = dict.fromkeys([*used, *(kernel for pool in pools for kernel in pool.kernels)])
        for kernel in Progress(kernels, "Compiling kernels", disable=not show_progress, delay=1, unit=" kernels"):
            _ = kernel.compiled
        self._workers = Workers(phases, lowering.inputs.counts, threads, lowering.plan.pauses)

    def compute(self, batch: Sequence[SequenceChunk]) -> list[SamplerOutput]:
        sampler = self._lowering.sampler
        draws = [draw for chunk in batch for draw in chunk.draws]
        self._lowering.inputs.load(batch)
        if sampler:
            sampler.load(draws)
        self._workers.run()
        return sampler.results(len(draws)) if sampler else []

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        assert self._lowering.hidden
        rows = self._lowering.inputs.load_hidden()
        self._workers.run()
        states = self.read(self._lowering.hidden, rows)
        return lambda: states

    def copy_page(self, source: int, target: int) -> None:
        self._lowering.pool.copy_page(source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return self._lowering.pool.read_rows(page, 0, count, touch=self._touch)

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        self._lowering.pool.write_rows(page, offset, blob, shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        self._lowering.states.copy(source, target, position, self._threads)

    def read_state(self, state: int, position: int) -> bytes:
        return self._lowering.states.read(state, position, self._threads)

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        self._lowering.states.write(state, position, blob)

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self._lowering.plan.array(buffer)[:rows, : buffer.width].copy()

    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        self._lowering.plan.array(buffer)[: len(values), : buffer.width] = values

    def close(self) -> None:
        self._workers.close()

    @property
    def _threads(self) -> OnThreads:
        """Is made anew each time, as a reference cycle would keep a closed runner's weights in memory."""
        return OnThreads(self._copy, self._replay)

    def _touch(self, blob: NDArray[np.uint8]) -> None:
        self._run_aside(lambda inputs: inputs.load_fill(blob))

    def _copy(self, source: NDArray[np.uint8], target: NDArray[np.uint8]) -> None:
        shared = len(source) // PAGESIZE * PAGESIZE if len(source) >= MIN_SHARED_COPY_BYTES else 0
        if shared:
            self._run_aside(lambda inputs: inputs.load_fill(target, source))
        memmove(target.ctypes.data + shared, source.ctypes.data + shared, len(source) - shared)  # a blob is read-only

    def _replay(self, target: int, source: int, count: int) -> None:
        self._run_aside(lambda inputs: inputs.load_replay(target, source, count))

    def _run_aside(self, load: Callable[[StepInputs], None]) -> None:
        inputs = self._lowering.inputs
        counts = inputs.counts.copy()  # `fetch_states` may still want them
        load(inputs)
        self._workers.run()
        inputs.counts[:] = counts
