"""Pipeline parallelism: a model is split by layers over several devices, each of which works on another step.

The CUDA backend takes one GPU for its process, so each stage but the last has a process (`pipeline_worker.py`).
Calls reach those through a socket, in order, and rows go from stage to stage through torch.distributed.
"""

import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, cast

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch.distributed import FileStore, ProcessGroupGloo

from warmslot.errors import StartupError
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.interface import EngineLimits, KvBlob, KvStore, ModelRunner, SequenceChunk
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput
from warmslot.kernels.split import LayeredRunner, row_count, with_rows
from warmslot.loading.offload import Offload
from warmslot.machine import usable_cores
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings
from warmslot.speculative.building import LastPart

log = logging.getLogger("warmslot.engine")

_STAGE_DIED = "the process of a stage has died"

PING_INTERVAL_S = 1

Rows = NDArray[np.float32]


class StageLink:
    """Carries rows to and from a stage's neighbours, on the loopback. The constructor waits for all other stages."""

    def __init__(self, folder: str, rank: int, stages: int, width: int) -> None:
        options: Any = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._group: Any = ProcessGroupGloo(FileStore(f"{folder}/stages", stages), rank, stages, options)
        cast(Any, self._group).barrier().wait()  # after this, nobody needs the folder
        self.rank, self._stages, self._width = rank, stages, width
        self._sent: deque[Any] = deque()

    def send(self, rows: Rows) -> None:
        """Never waits: no more steps are in flight than there are stages, so the oldest has arrived."""
        if len(self._sent) == self._stages:
            self._sent.popleft().wait()
        self._sent.append(self._group.send([torch.from_numpy(rows)], self.rank + 1, 0))

    def receive(self, count: int) -> Rows:
        rows = torch.empty(count, self._width)
        self._group.recv([rows], self.rank - 1, 0).wait()
        return rows.numpy()


class _Stage(KvStore):
    """Gives access to one stage's pages and states. Its calls queue behind its steps."""

    @abstractmethod
    def tell(self, method: str, *arguments: object) -> None: ...

    @abstractmethod
    def ask(self, method: str, *arguments: object) -> bytes: ...

    def copy_page(self, source: int, target: int) -> None:
        self.tell("copy_page", source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return self.ask("read_rows", page, count)

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        self.tell("write_rows", page, offset, bytes(blob), shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        self.tell("copy_state", source, target, position)

    def read_state(self, state: int, position: int) -> bytes:
        return self.ask("read_state", state, position)

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        self.tell("write_state", state, position, bytes(blob))


@contextmanager
def _as_device_lost() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError) as error:
        raise DeviceLostError(_STAGE_DIED) from error


class _EarlierStage(_Stage):
    """Stands for a stage in a child process."""

    def __init__(self, gpu: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "warmslot.loading.pipeline_worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stderr=sys.stderr,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": gpu},
            )
        self._connection = Connection(ours.detach())

    @_as_device_lost()
    def tell(self, method: str, *arguments: object) -> None:
        self._connection.send((method, arguments))

    def ask(self, method: str, *arguments: object) -> bytes:
        self.tell(method, *arguments)
        return self.answer()

    @_as_device_lost()
    def answer(self) -> Any:
        return self._connection.recv()

    def loaded(self, timeout_s: int) -> Any:
        """Waits for the stage to load. That may take any time, so only the seconds in which it is stopped count."""
        stopped_s = 0
        while not self._connection.poll(1):
            is_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
            stopped_s = stopped_s + 1 if is_stopped else 0
            if 0 < timeout_s <= stopped_s:
                raise StartupError(f"the process of a stage has been stopped for {timeout_s} s (see --device-timeout)")
        return self.answer()

    def check(self) -> None:
        if self._process.poll() is not None:
            raise DeviceLostError(_STAGE_DIED)

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.communicate()


@dataclass
class _Step:
    batch: list[SequenceChunk]
    wants_states: bool = False
    read_states: Callable[[], Rows] = lambda: np.zeros(0, np.float32)
    result: list[SamplerOutput] | Exception | None = None
    seconds: float = 0.0


class _LastStage(_Stage):
    """Runs on the caller's thread, as late as it can, so that the earlier stages have their work by then."""

    def __init__(self, runner: ModelRunner, link: StageLink) -> None:
        self._runner, self._link = runner, link
        self._queue: deque[Callable[[], object]] = deque()

    def submit(self, step: _Step) -> None:
        self._queue.append(partial(self._run, step))

    def finish(self, step: _Step) -> None:
        while step.result is None:
            self._queue.popleft()()

    def catch_up(self) -> None:
        while self._queue:
            self._queue.popleft()()

    def tell(self, method: str, *arguments: object) -> None:
        call = partial(getattr(self._runner, method), *arguments)
        if self._queue:
            self._queue.append(call)
        else:
            call()

    def ask(self, method: str, *arguments: object) -> bytes:
        self.catch_up()
        return getattr(self._runner, method)(*arguments)

    def _run(self, step: _Step) -> None:
        try:
            with _as_device_lost():
                rows = self._link.receive(row_count(step.batch))
            self._runner.submit(with_rows(step.batch, rows))
            try:
                if step.wants_states:
                    step.read_states = self._runner.fetch_states()
            finally:
                step.result = self._runner.collect()
            step.seconds = self._runner.last_step_s
        except Exception as error:
            step.result = error


class PipelineParallelRunner(LayeredRunner):
    """Computes the same bits as the unsplit model, since the rows between two layers are float32 there too."""

    is_pipeline_parallel = True

    def __init__(
        self, weights: ModelWeights, limits: EngineLimits, settings: DeviceSettings, build: Callable[..., ModelRunner]
    ) -> None:
        self.steps_in_flight = count = len(settings.assigned.stages)
        threads = max(1, (settings.hardware.threads or usable_cores()) // count)
        each = [settings.updated(stages=(stage,), threads=threads) for stage in settings.assigned.stages]
        offloads = [Offload.of(weights, own) for own in each]
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder := tempfile.mkdtemp(prefix="warmslot-"), ignore_errors=True)
            self._earlier = [_EarlierStage(stage.gpu) for stage in settings.assigned.stages[:-1]]
            for stage in self._earlier:
                cleanup.callback(stage.close)
            joins = [partial(StageLink, folder, rank, count, weights.spec.passed_width) for rank in range(count)]
            for rank, stage in enumerate(self._earlier):
                stage.tell("load", offloads[rank], limits, each[rank], joins[rank])
            self.last_part = LastPart(offloads[-1].device_layers, offloads[-1].device_ops())
            last = build(self.last_part.ops, offloads[-1].device_kv, limits, each[-1], True)
            cleanup.callback(last.close)
            answers = [stage.loaded(settings.hardware.device_timeout_s) for stage in self._earlier]
            if error := next((answer for answer in answers if isinstance(answer, StartupError)), None):
                raise error
            self._last = _LastStage(last, joins[-1]())
            shutil.rmtree(folder, ignore_errors=True)  # it goes now, in case this process is killed
            self._cleanup = cleanup.pop_all()
        parts = zip([*self._earlier, self._last], [own.device_kv for own in offloads], strict=True)
        super().__init__(list(parts), last)
        self.numerics = ", then ".join(dict.fromkeys([*answers, last.numerics]))
        self.has_short_sums = last.has_short_sums
        self._steps: deque[_Step] = deque()
        self._ping_at = 0.0
        for layers, gpu, *_ in settings.assigned.stages:
            log.info("layers %d to %d run on %s", layers[0], layers[-1], f"GPU {gpu}" if gpu else "the CPU")

    def check(self) -> None:
        """An idle device waits here for a frozen stage, so that the front end finds the device silent."""
        super().check()
        if not self._steps and time.monotonic() >= self._ping_at:
            for stage in self._earlier:
                stage.ask("ping")
            self._ping_at = time.monotonic() + PING_INTERVAL_S

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        batch = [chunk._replace(tokens=list(chunk.tokens), pages=list(chunk.pages)) for chunk in batch]
        unsampled = [each._replace(draw=None, checks=[SamplerInput()] * len(each.checks), scoring=()) for each in batch]
        for stage in self._earlier:
            stage.tell("step", unsampled)
            unsampled = [chunk._replace(inserted=None) for chunk in unsampled]
        self._steps.append(step := _Step(batch))
        self._last.submit(step)

    def fetch_states(self) -> Callable[[], Rows]:
        step = self._steps[-1]
        step.wants_states = True
        return lambda: step.read_states()

    def collect(self) -> list[SamplerOutput]:
        self._last.finish(step := self._steps.popleft())
        if not self._steps:  # an assistant reads the last stage's KV without passing through its queue
            self._last.catch_up()
        if isinstance(step.result, Exception):
            raise step.result
        self.last_step_s = step.seconds * self.steps_in_flight
        return step.result or []

    def close(self) -> None:
        self._cleanup.close()
