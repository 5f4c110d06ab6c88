"""The CUDA backend's runner. Every write is queued on one stream, so calls take effect in their order."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warmslot.kernels.cuda.lowering import Lowering
from warmslot.kernels.cuda.matmul.plans import step_sizes
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.choices import Choices
from warmslot.kernels.cuda.runtime.compiler import SIMULATED
from warmslot.kernels.cuda.runtime.step_inputs import Step
from warmslot.kernels.cuda.runtime.storage import Storage, stacks_of
from warmslot.kernels.interface import EngineLimits, KvBlob, ModelRunner, QueuedBlob, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.progress import Progress
from warmslot.kernels.ranks.group import Group
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput

NUMERICS_VERSION = 5
"""Raise it with any change that can alter a bit of KV, since it is part of every page hash."""

MOST_GRAPHS = 128
"""The shapes of step whose graphs are kept. Each is captured when it first occurs."""


def device_bytes(
    ops: Sequence[Op], kv: KvShape, limits: EngineLimits, fast_prefill: bool = False, beside: Sequence[Op] = ()
) -> int:
    """Returns the memory that a runner would take apart from its KV pool. It allocates nothing and reads no weights.

    `beside` has the operations of a runner whose weights this one would share.
    """
    sizes = []

    def allocate(*shape: int, dtype: torch.dtype) -> torch.Tensor:
        sizes.append((tensor := device.without_memory(*shape, dtype=dtype)).nbytes)
        return tensor

    other = Storage(limits, allocate, {})
    borrowed = {stack: other.packed(stack) for stack in stacks_of(beside)}
    owner = Lowering([], kv, limits, False, allocate, {}) if kv.is_borrowed else None
    sizes.clear()
    Lowering(ops, kv, limits, fast_prefill, allocate, borrowed, owner)
    return sum(sizes) - (0 if owner else limits.pages * kv.page_bytes)


class _Submitted(NamedTuple):
    start: device.Event
    end: device.Event  # of its computing
    done: device.Event  # of that and of all that was added to the step later
    read_outputs: Callable[[], list[SamplerOutput]]
    step: Step
    rows: int  # without padding


class CudaRunner(ModelRunner):
    """Runs a model on one GPU, and replays its steps as CUDA graphs."""

    def __init__(
        self,
        ops: Sequence[Op],
        kv: KvShape,
        limits: EngineLimits,
        fast_prefill: bool = False,
        show_progress: bool = False,
        host_threads: int = 1,
        beside: "CudaRunner | None" = None,
        choices: Choices | None = None,
        group: Group | None = None,
    ) -> None:
        """`host_threads` compute the experts that are `on_host`. `beside` shares its weights and any borrowed KV."""
        hardware = "simulator" if SIMULATED else f"sm_{device.architecture()}"
        self.numerics = f"cuda/{hardware}/{NUMERICS_VERSION}" + "/fast-prefill" * fast_prefill
        borrowed = beside._lowering.storage.weights if beside else {}
        owner = beside._lowering if beside and kv.is_borrowed else None
        self._lowering: Lowering = Lowering(
            ops, kv, limits, fast_prefill, device.zeros, borrowed, owner, choices, group
        )
        lowering = self._lowering
        lowering.storage.upload(show_progress)
        kernels = sorted(lowering.kernels, key=attrgetter("name"))
        for kernel in Progress(kernels, "Compiling kernels", disable=not show_progress, delay=1, unit=" kernels"):
            kernel.prepare()
        device.Event().wait()  # a kernel may read its weights before the work ahead of it has ended
        self.steps_in_flight = 1 if lowering.has_ngrams else 2  # the host must see a token to look its n-grams up
        self._calls = lru_cache(MOST_GRAPHS)(lowering.calls)
        of_all_rows = [product for op, product in lowering.products if not op.out.sampled_only]
        self.step_sizes = step_sizes(of_all_rows, lowering.choices)
        self._submitted: deque[_Submitted] = deque()
        if offloaded := {op: index for index, op in enumerate(lowering.moe_ops) if op.on_host}:
            from warmslot.kernels.cpu.moe.experts import HostExperts  # other models need not import the CPU's kernels
            from warmslot.kernels.cpu.runner import CpuRunner

            lowering.host = HostExperts(list(offloaded), limits.batch_tokens, host_threads)
            self.numerics += f"/experts-{sum(1 << index for index in offloaded.values()):x}-on-{CpuRunner.numerics}"
            self.has_short_sums = CpuRunner.has_short_sums

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        self._submit(batch, samples=True)

    def submit_forward(self, batch: Sequence[SequenceChunk]) -> None:
        self._submit(batch, samples=False)

    @device.detect_device_loss()
    def submit_draws(self, draws: Sequence[SamplerInput]) -> None:
        sampler, last = self._lowering.sampler, self._submitted[-1]
        assert sampler
        sampler.load(draws)
        sampler.launch(len(draws))
        self._submitted[-1] = last._replace(read_outputs=sampler.fetch(), done=device.Event())

    @device.detect_device_loss()
    def _submit(self, batch: Sequence[SequenceChunk], samples: bool) -> None:
        lowering = self._lowering
        sampler = lowering.sampler if samples else None
        try:
            step = lowering.load(batch)._replace(samples=samples)
            if sampler:
                sampler.load([draw for chunk in batch for draw in chunk.draws])
            calls = lowering.calls(step) if step.prefill_chunks else self._calls(step)
            start = device.Event()
            for call in calls:
                call()
        except BaseException:
            lowering.forget_tables()
            raise
        read_outputs, end = sampler.fetch() if sampler else list, device.Event()
        self._submitted.append(_Submitted(start, end, end, read_outputs, step, lowering.loaded.rows))
        written = [page for each in batch for page in each.pages[each.position // PAGE_TOKENS : pages_for(each.end)]]
        lowering.pool.note_writes(written, end)
        lowering.states.note_writes([chunk.state for chunk in batch], end)

    @device.detect_device_loss()
    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        last = self._submitted[-1]
        copy = device.download(self._lowering.launch_hidden(last.step)[: last.rows])
        self._submitted[-1] = last._replace(done=device.Event())
        return copy.numpy

    @device.detect_device_loss()
    def collect(self) -> list[SamplerOutput]:
        start, end, done, read_outputs, *_ = self._submitted.popleft()
        done.wait()
        self.last_step_s = end.seconds_since(start)
        return read_outputs()

    @device.detect_device_loss()
    def copy_page(self, source: int, target: int) -> None:
        self._lowering.pool.copy_page(source, target)

    @device.detect_device_loss()
    def read_rows(self, page: int, count: int) -> bytes:
        return self._lowering.pool.read_rows(page, 0, count)

    @device.detect_device_loss()
    def queue_read(self, page: int, count: int) -> QueuedBlob:
        return self._lowering.pool.queue_read(page, count)

    @device.detect_device_loss()
    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        self._lowering.pool.write_rows(page, offset, blob, shift)

    @device.detect_device_loss()
    def copy_state(self, source: int, target: int, position: int) -> None:
        self._lowering.states.copy(source, target, position)

    @device.detect_device_loss()
    def read_state(self, state: int, position: int) -> bytes:
        return self._lowering.states.read(state, position)

    @device.detect_device_loss()
    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        self._lowering.states.write(state, position, blob)

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self._lowering.storage.rows(buffer)[:rows, : buffer.width].cpu().numpy().copy()

    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        self._lowering.storage.rows(buffer)[: len(values), : buffer.width] = torch.tensor(values)

    def close(self) -> None:
        """Frees the device's memory now, for the next runner."""
        with suppress(RuntimeError):  # the call that met a device fault has already reported it
            device.Event().wait()
        self._calls.cache_clear()
        self._submitted.clear()
        if host := vars(self._lowering).get("host"):  # a second close finds nothing
            host.close()
        vars(self._lowering).clear()
