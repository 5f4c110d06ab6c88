"""Starts the processes of a model's ranks, and passes calls to them.

The CUDA backend takes one GPU for its process, so each rank but the last has a process (`worker.py`). Calls reach those
through a socket, in order. The rows of a step never do: they go from rank to rank through a `Group`.
"""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from warmslot.errors import StartupError
from warmslot.kernels.errors import RANK_DIED, DeviceLostError
from warmslot.kernels.interface import EngineLimits, KvBlob, KvStore, ModelRunner, QueuedBlob, SequenceChunk
from warmslot.kernels.ranks.group import Group
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.loading.gpu import visible_to
from warmslot.loading.offload import Offload
from warmslot.machine import is_simulated, usable_cores
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings

PING_INTERVAL_S = 1

_ANY_DRAW = SamplerInput()


class Call(NamedTuple):
    method: str  # of the rank's runner, or "load", "join" or "ping"
    arguments: tuple[Any, ...] = ()
    runner: int = 0  # 1 for an assistant


class Load(NamedTuple):
    """What a rank builds its runners from."""

    weights: ModelWeights  # the whole model's
    limits: EngineLimits
    settings: DeviceSettings  # with only this rank
    group: Group

    def join(self) -> None:
        uses_nccl = self.settings.hardware.device == "cuda" and not is_simulated()
        self.group.join(uses_nccl, is_pipeline=self.settings.assigned.ranks[0].shards == 1)


class RankProcess(KvStore):
    """Stands for a rank in a child process. Its calls queue behind its steps."""

    def __init__(self, gpus: str, token_bytes: int, on_death: Callable[[], None]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "warmslot.loading.parallel.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stderr=sys.stderr,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": gpus},
            )
        self._connection, self._token_bytes, self._is_dead = Connection(ours.detach()), token_bytes, False
        self._answers = deque[Future[Any]]()
        self._reader = threading.Thread(target=self._read_answers, args=(on_death,), name="rank", daemon=True)
        self._reader.start()

    def send(self, pickled: bytes) -> None:
        try:
            self._connection.send_bytes(pickled)
        except OSError as error:
            raise DeviceLostError(RANK_DIED) from error

    def tell(self, method: str, *arguments: object) -> None:
        self.send(pickle.dumps(Call(method, arguments)))

    def ask(self, method: str, *arguments: object) -> Future[Any]:
        self._answers.append(answer := Future[Any]())
        self.check()  # after this, the reader is sure to see the answer
        self.tell(method, *arguments)
        return answer

    def loaded(self, answer: Future[Any], timeout_s: int) -> Any:
        """Waits for the rank to load. That may take any time, so only the seconds in which it is stopped count."""
        stopped_s = 0
        while not wait([answer], 1).done:
            is_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
            stopped_s = stopped_s + 1 if is_stopped else 0
            if 0 < timeout_s <= stopped_s:
                raise StartupError(f"the process of a rank has been stopped for {timeout_s} s (see --device-timeout)")
        return answer.result()

    def copy_page(self, source: int, target: int) -> None:
        self.tell("copy_page", source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return self.ask("read_rows", page, count).result()

    def queue_read(self, page: int, count: int) -> QueuedBlob:
        return QueuedBlob(count * self._token_bytes, self.ask("read_rows", page, count).result)

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        self.tell("write_rows", page, offset, bytes(blob), shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        self.tell("copy_state", source, target, position)

    def read_state(self, state: int, position: int) -> bytes:
        return self.ask("read_state", state, position).result()

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        self.tell("write_state", state, position, bytes(blob))

    def check(self) -> None:
        if self._is_dead:
            raise DeviceLostError(RANK_DIED)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._reader.join()
        self._connection.close()

    def _read_answers(self, on_death: Callable[[], None]) -> None:
        with suppress(OSError, EOFError):
            while True:
                answer = self._connection.recv()
                self._answers.popleft().set_result(answer)
        self._is_dead = True
        while self._answers:
            self._answers.popleft().set_exception(DeviceLostError(RANK_DIED))
        on_death()


class Ranks:
    """Loads all ranks at once, the last of them in this process, and joins them."""

    def __init__(
        self,
        weights: ModelWeights,
        limits: EngineLimits,
        settings: DeviceSettings,
        build_last: Callable[[Load], ModelRunner],
    ) -> None:
        ranks = settings.assigned.ranks
        threads = max(1, (settings.hardware.threads or usable_cores()) // len(ranks))
        each = [settings.updated(ranks=(rank,), threads=threads) for rank in ranks]
        self.offloads, self._ping_at = [Offload.of(weights, own) for own in each], 0.0
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder := tempfile.mkdtemp(prefix="warmslot-"), ignore_errors=True)
            *loads, own = [Load(weights, limits, each[at], Group(folder, at, len(ranks))) for at in range(len(ranks))]
            self.group, self.others = own.group, list[RankProcess]()
            for rank, offload in zip(ranks[:-1], self.offloads, strict=False):
                self.others.append(RankProcess(visible_to(rank, ranks), offload.device_kv.token_bytes, own.group.abort))
                cleanup.callback(self.others[-1].close)
            asked = [other.ask("load", load) for other, load in zip(self.others, loads, strict=True)]
            self.last = build_last(own)
            cleanup.callback(self.last.close)
            timeout_s = settings.hardware.device_timeout_s
            answers = [other.loaded(answer, timeout_s) for other, answer in zip(self.others, asked, strict=True)]
            if error := next((answer for answer in answers if isinstance(answer, StartupError)), None):
                raise error
            self.numerics: list[str] = list(dict.fromkeys([*answers, self.last.numerics]))
            for other in self.others:  # one may have died since it loaded, and nothing can end a wait to join it
                other.loaded(other.ask("join"), timeout_s)
            own.join()
            shutil.rmtree(folder, ignore_errors=True)  # it goes now, in case this process is killed
            self.close = cleanup.pop_all().close

    def tell_others(self, call: Call) -> None:
        pickled = pickle.dumps(call)
        for other in self.others:
            other.send(pickled)

    def check(self, is_idle: bool) -> None:
        """An idle device waits here for a frozen rank, so that the front end finds the device silent."""
        for other in self.others:
            other.check()
        if is_idle and time.monotonic() >= self._ping_at:
            for other in self.others:
                other.ask("ping").result()
            self._ping_at = time.monotonic() + PING_INTERVAL_S


def without_sampling(batch: Sequence[SequenceChunk], keeps_inserted: bool) -> list[SequenceChunk]:
    """Returns a batch for a rank that does not sample. Its draws only mark the rows that the last rank samples."""
    return [
        chunk._replace(
            draw=chunk.draw and _ANY_DRAW,
            checks=[_ANY_DRAW] * len(chunk.checks),
            scoring=[_ANY_DRAW] * len(chunk.scoring),
            inserted=chunk.inserted if keeps_inserted else None,
        )
        for chunk in batch
    ]
