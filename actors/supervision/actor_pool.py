"""Starts, watches and kills a server's actors, and runs the tasks that supervise them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, ParamSpec, TypeVar

import ray
from ray.actor import ActorHandle

from warmslot.actors.ray_host.driver import Driver
from warmslot.actors.supervision.calls import remote
from warmslot.actors.supervision.liveness import Heartbeat, Starts
from warmslot.errors import StartupError
from warmslot.settings import Settings

logger = logging.getLogger("warmslot.runtime")

A = TypeVar("A")
P = ParamSpec("P")

MIN_ACTOR_TIMEOUT_S = 5
EXIT_S = 0.5
"""Ray does not tell when a killed actor has freed its memory, so the next model to load gives it this long."""


class ActorPool:
    def __init__(self, driver: Driver, settings: Settings, fail: Callable[[str], None]) -> None:
        """`fail` ends the server with a cause."""
        self.driver, self._fail, self._is_private = driver, fail, not settings.cluster.ray_address
        device_timeout_s = settings.hardware.device_timeout_s
        self.timeout_s = device_timeout_s and max(MIN_ACTOR_TIMEOUT_S, device_timeout_s // 4)
        """The silence after which a slot or the scheduler is replaced. Unlike a device, they have no long steps."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._starts = Starts()
        self._actors: set[ActorHandle[Any]] = set()  # those that have been started and not killed

    def starter(
        self, actor_class: Callable[P, A], may_download: bool = False, **options: Any
    ) -> Callable[P, "ActorHandle[A]"]:
        """Returns a function that starts an actor with these Ray options, and takes its constructor's arguments."""
        return remote(actor_class).options(**options, **self.driver.prepare_actor(may_download)).remote

    def watch(self, name: str, actor: "ActorHandle[Any]", run: Callable[[Heartbeat], Awaitable[None]]) -> Heartbeat:
        """Gives a new actor its heartbeat. A private Ray that twice in a row starts no actor ends the server."""
        self._actors.add(actor)
        heartbeat, is_retry = Heartbeat(name, actor, self._starts), self._starts.is_stalled

        async def supervise() -> None:
            await run(heartbeat)
            if is_retry and heartbeat.has_timed_out and self._starts.is_stalled and self._is_private:
                raise StartupError(f"{await heartbeat.end()}, nor any actor since the last try")

        self.supervise(supervise())
        return heartbeat

    def kill(self, *actors: "ActorHandle[Any]") -> Awaitable[object]:
        """Kills the actors. Awaiting it is optional, since a replaced actor's commands are refused while it lingers."""
        return self.supervise(self._kill(actors))

    async def kill_all(self) -> None:
        await self._kill(list(self._actors))
        await asyncio.sleep(EXIT_S)

    def supervise(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        """Runs work whose failure is the end of the server."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._settle)
        return task

    def stop_supervising(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _kill(self, actors: Sequence["ActorHandle[Any]"]) -> None:
        await self.driver.ask(lambda: [ray.kill(actor) for actor in actors])
        self._actors.difference_update(actors)

    def _settle(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            logger.debug("supervising the actors failed", exc_info=error)
            self._fail(str(error))
