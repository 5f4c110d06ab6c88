"""The front end's side of all actors: the scheduler, which it replaces when it is lost, and the replicas."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmslot.actors.device import DeviceConfig
from warmslot.actors.ray_host.driver import Driver
from warmslot.actors.scheduler import SchedulerActor
from warmslot.actors.supervision.calls import DEATHS, remote
from warmslot.actors.supervision.hosting import hub_token, may_download
from warmslot.actors.supervision.liveness import Heartbeat, Starts
from warmslot.actors.supervision.replica import Replica
from warmslot.actors.supervision.resources import ReplicaResources, Resources, choose_resources
from warmslot.actors.supervision.retries import DeviceLine
from warmslot.actors.transport.token_server import TokenSocketServer
from warmslot.engine.messages import ActionResult, RequestFailure
from warmslot.errors import GenerationError, NotEnoughMemoryError, StartupError, UnavailableError
from warmslot.models.spec import ModelWeights
from warmslot.requests import EngineOutput
from warmslot.scheduler.messages import QueuedRequest, Release, Work
from warmslot.scheduler.placement import Placement
from warmslot.scheduler.routing import Link
from warmslot.scheduler.status import SlotStatus
from warmslot.settings import DeviceSettings, Settings
from warmslot.slot.calls import KvCacheInfo
from warmslot.structured.vocabulary import Vocabulary

if TYPE_CHECKING:
    from warmslot.engine.stats import EngineStats

logger = logging.getLogger("warmslot.runtime")

SCHEDULER_DIED = "the scheduler actor died"
SCHEDULER_REPLACED = f"{SCHEDULER_DIED}, and is being replaced"
MAX_FAILED_STARTS = 3
"""Of each replica in a row, after which a server on one machine gives up. A cluster may yet get other nodes."""

PLACING_PATIENCE_S = 30
"""At the start, for replicas beyond the first, whose room other requests may have taken."""

NODES_INTERVAL_S = 5
SCHEDULER_PULSE_INTERVAL_S = 1
MIN_ACTOR_TIMEOUT_S = 5


class Listener(Protocol):
    def receive(self, news: EngineOutput | RequestFailure | ActionResult, line: DeviceLine | None = None) -> None: ...

    def lose(self, work_ids: Sequence[int] | None, cause: str, keeps_pins: bool = True) -> None:
        """Work that the scheduler has forgotten. None: all of it."""

    def fail_overdue(self) -> None: ...

    def fail(self, cause: str) -> None: ...


class Supervisor:
    device_config: DeviceConfig  # of the first replica, which the others must be like
    cache_info: KvCacheInfo

    def __init__(
        self,
        driver: Driver,
        token_server: TokenSocketServer,
        settings: Settings,
        vocabulary: Vocabulary | None,
        listener: Listener,
    ) -> None:
        """It blocks until Ray has registered the scheduler."""
        self.driver, self.token_server, self.settings = driver, token_server, settings
        self.may_download = may_download(settings)
        self.hf_token = hub_token(settings) if self.may_download else ""  # for the devices alone
        self.vocabulary, self.listener = vocabulary, listener
        self.replicas: list[Replica] = []
        self.is_closing = False
        self._has_started = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._scheduler_epoch = 0
        self._starts = Starts()
        self._share_bytes: dict[str, int] = {}  # of a node's memory for each replica, by its id
        self.scheduler = self._new_scheduler()

    @property
    def actor_timeout_s(self) -> int:
        """The silence after which a slot or the scheduler is replaced. Unlike a device, they have no long steps."""
        return self.settings.hardware.device_timeout_s and max(
            MIN_ACTOR_TIMEOUT_S, self.settings.hardware.device_timeout_s // 4
        )

    @property
    def scheduler_trouble(self) -> str:
        if self._heartbeat.is_answering:
            return ""
        return "the scheduler does not answer" if self._heartbeat.has_started else "the scheduler is being replaced"

    async def start_lone(self, device_config: Callable[[], DeviceConfig]) -> None:
        """One replica on this machine, whose device has been chosen."""
        self.lone_device_config, self.device_config = device_config, device_config()
        await self._start([Replica(self, 0)])

    async def start_many(self, weights: ModelWeights, nodes: Sequence[Resources]) -> None:
        """`weights` are as the front end has found them."""
        self._weights, self._nodes = weights, nodes
        replicas = [await self._admit_first(choose_resources(self.settings, nodes))]
        room = self._seat.count_in(*nodes)
        replicas += [await self._new_replica(number) for number in range(1, self.settings.cluster.replicas or room)]
        await self._start(replicas)
        if not self.settings.cluster.replicas and self.settings.cluster.ray_address:
            self._supervise(self._take_up_nodes())

    def stop_supervising(self) -> None:
        self.is_closing = True
        for task in self._tasks:
            task.cancel()
        for replica in self.replicas:
            replica.channel.close()

    def hindrance(self, slot_id: int | None = None) -> str:
        """Why work for that slot, or for any, has nowhere to go and should wait no longer. Empty if it has."""
        replicas = (
            self.replicas
            if slot_id is None
            else [self.replicas[slot_id // self.settings.batch.slots % len(self.replicas)]]
        )
        if any(replica.is_ready or replica.down_s < self.settings.cluster.resume_timeout_s for replica in replicas):
            return ""
        return f"no replica has been ready for it within --resume-timeout: {replicas[0].trouble}"

    def submit(self, request: Sequence[Work]) -> Coroutine[Any, Any, None]:
        """Sent before this returns, so no scheduler's successor gets it both from here and as lost work."""
        return _placing(self._heartbeat, self.scheduler.submit.remote(request))

    def resubmit(self, queued_requests: list[QueuedRequest]) -> None:
        self._supervise(_placing(self._heartbeat, self.scheduler.resubmit.remote(queued_requests)))

    def release(self, releases: list[Release]) -> None:
        """Sent before this returns, so it reaches the scheduler ahead of any later request."""
        self._supervise(_placing(self._heartbeat, self.scheduler.release.remote(releases)))

    async def drain(self) -> None:
        """A replica's failure is raised once the others have finished."""
        self.is_closing = True
        drains = [replica.drain() for replica in self.replicas if replica.is_ready]
        for error in filter(None, await asyncio.gather(*drains, return_exceptions=True)):
            raise error

    async def statuses(self) -> list[SlotStatus]:
        found = self._ask_devices("regions")
        statuses: list[SlotStatus] = await self._ask_scheduler("statuses")
        for number, regions in enumerate(await found):
            for slot_id, region in enumerate(regions or (), number * self.settings.batch.slots):
                if (status := statuses[slot_id]).is_processing:
                    status = replace(status, cached_tokens=region.cached_tokens, decoded_tokens=region.decoded_tokens)
                # The device may have evicted an idle slot's tokens, or not yet have heard that it should drop some.
                statuses[slot_id] = replace(status, cached_tokens=min(status.cached_tokens, region.cached_tokens))
        return statuses

    async def queued_requests(self) -> int:
        return await self._ask_scheduler("queued_jobs")

    async def stats(self, tenant: bytes | None) -> list["EngineStats | None"]:
        return await self._ask_devices("stats", tenant)

    # What replicas ask and report.

    def new_actor(self, actor_class: type, *arguments: object, may_download: bool = False, **options: Any) -> Any:
        return remote(actor_class).options(**options, **self.driver.prepare_actor(may_download)).remote(*arguments)

    def watch(self, name: str, actor: Any, run: Callable[[Heartbeat], Awaitable[None]]) -> Heartbeat:
        """Gives a new actor its heartbeat. A private Ray that twice in a row starts no actor ends the server."""
        heartbeat, is_retry = Heartbeat(name, actor, self._starts), self._starts.is_stalled

        async def supervise() -> None:
            await run(heartbeat)
            if (
                is_retry
                and heartbeat.has_timed_out
                and self._starts.is_stalled
                and not self.settings.cluster.ray_address
            ):
                raise StartupError(f"{await heartbeat.end()}, nor any actor since the last try")

        self._supervise(supervise())
        return heartbeat

    def kill(self, *actors: Any) -> Awaitable[None]:
        """Nothing need wait for it: a replaced actor's commands are refused, however long its process lasts."""
        return self._supervise(self._kill(actors))

    async def find_node(self, node_id: str) -> dict[str, Any]:
        return next(node for node in await self.driver.ask(ray.nodes) if node["NodeID"] == node_id)

    def settings_on(self, node: dict[str, Any]) -> DeviceSettings:
        """For a device that sees only its own GPUs."""
        settings, seat = self.settings, self._seat
        room = seat.count_in(node["Resources"]) if node else settings.cluster.replicas or seat.count_in(*self._nodes)
        settings = settings.updated(host_replicas=max(1, min(room, settings.cluster.replicas or room)), gpus=())
        settings = settings.updated(host_share_bytes=self._share_bytes.get(node.get("NodeID", ""), 0))
        # see `may_download`
        settings = settings.updated(offline=settings.source.offline or not settings.cluster.ray_address)
        if hasattr(self, "device_config"):
            settings = settings.updated(least_context_tokens=self.device_config.limits.context_tokens)
        if seat.kind == "CPU":
            return settings.for_device().updated(device="cpu")
        shares = tuple(filter(None, settings.hardware.tensor_split))
        return settings.for_device().updated(splits_layers=seat.size > 1, tensor_split=shares if seat.size > 1 else ())

    def agreed(self, device_config: DeviceConfig, node: dict[str, Any]) -> DeviceConfig:
        """With the context of the others, so that a reply ends alike on all."""
        own_parts, parts = _parts(device_config.weights), _parts(self._weights)
        if differing := [name for name in parts if own_parts[name] != parts[name]]:
            raise StartupError(f"its {differing[0]} is missing, or not the one that the front end has found")
        self._share_bytes.setdefault(node.get("NodeID", ""), device_config.settings.assigned.host_share_bytes)
        if not hasattr(self, "device_config"):
            self.device_config = device_config
        if (own := device_config.limits.context_tokens) < (wanted := self.device_config.limits.context_tokens):
            raise StartupError(f"it has room for a context of {own} tokens, and the others have {wanted}; set -c")
        return device_config._replace(limits=replace(device_config.limits, context_tokens=wanted))

    def require_alike(self, replica: Replica) -> None:
        """Or a reply would depend on where it runs, and could not be resumed."""
        if not hasattr(self, "cache_info"):
            self.cache_info = replica.cache_info
        if replica.cache_info.identity.weights != self.cache_info.identity.weights:
            raise StartupError("its weights differ from those of the other replicas")
        if replica.cache_info.identity != self.cache_info.identity:
            raise StartupError("it computes other bits than the other replicas; they need one kind of GPU or CPU")

    def add_replica(self, replica: Replica) -> None:
        self._introduce(replica)
        if self._has_started:
            logger.info("%s", replica.named("the device is ready"))

    def add_slot(self, slot_id: int, slot: Any) -> None:
        self._supervise(_placing(self._heartbeat, self.scheduler.add_slot.remote(slot_id, slot)))

    def lose_slot(self, slot_id: int, begun_request_id: int | None, cause: str) -> None:
        logger.warning("%s; starting another", cause)
        lost = self.scheduler.lose_slot.remote(slot_id, begun_request_id)
        self._supervise(self._pass_on(self._heartbeat, lost, cause, keeps_pins=True))

    def lose_replica(self, replica: Replica, was_ready: bool) -> bool:
        """Answers whether it should start again."""
        if was_ready:
            lost = self.scheduler.lose_replica.remote(replica.number)
            self._supervise(self._pass_on(self._heartbeat, lost, replica.trouble, keeps_pins=len(self.replicas) == 1))
        is_hopeless = not self.settings.cluster.ray_address and all(
            r.failed_starts >= MAX_FAILED_STARTS for r in self.replicas
        )
        if is_hopeless or not self._has_started:
            self.listener.fail(replica.trouble)
        elif not self.is_closing:
            logger.warning("%s; starting another", replica.trouble)
        return not self.is_closing

    async def _start(self, replicas: list[Replica]) -> None:
        self._watch_scheduler()
        for replica in replicas:
            self._enlist(replica)
        self._supervise(self._keep_scheduler_alive())
        expected = replicas if self.settings.cluster.is_lone else replicas[: max(1, self._seat.count_in(*self._nodes))]
        deadline = asyncio.get_running_loop().time() + PLACING_PATIENCE_S
        while not all(replica.is_ready for replica in expected):
            await asyncio.sleep(0.01)
            if self.settings.cluster.ray_address and asyncio.get_running_loop().time() > deadline:
                expected = [replica for replica in replicas if replica.is_placed]
        await self._heartbeat.answer(self.scheduler.statuses.remote(), StartupError, SCHEDULER_DIED)
        if missing := sum(not replica.is_ready for replica in replicas):
            logger.warning("%d of %d replicas wait for a node with %s free", missing, len(replicas), self._seat)
        self._has_started = True
        self._supervise(self._count_outages())

    async def _admit_first(self, seats: list[ReplicaResources]) -> Replica:
        while True:
            self._seat = seats.pop(0)
            if self.settings.cluster.ray_address:
                logger.info("placing the first replica, on a node with %s free", self._seat)
            replica = await self._new_replica(0)
            try:
                await replica.admit()
                return replica
            except StartupError as error:
                replica.disconnect()
                if not seats or not isinstance(error, NotEnoughMemoryError):
                    raise StartupError(replica.named(str(error))) from error
            logger.info("the model is too large for %s, so it is split over %s", self._seat, seats[0])
            await self.driver.ask(lambda: remove_placement_group(replica.group))  # noqa: B023

    async def _new_replica(self, number: int) -> Replica:
        seat = self._seat
        return Replica(self, number, seat, await self.driver.ask(lambda: placement_group([{seat.kind: seat.size}])))

    async def _kill(self, actors: Sequence[Any]) -> None:
        await self.driver.ask(lambda: [ray.kill(actor) for actor in actors])

    async def _ask_scheduler(self, method: str) -> Any:
        if self._heartbeat.has_started and self.scheduler_trouble:
            raise UnavailableError(self.scheduler_trouble)
        return await self._heartbeat.answer(
            getattr(self.scheduler, method).remote(), UnavailableError, SCHEDULER_REPLACED
        )

    def _ask_devices(self, method: str, *arguments: object) -> Awaitable[list[Any]]:
        return asyncio.gather(*(replica.ask(method, *arguments) for replica in self.replicas))

    def _enlist(self, replica: Replica) -> None:
        self.replicas.append(replica)
        self.scheduler.grow.remote(len(self.replicas))
        self._supervise(replica.keep_alive())

    def _introduce(self, replica: Replica) -> None:
        rate = self.settings.cluster.move_rate_mb * 1e6
        link = Link(self.cache_info.token_bytes / rate, self.cache_info.state_bytes / rate) if rate else None
        self.scheduler.add_device.remote(replica.number, replica.device, link)
        replica.device.report_to.remote(self.scheduler, replica.number)

    async def _take_up_nodes(self) -> None:
        while True:
            await asyncio.sleep(NODES_INTERVAL_S)
            while len(self.replicas) < self._seat.count_in(*await self.driver.ask(self.driver.nodes)):
                self._enlist(await self._new_replica(len(self.replicas)))

    async def _count_outages(self) -> None:
        while True:
            await asyncio.sleep(1)
            for replica in self.replicas:
                replica.down_s += not replica.is_ready
            if any(
                not each.is_ready and each.down_s >= self.settings.cluster.resume_timeout_s for each in self.replicas
            ):
                self.listener.fail_overdue()

    def _new_scheduler(self) -> Any:
        """Beside the front end, so that losing a worker's node does not take it along."""
        settings, options = self.settings, dict[str, Any]()
        if settings.cluster.ray_address:
            here = ray.get_runtime_context().get_node_id()
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(here, soft=False)
        return self.new_actor(
            SchedulerActor,
            self._scheduler_epoch,
            settings.batch.slots,
            settings.cluster.slot_prompt_similarity,
            **options,
        )

    def _watch_scheduler(self) -> None:
        def run(heartbeat: Heartbeat) -> Awaitable[None]:
            return heartbeat.run(self.actor_timeout_s, lambda: SCHEDULER_PULSE_INTERVAL_S)

        self._heartbeat = self.watch("the scheduler actor", self.scheduler, run)

    async def _keep_scheduler_alive(self) -> None:
        """It holds nothing that the front end and the devices cannot tell its successor."""
        failed_starts = 0
        while True:
            cause = await self._heartbeat.end()
            failed_starts = 0 if self._heartbeat.has_started else failed_starts + 1
            if not self._has_started:
                raise StartupError(cause)
            if failed_starts == MAX_FAILED_STARTS:
                raise StartupError(f"{failed_starts} new schedulers in a row failed to start: {cause}")
            logger.warning("%s; starting another", cause)
            self.kill(self.scheduler)
            self._scheduler_epoch += 1
            self.scheduler = self._new_scheduler()
            self._watch_scheduler()
            self.scheduler.grow.remote(len(self.replicas))
            for replica in self.replicas:
                if replica.is_ready:
                    self._introduce(replica)
                for slot_id, slot in replica.open_slots.items():
                    self.add_slot(slot_id, slot)
            self.listener.lose(None, cause)
            await asyncio.sleep(0.1)

    async def _pass_on(self, scheduler: Heartbeat, burial: Any, cause: str, keeps_pins: bool) -> None:
        with suppress(*DEATHS):
            lost_ids, placements = await scheduler.guard(burial)
            self.listener.lose(lost_ids, cause, keeps_pins)
            _log(placements)

    def _supervise(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs work whose failure is the end of the server."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._settle)
        return task

    def _settle(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            logger.debug("supervising the actors failed", exc_info=error)
            self.listener.fail(str(error))


def _parts(weights: ModelWeights) -> dict[str, object]:
    drafter, vision = weights.drafter, weights.vision
    return {"model": weights.spec, "drafter": drafter and drafter.spec, "projector": vision and vision.digest}


async def _placing(scheduler: Heartbeat, call: Any) -> None:
    """A scheduler that dies has all its work submitted again, so its death is no error here."""
    try:
        _log(await scheduler.answer(call, GenerationError, SCHEDULER_DIED))
    except GenerationError as error:
        if not isinstance(error.__cause__, DEATHS):
            raise


def _log(placements: list[Placement]) -> None:
    for placement in placements:
        logger.debug("%s", placement)
