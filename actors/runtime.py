"""What a front end sees of the actors. Ray is imported only once a runtime starts."""

import asyncio
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from warmslot.actors.channel import FrontEnd
from warmslot.actors.local_ray import LocalRay
from warmslot.actors.stream import Stream
from warmslot.cache.disk import prepare_folder
from warmslot.cache.names import unpack
from warmslot.cache.slot_files import SlotFile
from warmslot.errors import GenerationError, InvalidRequestError, StartupError, WarmslotError
from warmslot.grammars.vocabulary import Vocabulary
from warmslot.jobs import Job, Output, Sampling
from warmslot.kernels.interface import Capacity
from warmslot.models.config import ModelWeights
from warmslot.scheduling.messages import Done, Errand, Loss, Release, Ticket, issue_tickets
from warmslot.scheduling.status import SlotStatus, SlotTransfer
from warmslot.settings import Settings

if TYPE_CHECKING:
    from warmslot.actors.replica import Replica

logger = logging.getLogger("warmslot.runtime")

T = TypeVar("T")

DRAIN_TIMEOUT_S = 20


class Runtime:
    """A process has at most one at a time, since it can join only one Ray."""

    replica: "Replica"

    def __init__(self) -> None:
        self._ray = LocalRay()
        self._channel = FrontEnd(self._deliver)
        self._job_ids = itertools.count()
        self._streams: dict[int, Stream] = {}  # by job id
        self._errands: dict[int, asyncio.Future[Done | Loss]] = {}
        self._saves_on_close = False
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    async def start(
        cls, weights: ModelWeights, capacity: Capacity, settings: Settings, vocabulary: Vocabulary | None = None
    ) -> Self:
        """Starts a local Ray and the actors, and returns when they are ready. Otherwise it leaves nothing behind.

        Jobs with a grammar or a budget for reasoning need the vocabulary.
        """
        runtime = cls()
        try:
            await runtime._start(weights, capacity, settings, vocabulary)
        except BaseException:
            await runtime.close()
            raise
        return runtime

    async def close(self) -> None:
        """Fails the open streams, saves what the disk tier lacks, and returns when every process has gone."""
        if self._closing is None:
            self._end_service("the server is shutting down")
            self._closing = asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def failure(self) -> str:
        """Waits until the runtime is lost for good or closed, and answers with the cause."""
        return await asyncio.shield(self._failure)

    def new_job_id(self) -> int:
        return next(self._job_ids)

    async def slots(self) -> list[SlotStatus]:
        self._require_alive()
        return await self._unless_lost(self.replica.statuses())

    def generate(self, jobs: list[Job]) -> AbstractAsyncContextManager[Stream]:
        """Queues all the jobs, or none with QueueFullError. Leaving the block cancels those that are unfinished."""
        return self._run(issue_tickets(jobs, self.replica.facts.identity, self._has_state))

    async def save_slot(self, slot_id: int, tenant: bytes, path: Path) -> SlotTransfer:
        """Like `restore_slot` and `erase_slot`, it waits until the slot is idle."""
        done = await self._run_errand(Errand(self.new_job_id(), slot_id, "save", tenant, path))
        return SlotTransfer(done.tokens, done.bytes)

    async def restore_slot(self, slot_id: int, tenant: bytes, path: Path) -> SlotTransfer:
        """It is a job that only reads its prompt, so whatever the file's pages do not give is computed."""
        file, facts = await asyncio.to_thread(SlotFile, path), self.replica.facts
        tokens = unpack(file.tokens)
        summary = f"cannot restore slot file {path.name!r}"
        if file.identity.weights != facts.identity.weights:
            raise InvalidRequestError(f"{summary}: it was saved with other weights")
        if len(tokens) >= facts.context_tokens:
            raise InvalidRequestError(
                f"{summary}: its {len(tokens)} tokens do not fit a slot's context of {facts.context_tokens}"
            )
        if not tokens:
            await self._run_errand(Errand(self.new_job_id(), slot_id, "clear", tenant))
        elif not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise InvalidRequestError(f"{summary}: it has tokens outside the vocabulary")
        else:
            job = Job(self.new_job_id(), tokens, Sampling(seed=0), max_tokens=0, slot_id=slot_id, tenant=tenant)
            (ticket,) = issue_tickets([job], facts.identity, self._has_state)
            async with self._run([ticket._replace(slot_file=path)]) as stream:
                async for _ in stream:
                    pass
        return SlotTransfer(len(tokens), file.size)

    async def erase_slot(self, slot_id: int, tenant: bytes) -> int:
        """Answers how many tokens the slot held."""
        return (await self._run_errand(Errand(self.new_job_id(), slot_id, "erase", tenant))).tokens

    @asynccontextmanager
    async def _run(self, tickets: list[Ticket]) -> AsyncIterator[Stream]:
        self._require_alive()
        job_ids = [ticket.id for ticket in tickets]
        stream = Stream(job_ids, self._channel, self._release, self._has_state)
        self._streams.update(dict.fromkeys(job_ids, stream))
        try:
            await self._unless_lost(self.replica.submit(tickets))
            yield stream
        finally:
            stream.cancel()

    async def _run_errand(self, errand: Errand) -> Done:
        self._require_alive()
        ending = self._errands[errand.id] = asyncio.get_running_loop().create_future()
        try:
            await self._unless_lost(self.replica.submit([errand]))
            news = await ending
        finally:
            self._release([Release(errand.id)])
        if isinstance(news, Loss):
            raise news.error()
        return news

    async def _start(
        self, weights: ModelWeights, capacity: Capacity, settings: Settings, vocabulary: Vocabulary | None
    ) -> None:
        self._vocab_size, self._has_state = weights.config.vocab_size, bool(capacity.states)
        budget_bytes = await asyncio.to_thread(prepare_folder, settings.disk) if settings.disk.folder else 0
        await self._ray.start()
        self._watching_ray = asyncio.create_task(self._ray.lost())
        self._watching_ray.add_done_callback(lambda _: self._fail("a process of the local Ray died"))
        self.replica = await self._ray.in_thread(lambda: self._new_replica(settings, budget_bytes))
        socket_path = str(self._ray.folder / "tokens")
        with socket.create_server(socket_path, family=socket.AF_UNIX) as listener:
            listener.setblocking(False)
            accepting = asyncio.create_task(self._channel.accept(listener))
            try:
                await self._unless_lost(self.replica.start(weights, capacity, vocabulary, socket_path), StartupError)
            finally:
                accepting.cancel()
                await asyncio.wait([accepting])
        if settings.disk.folder:
            self._saves_on_close = True
            tokens = budget_bytes // self.replica.facts.token_bytes
            logger.info("the disk cache holds up to %d tokens (%d MiB)", tokens, budget_bytes >> 20)

    async def _close(self) -> None:
        try:
            if self._saves_on_close:
                await self._drain()
        finally:
            self._fail("the server has shut down")
            self._channel.close()
            await self._ray.close()

    async def _drain(self) -> None:
        """Slots are still supervised, so one that dies now costs its own saves alone."""
        draining = asyncio.create_task(self.replica.drain())
        await asyncio.wait([draining, self._watching_ray], timeout=DRAIN_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        if draining.cancel() or draining.exception():
            logger.warning("stopping before everything is saved to the disk cache")

    def _new_replica(self, settings: Settings, disk_budget_bytes: int) -> "Replica":
        from warmslot.actors.replica import Replica

        return Replica(settings, disk_budget_bytes, self._lose, self._fail)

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

    def _deliver(self, news: Output | Loss | Done) -> None:
        if (stream := self._streams.get(news.job_id)) and not isinstance(news, Done):
            stream.deliver(news)
        elif (ending := self._errands.get(news.job_id)) and not isinstance(news, Output) and not ending.done():
            ending.set_result(news)

    def _lose(self, job_ids: Sequence[int], cause: str) -> None:
        for job_id in job_ids:
            self._deliver(Loss(job_id, cause))

    def _release(self, releases: list[Release]) -> None:
        for release in releases:
            self._streams.pop(release.job_id, None)
            self._errands.pop(release.job_id, None)
        if not self._failure.done():
            self.replica.release(releases)

    def _end_service(self, cause: str) -> None:
        if not self._failure.done():
            self._failure.set_result(cause)
            self._lose([*self._streams, *self._errands], cause)

    def _fail(self, cause: str) -> None:
        self._end_service(cause)
        self._saves_on_close = False
        if hasattr(self, "replica"):
            self.replica.stop_supervising()
