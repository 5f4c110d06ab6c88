"""What a front end sees of the actors. Ray is imported only once a runtime starts."""

import asyncio
import itertools
import socket
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from warmslot.actors.channel import FrontEnd
from warmslot.actors.local_ray import LocalRay
from warmslot.actors.stream import Loss, Stream
from warmslot.errors import GenerationError, StartupError, WarmslotError
from warmslot.jobs import Job, Output
from warmslot.kernels.interface import Capacity
from warmslot.models.config import ModelWeights
from warmslot.scheduling.messages import Release, issue_tickets
from warmslot.scheduling.status import SlotStatus
from warmslot.settings import Settings

if TYPE_CHECKING:
    from warmslot.actors.replica import Replica

T = TypeVar("T")


class Runtime:
    """A process has at most one at a time, since it can join only one Ray."""

    replica: "Replica"

    def __init__(self) -> None:
        self._ray = LocalRay()
        self._channel = FrontEnd(self._deliver, self._lose)
        self._job_ids = itertools.count()
        self._streams: dict[int, Stream] = {}  # by job id
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, weights: ModelWeights, capacity: Capacity, settings: Settings) -> Self:
        """Starts a local Ray and the actors, and returns when they are ready. Otherwise it leaves nothing behind."""
        runtime = cls()
        try:
            await runtime._start(weights, capacity, settings)
        except BaseException:
            await runtime.close()
            raise
        return runtime

    async def close(self) -> None:
        """Fails the open streams, and returns when every process has gone."""
        if self._closing is None:
            self._fail("the server is shutting down")
            self._channel.close()
            self._closing = asyncio.create_task(self._ray.close())
        await asyncio.shield(self._closing)

    async def failure(self) -> str:
        """Waits until the runtime is lost for good or closed, and answers with the cause."""
        return await asyncio.shield(self._failure)

    def new_job_id(self) -> int:
        return next(self._job_ids)

    async def slots(self) -> list[SlotStatus]:
        self._require_alive()
        return await self._unless_lost(self.replica.statuses())

    @asynccontextmanager
    async def generate(self, jobs: list[Job]) -> AsyncIterator[Stream]:
        """Queues all the jobs, or none with QueueFullError. Leaving the block cancels those that are unfinished."""
        self._require_alive()
        tickets = issue_tickets(jobs)
        job_ids = [job.id for job in jobs]
        stream = Stream(job_ids, self._channel, self._release)
        self._streams.update(dict.fromkeys(job_ids, stream))
        try:
            await self._unless_lost(self.replica.submit(tickets))
            yield stream
        finally:
            stream.cancel()

    async def _start(self, weights: ModelWeights, capacity: Capacity, settings: Settings) -> None:
        await self._ray.start()
        self._watching_ray = asyncio.create_task(self._ray.lost())
        self._watching_ray.add_done_callback(lambda _: self._fail("a process of the local Ray died"))
        self.replica = await self._ray.in_thread(lambda: self._new_replica(settings))
        socket_path = str(self._ray.folder / "tokens")
        with socket.create_server(socket_path, family=socket.AF_UNIX) as listener:
            listener.setblocking(False)
            accepting = asyncio.create_task(self._channel.accept(listener))
            try:
                await self._unless_lost(self.replica.start(weights, capacity, socket_path), StartupError)
            finally:
                accepting.cancel()
                await asyncio.wait([accepting])

    def _new_replica(self, settings: Settings) -> "Replica":
        from warmslot.actors.replica import Replica

        return Replica(settings, self._lose, self._fail)

    async def _unless_lost(self, call: Coroutine[Any, Any, T], error: type[WarmslotError] = GenerationError) -> T:
        """A Ray that has died or been closed answers no call, not even with an error."""
        task = asyncio.create_task(call)
        either: list[asyncio.Future[Any]] = [task, self._failure]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise error(self._failure.result())
            return task.result()
        finally:
            task.cancel()

    def _require_alive(self) -> None:
        if self._failure.done():
            raise GenerationError(self._failure.result())

    def _deliver(self, news: Output | Loss) -> None:
        if stream := self._streams.get(news.job_id):
            stream.deliver(news)

    def _lose(self, job_ids: Sequence[int], cause: str) -> None:
        for job_id in job_ids:
            self._deliver(Loss(job_id, cause))

    def _release(self, releases: list[Release]) -> None:
        for release in releases:
            del self._streams[release.job_id]
        if not self._failure.done():
            self.replica.release(releases)

    def _fail(self, cause: str) -> None:
        if self._failure.done():
            return
        self._failure.set_result(cause)
        self._lose(list(self._streams), cause)
        if hasattr(self, "replica"):
            self.replica.stop_supervising()
