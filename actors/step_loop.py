"""The one thread that touches the engine."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from warmslot.actors.channel import DeviceEnd
from warmslot.engine.leases import Lease, StaleLeaseError
from warmslot.jobs import Job

if TYPE_CHECKING:
    from warmslot.engine.engine import Engine, RegionStatus

logger = logging.getLogger("warmslot.device")

T = TypeVar("T")


class StepLoop:
    """`run` steps the engine. The other methods are for other threads, and take effect between steps, in order."""

    def __init__(self, engine: "Engine", channel: DeviceEnd) -> None:
        self._engine = engine
        self._channel = channel
        self._commands: deque[Callable[[], None]] = deque()
        self._last_begun: dict[int, int] = {}  # job id by slot id

    def run(self) -> None:
        """Ends only with a ConnectionError, when the front end hangs up."""
        advanced = False
        while True:
            for job_id, taken_tokens in self._channel.exchange(wait=not advanced):
                if taken_tokens is None:
                    self._engine.halt(job_id)
                else:
                    self._engine.acknowledge(job_id, taken_tokens)
            while self._commands:
                self._commands.popleft()()
            advanced = self._step()

    def begin(self, lease: Lease, job: Job, keep_tokens: int) -> None:
        self._post(lambda: self._begin(lease, job, keep_tokens))

    def end(self, lease: Lease, keep_tokens: int) -> None:
        self._post(lambda: self._end(lease, keep_tokens))

    def reap(self, slot_id: int, incarnation: int) -> Future[int | None]:
        """Answers with the last job that the dead actor began."""
        return self._ask(lambda: self._reap(slot_id, incarnation))

    def regions(self) -> Future[list["RegionStatus"]]:
        return self._ask(self._engine.regions)

    def _post(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        self._channel.wake()

    def _ask(self, question: Callable[[], T]) -> Future[T]:
        answer: Future[T] = Future()
        self._post(lambda: answer.set_result(question()))
        return answer

    def _begin(self, lease: Lease, job: Job, keep_tokens: int) -> None:
        try:
            self._engine.begin(lease, job, keep_tokens)
        except StaleLeaseError:
            return
        except Exception as error:
            self._fail([job.id], error)
        self._last_begun[lease.slot_id] = job.id

    def _end(self, lease: Lease, keep_tokens: int) -> None:
        with suppress(StaleLeaseError):
            self._engine.end(lease, keep_tokens)

    def _reap(self, slot_id: int, incarnation: int) -> int | None:
        self._engine.reap(slot_id, incarnation)
        return self._last_begun.pop(slot_id, None)

    def _step(self) -> bool:
        try:
            if outputs := self._engine.step():
                self._channel.queue_outputs(outputs)
        except Exception as error:
            self._fail(list(self._last_begun.values()), error)
            return False
        return bool(outputs)

    def _fail(self, job_ids: list[int], error: Exception) -> None:
        """The front end ignores the news for a job whose last output it already has."""
        logger.error("the device failed", exc_info=error)
        for job_id in job_ids:
            self._engine.halt(job_id)
        self._channel.queue_failure(job_ids, f"the device failed: {error!r}")
