"""What a front end sees of the actors. Ray is imported only once a runtime starts."""

import asyncio
import itertools
import logging
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from warmslot.actors.ray_host.driver import Driver
from warmslot.actors.supervision.hosting import LoneModel, choose_ray, for_nodes
from warmslot.actors.supervision.output_stream import Stream
from warmslot.actors.supervision.retries import Attempts, DeviceLine
from warmslot.actors.transport.token_server import Switchboard
from warmslot.cache.disk.slot_files import SlotFile
from warmslot.cache.disk.store import prepare_folder
from warmslot.cache.hashes import unpack
from warmslot.errors import GenerationError, InvalidRequestError, StartupError, UnavailableError, WarmslotError
from warmslot.kernels.interface import Capacity
from warmslot.models.config import ModelWeights
from warmslot.requests import Job, Output, Sampling
from warmslot.scheduler.messages import Done, Errand, Loss, Release, Ticket, Work, issue_tickets
from warmslot.scheduler.status import SlotStatus, SlotTransfer
from warmslot.settings import Settings
from warmslot.structured.vocabulary import Vocabulary

if TYPE_CHECKING:
    from warmslot.actors.supervision.supervisor import Fleet
    from warmslot.engine.stats import Vitals

logger = logging.getLogger("warmslot.runtime")

T = TypeVar("T")

DRAIN_TIMEOUT_S = 20


async def ask_disk(work: Callable[[], T], timeout_s: int) -> T:
    """Makes a short call to a disk that may hang. Unlike an executor's, its thread cannot hold up an exit."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer.set_result(work())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="disk", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(answer), timeout_s or None)
    except TimeoutError as error:
        raise UnavailableError(f"the disk has not answered for {timeout_s} s (see --device-timeout)") from error


class Health(NamedTuple):
    ready_replicas: int
    replicas: int
    trouble: str  # of one that is not ready


class Survey(NamedTuple):
    slots: list[list[SlotStatus]]  # by replica
    vitals: list["Vitals | None"]  # None of a device that does not answer
    queued_jobs: int


class Runtime:
    """A process has at most one at a time, since it can join only one Ray."""

    fleet: "Fleet"
    settings: Settings  # with the device chosen
    capacity: Capacity  # of one replica

    def __init__(self, driver: Driver) -> None:
        self._ray = driver
        self._switchboard: Switchboard | None = None
        self._job_ids = itertools.count()
        self._streams: dict[int, Stream] = {}  # by job id
        self._errands: dict[int, tuple[Errand, asyncio.Future[Done | Loss]]] = {}
        self._saves_on_close = False
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    async def start(
        cls,
        weights: ModelWeights,
        capacity: Capacity | None,
        settings: Settings,
        vocabulary: Vocabulary | None = None,
        model_path: str = "",
    ) -> Self:
        """Starts or joins a Ray, and returns when the actors are ready. Otherwise it leaves nothing behind.

        A lone replica needs its capacity, and others find their own. Jobs with a grammar or a budget for reasoning
        need the vocabulary.
        """
        runtime = cls(choose_ray(settings))
        try:
            await runtime._start(weights, capacity, settings, vocabulary, model_path)
        except BaseException:
            await runtime.close()
            raise
        return runtime

    @property
    def slot_count(self) -> int:
        return len(self.fleet.replicas) * self.capacity.sequences

    def replica_of(self, slot_id: int) -> int:
        return slot_id // self.capacity.sequences

    def lost_devices(self, replica: int) -> int:
        return self.fleet.replicas[replica].lost_devices

    def health(self) -> Health:
        """A replica is ready if a request could start on it now."""
        troubles = [self.fleet.scheduler_trouble or replica.ailment for replica in self.fleet.replicas]
        return Health(troubles.count(""), len(troubles), next(filter(None, troubles), ""))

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
        return await self._unless_lost(self.fleet.statuses())

    async def survey(self, tenant: bytes | None = None) -> Survey:
        """With a tenant, it has that one's prefixes too."""
        fleet, size = self.fleet, self.capacity.sequences
        found, slots, queued = await self._unless_lost(fleet.vitals(tenant)), list[SlotStatus](), 0
        with suppress(UnavailableError):  # a scheduler that is being replaced has neither slots nor a queue
            slots, queued = await self.slots(), await self._unless_lost(fleet.queued_jobs())
        return Survey([slots[number * size : (number + 1) * size] for number in range(len(found))], found, queued)

    def generate(self, jobs: list[Job]) -> AbstractAsyncContextManager[Stream]:
        """Queues all the jobs, or none with QueueFullError. Leaving the block cancels those that are unfinished."""
        return self._run(issue_tickets(jobs, self.fleet.facts.identity, self._has_state))

    async def save_slot(self, slot_id: int, tenant: bytes, path: Path) -> SlotTransfer:
        """Like `restore_slot` and `erase_slot`, it waits until the slot is idle."""
        done = await self._run_errand(Errand(self.new_job_id(), slot_id, "save", tenant, path))
        return SlotTransfer(done.tokens, done.bytes)

    async def restore_slot(self, slot_id: int, tenant: bytes, path: Path) -> SlotTransfer:
        """It is a job that only reads its prompt, so whatever the file's pages do not give is computed."""
        file, facts = await ask_disk(lambda: SlotFile(path), self.settings.device_timeout_s), self.fleet.facts
        tokens = unpack(file.tokens)
        summary = f"cannot restore slot file {path.name!r}"
        if not facts.identity.is_model_of(file.identity):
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

    # What the fleet reports.

    def receive(self, news: Output | Loss | Done, line: DeviceLine | None = None) -> None:
        if news.job_id in self._errands:
            if not (ending := self._errands[news.job_id][1]).done() and not isinstance(news, Output):
                ending.set_result(news)
        elif not isinstance(news, Done):
            self._attempts.receive(news, line)

    def lose(self, work_ids: Sequence[int] | None, cause: str, keeps_pins: bool = True) -> None:
        if not self._streams and not self._errands:
            return
        is_all = work_ids is None
        work_ids = [work.id for work in self._open_work()] if work_ids is None else work_ids
        for errand_id in self._errands.keys() & work_ids:
            self.receive(Loss(errand_id, cause))
        if not self._failure.done():
            self._attempts.lose(work_ids, cause, is_strike=not is_all, keeps_pin=keeps_pins)

    def fail_overdue(self) -> None:
        """A job that fails may put the next suspect on trial."""
        while losses := [
            Loss(work.id, cause, is_unavailable=True)
            for work in self._open_work()
            if (cause := self.fleet.hindrance(work.slot_id))
        ]:
            for loss in losses:
                self.receive(loss)

    def fail(self, cause: str) -> None:
        self._end_service(cause)
        self._saves_on_close = False
        if hasattr(self, "fleet"):
            self.fleet.stop_supervising()

    @asynccontextmanager
    async def _run(self, tickets: list[Ticket]) -> AsyncIterator[Stream]:
        self._require_room(tickets)
        job_ids = [ticket.id for ticket in tickets]
        stream = Stream(job_ids, self._attempts, self._release, self._has_state)
        self._streams.update(dict.fromkeys(job_ids, stream))
        self._attempts.open(tickets)
        try:
            await self._unless_lost(self.fleet.submit(tickets))
            yield stream
        finally:
            stream.cancel()

    async def _run_errand(self, errand: Errand) -> Done:
        self._require_room([errand])
        self._errands[errand.id] = errand, (ending := asyncio.get_running_loop().create_future())
        try:
            await self._unless_lost(self.fleet.submit([errand]))
            news = await ending
        finally:
            self._release([Release(errand.id)])
        if isinstance(news, Loss):
            raise news.error()
        return news

    async def _start(
        self,
        weights: ModelWeights,
        capacity: Capacity | None,
        settings: Settings,
        vocabulary: Vocabulary | None,
        model_path: str,
    ) -> None:
        disk_bytes = await asyncio.to_thread(prepare_folder, settings.disk) if settings.disk.folder else 0
        await self._ray.start()
        self._watching_ray = asyncio.create_task(self._ray.lost())
        self._watching_ray.add_done_callback(lambda _: self.fail("a process of the local Ray died"))
        self._switchboard = switchboard = Switchboard(self._ray.listen())
        self.fleet = fleet = await self._ray.ask(lambda: self._new_fleet(switchboard, settings, vocabulary))
        if capacity:
            starting = fleet.start_lone(LoneModel(weights, settings, capacity, disk_bytes, model_path).loadout)
        else:
            starting = fleet.start_many(weights, await self._ray.ask(self._ray.nodes))
        await self._unless_lost(starting, StartupError)

        _, self.settings, self.capacity, disk_bytes = fleet.loadout
        self._vocab_size, self._has_state = weights.config.vocab_size, bool(self.capacity.states)
        self._attempts = Attempts(
            self.new_job_id,
            lambda job: issue_tickets([job], fleet.facts.identity, self._has_state)[0],
            fleet.resubmit,
            self._deliver,
            lambda: (replica.channel for replica in fleet.replicas),
            self.capacity.context_tokens,
        )
        if settings.disk.folder:
            self._saves_on_close = True
            tokens = disk_bytes // fleet.facts.token_bytes
            logger.info("the disk cache holds up to %d tokens (%d MiB)", tokens, disk_bytes >> 20)

    async def _close(self) -> None:
        try:
            if self._saves_on_close:
                await self._drain()
        finally:
            self.fail("the server has shut down")
            if self._switchboard:
                await self._switchboard.close()
                self._watching_ray.cancel()
            await self._ray.close()

    async def _drain(self) -> None:
        """Slots are still supervised, so one that dies now costs its own saves alone."""
        draining = asyncio.create_task(self.fleet.drain())
        await asyncio.wait([draining, self._watching_ray], timeout=DRAIN_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        if draining.cancel() or draining.exception():
            logger.warning("stopping before everything is saved to the disk cache")

    def _new_fleet(self, switchboard: Switchboard, settings: Settings, vocabulary: Vocabulary | None) -> "Fleet":
        from warmslot.actors.supervision.supervisor import Fleet

        return Fleet(self._ray, switchboard, for_nodes(settings), vocabulary, self)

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

    def _require_room(self, request: Sequence[Work]) -> None:
        self._require_alive()
        for slot_id in {work.slot_id for work in request}:
            if cause := self.fleet.hindrance(slot_id):
                raise UnavailableError(cause)

    def _open_work(self) -> list[Work]:
        errands = [errand for errand, ending in self._errands.values() if not ending.done()]
        return [*self._attempts.live_tickets(), *errands]

    def _deliver(self, news: Output | Loss) -> None:
        if stream := self._streams.get(news.job_id):
            stream.deliver(news)

    def _release(self, releases: list[Release]) -> None:
        for release in releases:
            self._streams.pop(release.job_id, None)
            self._errands.pop(release.job_id, None)
        releases = list(map(self._attempts.close, releases))
        if not self._failure.done():
            self.fleet.release(releases)

    def _end_service(self, cause: str) -> None:
        if not self._failure.done():
            self._failure.set_result(cause)
            for job_id in list(self._streams):
                self._deliver(Loss(job_id, cause))
            for errand_id in list(self._errands):
                self.receive(Loss(errand_id, cause))
