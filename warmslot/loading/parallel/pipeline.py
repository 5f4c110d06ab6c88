"""Pipeline parallelism: a model is split by layers into stages, each of which is a rank and works on another step."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels import ops
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.interface import EngineLimits, KvBlob, KvStore, ModelRunner, SequenceChunk
from warmslot.kernels.ranks.group import Group
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.kernels.split import LayeredRunner
from warmslot.loading.offload import Offload
from warmslot.loading.parallel.processes import Load, Ranks, without_sampling
from warmslot.models.architecture import passed_rows
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings
from warmslot.speculative.building import LastPart

log = logging.getLogger("warmslot.engine")

Rows = NDArray[np.float32]


def with_transport(op_list: Sequence[ops.Op], group: Group) -> list[ops.Op]:
    """Has a stage take its rows from the stage before it, and pass them to the next."""
    first = ops.Receive(cast(ops.Embed, op_list[0]).out) if group.rank else op_list[0]
    return [first, *op_list[1:], *([ops.Send(passed_rows(op_list))] if group.rank + 1 < group.size else [])]


@dataclass
class _Step:
    batch: list[SequenceChunk]
    wants_states: bool = False
    read_states: Callable[[], Rows] = lambda: np.zeros(0, np.float32)
    result: list[SamplerOutput] | Exception | None = None
    seconds: float = 0.0


class _LastStage(KvStore):
    """Runs on the caller's thread, as late as it can, so that the earlier stages have their work by then."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._queue: deque[Callable[[], object]] = deque()

    def submit(self, step: _Step) -> None:
        self._queue.append(partial(self._run, step))

    def finish(self, step: _Step) -> None:
        while step.result is None:
            self._queue.popleft()()

    def catch_up(self) -> None:
        while self._queue:
            self._queue.popleft()()

    def copy_page(self, source: int, target: int) -> None:
        self._in_turn(partial(self._runner.copy_page, source, target))

    def read_rows(self, page: int, count: int) -> bytes:
        self.catch_up()
        return self._runner.read_rows(page, count)

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        self._in_turn(partial(self._runner.write_rows, page, offset, bytes(blob), shift))

    def copy_state(self, source: int, target: int, position: int) -> None:
        self._in_turn(partial(self._runner.copy_state, source, target, position))

    def read_state(self, state: int, position: int) -> bytes:
        self.catch_up()
        return self._runner.read_state(state, position)

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        self._in_turn(partial(self._runner.write_state, state, position, bytes(blob)))

    def _in_turn(self, call: Callable[[], None]) -> None:
        if self._queue:
            self._queue.append(call)
        else:
            call()

    def _run(self, step: _Step) -> None:
        try:
            self._runner.submit(step.batch)
        except DeviceLostError:
            raise
        except Exception as error:  # the rows that it has not taken would go to the next step
            raise DeviceLostError(f"a rank has failed in a step: {error}") from error
        try:
            try:
                if step.wants_states:
                    step.read_states = self._runner.fetch_states()
            finally:
                step.result = self._runner.collect()
            step.seconds = self._runner.last_step_s
        except Exception as error:
            step.result = error


class PipelineParallelRunner(LayeredRunner):
    """Computes the same bits as the unsplit model, since the rows between two layers are float32 there too.

    A stage waits until the next one takes its rows. So the last stage catches up before an earlier one is read.
    """

    is_pipeline_parallel = True

    def __init__(
        self, weights: ModelWeights, limits: EngineLimits, settings: DeviceSettings, build: Callable[..., ModelRunner]
    ) -> None:
        def build_last(load: Load) -> ModelRunner:
            own = Offload.of(weights, load.settings)
            self.last_part = LastPart(weights, own.device_layers, with_transport(own.device_ops(), load.group))
            return build(self.last_part.ops, own.device_kv, limits, load.settings, True, group=load.group)

        self._ranks = ranks = Ranks(weights, limits, settings, build_last)
        self._last, self.steps_in_flight = _LastStage(ranks.last), ranks.group.size
        parts = zip([*ranks.others, self._last], [own.device_kv for own in ranks.offloads], strict=True)
        super().__init__(list(parts), ranks.last)
        self.numerics, self.has_short_sums = ", then ".join(ranks.numerics), ranks.last.has_short_sums
        self._steps: deque[_Step] = deque()
        for layers, gpu, *_ in settings.assigned.ranks:
            log.info("layers %d to %d run on %s", layers[0], layers[-1], f"GPU {gpu}" if gpu else "the CPU")

    def check(self) -> None:
        self._ranks.check(is_idle=not self._steps)

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        for number, stage in enumerate(self._ranks.others):
            stage.tell("submit", without_sampling(batch, keeps_inserted=not number))
        own = [each._replace(tokens=list(each.tokens), pages=list(each.pages), inserted=None) for each in batch]
        self._steps.append(step := _Step(own))
        self._last.submit(step)

    def fetch_states(self) -> Callable[[], Rows]:
        step = self._steps[-1]
        step.wants_states = True
        return lambda: step.read_states()

    def collect(self) -> list[SamplerOutput]:
        self._last.finish(step := self._steps.popleft())
        if not self._steps:  # an assistant reads the last stage's KV without passing through its queue
            self._last.catch_up()
        self._ranks.check(is_idle=False)  # a GPU whose wait was aborted has computed nonsense
        if isinstance(step.result, Exception):
            raise step.result
        self.last_step_s = step.seconds * self.steps_in_flight
        return step.result or []

    def read_rows(self, page: int, count: int) -> bytes:
        self._last.catch_up()
        return super().read_rows(page, count)

    def read_state(self, state: int, position: int) -> bytes:
        self._last.catch_up()
        return super().read_state(state, position)

    def close(self) -> None:
        self._ranks.close()
