"""What the driver sees of a model's actors. Ray is imported only once a runtime starts."""

import asyncio
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

from warmslot.actors.supervision.host import RAY_DIED, RayHost
from warmslot.actors.supervision.hosting import for_nodes
from warmslot.actors.supervision.request_runner import RequestRunner, SharedIds
from warmslot.actors.supervision.retries import DeviceChannel, Loss
from warmslot.cache.disk.slot_files import SlotFile
from warmslot.cache.disk.store import prepare_folder
from warmslot.cache.hashes import adapted, unpack
from warmslot.engine.messages import ActionResult, DeviceNews, EngineStats, MemoryUse, RequestFailure
from warmslot.errors import InvalidRequestError, StartupError, UnavailableError
from warmslot.kernels.interface import EngineLimits
from warmslot.loading.early import EarlyLoad
from warmslot.models.spec import ModelWeights
from warmslot.requests import Adapters, EngineRequest, SamplingParams
from warmslot.scheduler.messages import (
    ActionKind,
    Release,
    SlotAction,
    SlotStatus,
    SlotTransfer,
    Work,
)
from warmslot.settings import DeviceSettings, Settings
from warmslot.slot.transfers import KvCacheInfo
from warmslot.structured.vocabulary import Vocabulary

if TYPE_CHECKING:
    from warmslot.actors.supervision.supervisor import Supervisor

logger = logging.getLogger("warmslot.runtime")

T = TypeVar("T")

DRAIN_TIMEOUT_S = 20
_NO_ADAPTERS = Adapters()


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
    trouble: str  # why the first replica that is not ready is not


class ClusterStats(NamedTuple):
    slots: list[list[SlotStatus]]  # by replica
    stats: list[EngineStats | None]  # None for a device that does not answer
    queued_requests: int


class Runtime(RequestRunner):
    """The driver's handle on the actors of one model."""

    supervisor: "Supervisor"
    settings: DeviceSettings  # with the device chosen
    cache_info: KvCacheInfo

    def __init__(self, host: RayHost, owns_host: bool) -> None:
        super().__init__(SharedIds(0) if host.settings.http.has_front_ends else itertools.count().__next__)
        self.host, self._owns_host = host, owns_host
        self._slot_actions: dict[int, tuple[SlotAction, asyncio.Future[ActionResult | RequestFailure]]] = {}
        self._saves_on_close = False
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    async def start(
        cls,
        weights: ModelWeights,
        limits: EngineLimits | None,
        settings: Settings,
        vocabulary: Vocabulary | None = None,
        loads_early: bool = False,
        running_host: RayHost | None = None,
    ) -> Self:
        """Returns when the actors are ready, or else leaves nothing behind.

        A lone replica needs its limits, and others find their own. Requests with a grammar or a budget for reasoning
        need the vocabulary. Without a `running_host` it starts or joins a Ray, and with `loads_early` a lone replica on
        the CPU loads meanwhile.
        """
        runtime = cls(host := running_host or RayHost(settings), owns_host=not running_host)
        try:
            disk_bytes = await asyncio.to_thread(prepare_folder, settings.disk) if settings.disk.folder else 0
            if loads_early and not running_host and limits and EarlyLoad.suits(settings):
                host.driver.begin_early(EarlyLoad(weights, limits, settings.for_device(), settings.verbose).start)
            supervisor = await runtime._start_supervisor(settings, vocabulary)
            if limits:
                starting = supervisor.start_lone(weights, settings.for_device(), limits, disk_bytes)
            else:
                starting = supervisor.start_many(weights, await host.driver.ask(host.driver.nodes))
            await runtime._unless_lost(starting, StartupError)
            runtime._open(supervisor, weights.spec.vocab_size)
        except BaseException:
            await runtime.close()
            raise
        return runtime

    @property
    def is_asleep(self) -> bool:
        return not self.supervisor.is_wanted_awake.is_set()

    @property
    def replica_count(self) -> int:
        return len(self.supervisor.replicas)

    def lost_devices(self, replica: int) -> int:
        return self.supervisor.replicas[replica].lost_devices

    def health(self) -> Health:
        """A replica is ready if a request could start on it now."""
        troubles = [self.supervisor.scheduler_trouble or replica.hindrance for replica in self.supervisor.replicas]
        return Health(troubles.count(""), len(troubles), next(filter(None, troubles), ""))

    async def sleep(self) -> None:
        """Frees the weights and the KV pool, and keeps the cache in RAM. No request may be open until it has woken."""
        await self._unless_lost(self.supervisor.sleep())

    async def wake(self, reserved_bytes: int = 0, least_tokens: int = 0) -> None:
        """The arguments are as in `Assignment`. After a NotEnoughMemoryError it sleeps on, and may be woken later."""
        self._require_alive()
        await self._unless_lost(self.supervisor.wake(reserved_bytes, least_tokens))

    async def memory_use(self) -> MemoryUse:
        return MemoryUse() if self._failure.done() else await self.supervisor.memory_use()

    async def close(self, cause: str = "the server is shutting down") -> None:
        """Fails the open streams, saves what the disk tier lacks, and ends the actors and a Ray of its own."""
        if self._closing is None:
            self._end_service(cause)
            self._closing = asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def slots(self) -> list[SlotStatus]:
        self._require_alive()
        return await self._unless_lost(self.supervisor.statuses())

    async def cluster_stats(self, tenant: bytes | None = None, adapters: Adapters = _NO_ADAPTERS) -> ClusterStats:
        """Gathers the stats of every replica and slot. Given a tenant, it also outlines their cached prefixes."""
        namespace = None if tenant is None else adapted(self.cache_info.identity.namespace(tenant), adapters.digest)
        supervisor, size = self.supervisor, self.limits.sequences
        found, slots, queued = await self._unless_lost(supervisor.stats(namespace)), list[SlotStatus](), 0
        with suppress(UnavailableError):  # a scheduler that is being replaced has neither slots nor a queue
            slots, queued = await self.slots(), await self._unless_lost(supervisor.queued_requests())
        return ClusterStats([slots[number * size : (number + 1) * size] for number in range(len(found))], found, queued)

    async def save_slot(self, slot_id: int, tenant: bytes, path: Path) -> SlotTransfer:
        """Like `restore_slot` and `erase_slot`, it waits until the slot is idle."""
        done = await self._run_slot_action(slot_id, "save", tenant, path)
        return SlotTransfer(done.tokens, done.bytes)

    async def restore_slot(
        self, slot_id: int, tenant: bytes, path: Path, adapters: Adapters = _NO_ADAPTERS
    ) -> SlotTransfer:
        """Runs a request that only reads the file's tokens, so whatever the file's pages do not give is computed."""
        file = await ask_disk(lambda: SlotFile(path), self.settings.hardware.device_timeout_s)
        tokens, cache_info = unpack(file.tokens), self.cache_info
        summary = f"cannot restore slot file {path.name!r}"
        if not cache_info.identity.is_model_of(file.identity):
            raise InvalidRequestError(f"{summary}: it was saved with other weights")
        if len(tokens) >= cache_info.context_tokens:
            raise InvalidRequestError(
                f"{summary}: its {len(tokens)} tokens do not fit a slot's context of {cache_info.context_tokens}"
            )
        if not tokens:
            await self._run_slot_action(slot_id, "clear", tenant)
        elif not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise InvalidRequestError(f"{summary}: it has tokens outside the vocabulary")
        else:
            request = EngineRequest(
                self.new_request_id(),
                tokens,
                SamplingParams(seed=0),
                max_tokens=0,
                slot_id=slot_id,
                tenant=tenant,
                adapters=adapters,
            )
            async with self._run([self._queued([request])[0]._replace(slot_file=path)]) as stream:
                async for _ in stream:
                    pass
        return SlotTransfer(len(tokens), file.size)

    async def erase_slot(self, slot_id: int, tenant: bytes) -> int:
        """Returns how many tokens the slot held."""
        return (await self._run_slot_action(slot_id, "erase", tenant)).tokens

    # What the supervisor reports.

    def receive(self, news: DeviceNews, channel: DeviceChannel | None = None) -> None:
        if news.request_id in self._slot_actions:
            if not (ending := self._slot_actions[news.request_id][1]).done() and isinstance(
                news, ActionResult | RequestFailure
            ):
                ending.set_result(news)
        else:
            super().receive(news, channel)

    def lose(self, work_ids: Sequence[int] | None, cause: str, keeps_pins: bool = True) -> None:
        """Handles work that the scheduler has forgotten. None stands for all of it."""
        loss = Loss(cause, work_ids is not None, keeps_pins, has_suspect=self.supervisor.quarantine.lose(work_ids))
        for front_end in self.supervisor.front_ends:
            front_end.lose(work_ids, loss)
        if not self._streams and not self._slot_actions:
            return
        work_ids = [work.id for work in self._open_work()] if work_ids is None else work_ids
        for action_id in self._slot_actions.keys() & work_ids:
            self.receive(RequestFailure(action_id, cause))
        if not self._failure.done():
            self._attempts.lose(work_ids, loss)

    def fail_overdue(self) -> None:
        """Fails the work that has nowhere to go."""
        for front_end in self.supervisor.front_ends:
            front_end.fail_overdue()
        for work in self._open_work():
            if cause := self.supervisor.hindrance(work.slot_id):
                self.receive(RequestFailure(work.id, cause, is_unavailable=True))

    def fail(self, cause: str) -> None:
        self._end_service(cause)
        self._saves_on_close = False
        if hasattr(self, "supervisor"):
            self.supervisor.stop_supervising()

    async def _run_slot_action(
        self, slot_id: int, kind: ActionKind, tenant: bytes, path: Path | None = None
    ) -> ActionResult:
        slot_action = SlotAction(self.new_request_id(), slot_id, kind, self.cache_info.identity.namespace(tenant), path)
        self._require_alive()
        accepted = self.supervisor.submit([slot_action])
        self._slot_actions[slot_action.id] = slot_action, (ending := asyncio.get_running_loop().create_future())
        try:
            await self._unless_lost(accepted)
            news = await ending
        finally:
            del self._slot_actions[slot_action.id]
            self._release([Release(slot_action.id)])
        if isinstance(news, RequestFailure):
            raise news.error()
        return news

    async def _start_supervisor(self, settings: Settings, vocabulary: Vocabulary | None) -> "Supervisor":
        def new_supervisor() -> "Supervisor":
            from warmslot.actors.supervision.supervisor import Supervisor

            return Supervisor(self.host, for_nodes(settings), vocabulary, self)

        if self._owns_host:
            await self.host.start()
        assert self.host.loss
        self.host.loss.add_done_callback(self._lose_ray)
        self.supervisor = await self.host.driver.ask(new_supervisor)
        return self.supervisor

    def _lose_ray(self, _: object) -> None:
        self.fail(RAY_DIED)

    def _open(self, supervisor: "Supervisor", vocab_size: int) -> None:
        """Gets ready for requests, with the settings and limits that the first replica has loaded."""
        first = next(replica for replica in supervisor.replicas if replica.is_ready or replica.lost_devices)
        _, self.settings, self.limits, disk_bytes = first.device_config
        self.cache_info, self._vocab_size = first.cache_info, vocab_size
        self._take_requests(
            supervisor, self.cache_info.identity, lambda: (each.channel for each in supervisor.replicas)
        )
        if supervisor.settings.disk.folder:
            self._saves_on_close = True
            tokens = disk_bytes // self.cache_info.token_bytes
            logger.info("the disk cache holds up to %d tokens (%d MiB)", tokens, disk_bytes >> 20)

    async def _close(self) -> None:
        try:
            if self._saves_on_close:
                await self._drain()
        finally:
            self.fail("the server has shut down")
            await self._end_actors()

    async def _end_actors(self) -> None:
        if self._owns_host:
            await self.host.close()
        elif (loss := self.host.loss) and loss.remove_done_callback(self._lose_ray) and hasattr(self, "supervisor"):
            with suppress(StartupError):  # Ray does not answer
                await self.supervisor.actors.kill_all()
                if not self.host.is_shared:  # the next load may choose other resources
                    await self.host.release_groups()

    async def _drain(self) -> None:
        """Slots are still supervised, so one that dies now costs its own saves alone."""
        draining = asyncio.create_task(self.supervisor.drain())
        assert self.host.loss
        await asyncio.wait([draining, self.host.loss], timeout=DRAIN_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        if draining.cancel() or draining.exception():
            logger.warning("stopping before everything is saved to the disk cache")

    def _open_work(self) -> list[Work]:
        slot_actions = [slot_action for slot_action, ending in self._slot_actions.values() if not ending.done()]
        return [*self._attempts.live_requests(), *slot_actions]

    def _end_service(self, cause: str) -> None:
        super()._end_service(cause)
        for action_id in list(self._slot_actions):
            self.receive(RequestFailure(action_id, self._failure.result()))
