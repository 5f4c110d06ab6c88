"""Passes submissions, releases and index updates to one scheduler actor, in batches when they come fast."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from ray.actor import ActorHandle

from warmslot.actors.scheduler import SchedulerActor
from warmslot.actors.supervision.calls import DEATHS
from warmslot.actors.supervision.liveness import Heartbeat
from warmslot.actors.transport.remote import remote_call
from warmslot.errors import GenerationError
from warmslot.scheduler.messages import QueueFullError, SchedulerInput, Submission, Work
from warmslot.scheduler.placement import Placement

logger = logging.getLogger("warmslot.runtime")

P = ParamSpec("P")
T = TypeVar("T")

SCHEDULER_DIED = "the scheduler actor died"

_Waiters = dict[int, asyncio.Future[None]]
"""What each submission's sender waits for, by the submission's place in its batch."""


class SchedulerCalls:
    """Everything reaches the scheduler in order. While one batch is under way, the next one gathers.

    A scheduler that dies has all its work submitted again, so its death is no error here.
    """

    def __init__(
        self,
        actor: ActorHandle[SchedulerActor],
        heartbeat: Heartbeat,
        supervise: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self.actor, self.heartbeat, self._supervise = actor, heartbeat, supervise
        self._batch: list[SchedulerInput] = []
        self._waiters: _Waiters = {}
        self._batches_under_way = 0

    def submit(self, work: Sequence[Work]) -> asyncio.Future[None]:
        """Returns a future that raises QueueFullError if the work is refused."""
        accepted = self._waiters[len(self._batch)] = asyncio.get_running_loop().create_future()
        self.post(Submission(work))
        return accepted

    def post(self, *inputs: SchedulerInput) -> None:
        self._batch += inputs
        if not self._batches_under_way:
            self.flush()

    def call(
        self, method: Callable[Concatenate[SchedulerActor, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        """Makes any other call, behind all that has been posted."""
        self.flush()
        return remote_call(self.actor, method, *args, **kwargs)

    def flush(self) -> None:
        if self._batch:
            batch, waiters, self._batch, self._waiters = self._batch, self._waiters, [], {}
            self._batches_under_way += 1
            call = remote_call(self.actor, SchedulerActor.take, batch, logger.isEnabledFor(logging.DEBUG))
            self._supervise(self._settle(call, waiters))

    async def placing(self, call: Awaitable[list[Placement]]) -> None:
        with suppress(*DEATHS):
            log_placements(await self.heartbeat.guard(call))

    async def _settle(
        self, call: Awaitable[tuple[dict[int, QueueFullError], list[Placement]]], waiters: _Waiters
    ) -> None:
        refusals: dict[int, QueueFullError] = {}
        try:
            refusals, placements = await self.heartbeat.answer(call, GenerationError, SCHEDULER_DIED)
            log_placements(placements)
        except GenerationError as error:
            if not isinstance(error.__cause__, DEATHS):
                raise
        for index, waiter in waiters.items():
            if waiter.done():
                continue
            if index in refusals:
                waiter.set_exception(refusals[index])
            else:
                waiter.set_result(None)
        self._batches_under_way -= 1
        self.flush()


def log_placements(placements: list[Placement]) -> None:
    for placement in placements:
        logger.debug("%s", placement)
