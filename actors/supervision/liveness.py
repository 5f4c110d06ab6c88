"""Heartbeats, by which the front end learns that an actor has died, is frozen, or does not start.

Every deadline here counts ticks of the front end's event loop, and not time. A front end that was stopped, or a machine
that was suspended, therefore blames no actor for the time that has passed.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import ray
from ray.exceptions import RayError

from warmslot.actors.ray_host.driver import unless_lost
from warmslot.actors.supervision.calls import DEATHS, ActorLostError, answer
from warmslot.errors import WarmslotError

T = TypeVar("T")

TICK_S = 1
START_TIMEOUT_S = 60
"""An actor may wait this long for its process while no other actor starts either. Ray starts only a few at a time."""

MIN_UNHEALTHY_S = 3
"""An actor counts as unhealthy once it has been silent for a third of its timeout, and at least this long."""


class Watched:
    """The base class of every actor, with the two methods that a `Heartbeat` calls.

    An actor's own methods stay in Ray's default concurrency group, which runs one caller's calls one at a time and in
    order. `watch` and `pulse` have their own threads, so a long queue of commands does not delay them.
    """

    THREADS: ClassVar = {"liveness": 2}

    @ray.method(concurrency_group="liveness")
    def watch(self) -> None:
        """Never returns, so the call ends only by failing with the actor."""
        threading.Event().wait()

    @ray.method(concurrency_group="liveness")
    def pulse(self) -> None:
        """Answers as long as the process runs."""


@dataclass
class Starts:
    """Ray's progress in starting actors, which all the heartbeats of one supervisor share."""

    count: int = 0
    is_stalled: bool = False  # an actor has timed out since the last one started


class Heartbeat:
    """Watches one actor from its creation, and ends the calls that wait for it once it is given up."""

    def __init__(self, name: str, actor: Any, starts: Starts) -> None:
        self.has_started = self.has_timed_out = False  # it has timed out if it did not start in time
        self._name, self._actor, self._starts = name, actor, starts
        self._silent_s = self._timeout_s = 0
        self._loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def is_stopped(self) -> bool:
        return self._loss.done()

    @property
    def is_answering(self) -> bool:
        is_silent = self._silent_s >= max(MIN_UNHEALTHY_S, self._timeout_s // 3)
        return self.has_started and not is_silent and not self._loss.done()

    async def run(
        self,
        timeout_s: int,
        interval_s: Callable[[], float],
        is_reachable: Callable[[], bool] = lambda: True,
        start_timeout_s: int = 0,
    ) -> None:
        """Returns when the actor is given up. With a `timeout_s` of 0, it also returns once the actor has started.

        Silence counts only while `is_reachable` says that the actor's node could have answered.
        """
        self._timeout_s = timeout_s
        if await self._is_silent_for(start_timeout_s := start_timeout_s or START_TIMEOUT_S, is_reachable):
            self.has_timed_out = self._starts.is_stalled = True
            self.stop(f"Ray did not start {self._name} within {start_timeout_s} s")
        while timeout_s and not (await asyncio.wait([self._loss], timeout=interval_s()))[0]:
            if await self._is_silent_for(timeout_s, is_reachable):
                self.stop(f"{self._name} is frozen: it has not answered for {timeout_s} s (see --device-timeout)")

    def stop(self, cause: str = "") -> None:
        if not self._loss.done():
            self._loss.set_result(cause or f"{self._name} died")

    async def end(self) -> str:
        """Waits until the actor is dead or given up, and returns the cause."""
        if not self._loss.done():
            with suppress(*DEATHS):
                await self.guard(self._actor.watch.remote())
        self.stop()
        return self._loss.result()

    async def answer(self, call: Awaitable[T], failure: type[WarmslotError], cause_of_death: str) -> T:
        return await answer(self.guard(call), failure, cause_of_death)

    async def guard(self, call: Awaitable[T]) -> T:
        """Awaits a call, and raises ActorLostError if the actor is given up first.

        Ray would fail a call to a frozen actor only once its process is gone, and that may be never.
        """
        result = await unless_lost(call, self._loss, ActorLostError)
        if not self.has_started:
            self._starts.count, self._starts.is_stalled = self._starts.count + 1, False
        self.has_started, self._silent_s = True, 0
        return result

    async def _is_silent_for(self, timeout_s: int, is_reachable: Callable[[], bool]) -> bool:
        if self._loss.done():
            return False
        reply, starts = asyncio.create_task(self._pulse()), self._starts.count
        try:
            while not (await asyncio.wait([reply], timeout=TICK_S))[0]:
                if not self.has_started and starts != self._starts.count:
                    self._silent_s, starts = 0, self._starts.count
                self._silent_s += is_reachable()
                if self._silent_s >= timeout_s:
                    return True
            return False
        finally:
            reply.cancel()

    async def _pulse(self) -> None:
        """Returns once the actor has answered a pulse or has been given up. An error is not an answer."""
        try:
            await self.guard(self._actor.pulse.remote())
        except (RayError, ActorLostError):
            await asyncio.wait([self._loss])
