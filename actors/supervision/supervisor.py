"""The driver's side of all actors: the scheduler, which it replaces when it is lost, and the replicas."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmslot.actors.device import DeviceActor, DeviceConfig
from warmslot.actors.scheduler import SchedulerActor
from warmslot.actors.slot import SlotActor
from warmslot.actors.supervision.actor_pool import ActorPool
from warmslot.actors.supervision.calls import DEATHS
from warmslot.actors.supervision.host import RayHost
from warmslot.actors.supervision.hosting import hub_token, may_download
from warmslot.actors.supervision.liveness import Heartbeat
from warmslot.actors.supervision.quarantine import Quarantine
from warmslot.actors.supervision.replica import Listener, OtherFrontEnd, Replica
from warmslot.actors.supervision.resources import ReplicaResources, Resources, choose_resources
from warmslot.actors.supervision.scheduler_calls import SCHEDULER_DIED, SchedulerCalls, log_placements
from warmslot.actors.transport.remote import remote_call
from warmslot.cache.messages import IndexChanges
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.engine.messages import EngineStats, MemoryUse
from warmslot.errors import GenerationError, NotEnoughMemoryError, StartupError, UnavailableError
from warmslot.kernels.interface import EngineLimits
from warmslot.models.spec import ModelWeights
from warmslot.scheduler.messages import IndexUpdate, QueuedRequest, Release, Resubmission, SlotStatus, Work
from warmslot.scheduler.placement import Placement
from warmslot.scheduler.routing import Link
from warmslot.settings import DeviceSettings, Settings
from warmslot.slot.transfers import KvCacheInfo
from warmslot.structured.vocabulary import Vocabulary

logger = logging.getLogger("warmslot.runtime")

T = TypeVar("T")

SCHEDULER_REPLACED = f"{SCHEDULER_DIED}, and is being replaced"
MAX_FAILED_STARTS = 3
"""A server on one machine gives up once each replica has failed this often in a row. A cluster may get other nodes."""

PLACING_PATIENCE_S = 30
"""How long a start waits for replicas beyond the first, whose room other Ray jobs may have taken."""

NODES_INTERVAL_S = 5
SCHEDULER_PULSE_INTERVAL_S = 1


class Supervisor:
    """Starts the scheduler and the replicas, makes the replicas agree, and passes work to the scheduler."""

    scheduler: ActorHandle[SchedulerActor]  # started after the first device
    calls: SchedulerCalls  # to that scheduler

    def __init__(
        self,
        host: RayHost,
        settings: Settings,
        vocabulary: Vocabulary | None,
        listener: Listener,
    ) -> None:
        self.host, self.settings, self.vocabulary, driver = host, settings, vocabulary, host.driver
        self.actors, self.may_download = ActorPool(driver, settings, listener.fail), may_download(settings)
        self.replicas: list[Replica] = []
        self.front_ends: set[OtherFrontEnd] = set()
        self.quarantine = Quarantine(self.resubmit)
        self._driver, self.listener, self._cluster = driver, listener, settings.cluster
        self._hf_token = hub_token(settings)  # for the devices alone
        self._lone_device_config: DeviceConfig | None = None
        self._context_tokens = 0  # the first replica's context, which the others must match; 0 until it is known
        self._cache_info: KvCacheInfo | None = None  # what the first replica to load has reported
        self._has_started = self._is_closing = False
        self.is_wanted_awake = asyncio.Event()  # no device starts while it is clear
        self.is_wanted_awake.set()
        self._sleeping = asyncio.Lock()
        self._scheduler_epoch = 0
        self._share_bytes: dict[str, int] = {}  # each replica's part of a node's memory, by the node's id

    @property
    def scheduler_trouble(self) -> str:
        if self._heartbeat.is_answering:
            return ""
        return "the scheduler does not answer" if self._heartbeat.has_started else "the scheduler is being replaced"

    async def start_lone(
        self, weights: ModelWeights, settings: DeviceSettings, limits: EngineLimits, disk_bytes: int
    ) -> None:
        """Starts one replica on this machine, whose device has been chosen."""
        self._lone_device_config = DeviceConfig(weights, settings, limits, disk_bytes)
        await (replica := Replica(self, 0)).admit()
        await self._start([replica])

    async def start_many(self, weights: ModelWeights, nodes: Sequence[Resources]) -> None:
        """Starts replicas that size their own engines. `weights` are as the front end has found them."""
        self._weights, self._nodes = weights, nodes
        replicas = [await self._admit_first(self._resource_choices())]
        room = self._resources.count_in(*nodes)
        replicas += [await self._new_replica(number) for number in range(1, self._cluster.replicas or room)]
        await self._start(replicas)
        if not self._cluster.replicas and self._cluster.ray_address:
            self.actors.supervise(self._use_new_nodes())

    async def add_front_end(self, front_end: OtherFrontEnd) -> None:
        """A replica that is not ready connects to it as it starts."""
        self.front_ends.add(front_end)
        await asyncio.gather(*(replica.connect(front_end) for replica in self.replicas if replica.is_ready))

    def stop_supervising(self) -> None:
        self._is_closing = True
        self.actors.stop_supervising()
        for replica in self.replicas:
            replica.channel.close()

    def hindrance(self, slot_id: int | None = None) -> str:
        """Tells why work for that slot, or for any, has nowhere to go and should wait no longer. Empty if it has."""
        replicas, settings = self.replicas, self.settings
        if slot_id is not None:
            replicas = [replicas[slot_id // settings.batch.slots % len(replicas)]]
        if any(replica.is_ready or replica.down_s < settings.cluster.resume_timeout_s for replica in replicas):
            return ""
        return f"no replica has been ready for it within --resume-timeout: {replicas[0].trouble}"

    def submit(self, submission: Sequence[Work]) -> Awaitable[None]:
        """Posts the work before it returns, so no scheduler's successor gets it both from here and as lost work."""
        for slot_id in {work.slot_id for work in submission}:
            if cause := self.hindrance(slot_id):
                raise UnavailableError(cause)
        return self.calls.submit(submission)

    def resubmit(self, queued_requests: list[QueuedRequest]) -> None:
        self.calls.post(Resubmission(queued_requests))

    def enter_quarantine(self, queued_requests: list[QueuedRequest]) -> None:
        self.quarantine.enter(queued_requests)

    def leave_quarantine(self, attempt_id: int) -> None:
        self.quarantine.leave([attempt_id])

    def release(self, releases: list[Release]) -> None:
        """Posts the releases before it returns, so they reach the scheduler ahead of any later request."""
        self.calls.post(*releases)
        self.quarantine.leave(release.request_id for release in releases)

    async def drain(self) -> None:
        """A replica's failure is raised once the others have finished."""
        self._is_closing = True
        drains = [replica.drain() for replica in self.replicas if replica.is_ready]
        for error in filter(None, await asyncio.gather(*drains, return_exceptions=True)):
            raise error

    async def sleep(self) -> None:
        """Puts the devices to sleep. One that is lost or still unplaced does not start until `wake`."""
        self.is_wanted_awake.clear()
        await self._sleep_ready_replicas()

    async def wake(self, reserved_bytes: int, least_tokens: int) -> None:
        """If any device cannot wake, all sleep on, and its error is raised."""
        async with self._sleeping:
            if not (asleep := [replica for replica in self.replicas if replica.is_asleep]):
                raise GenerationError(self.replicas[0].trouble)
            wakes = (replica.wake(reserved_bytes, least_tokens) for replica in asleep)
            if not (errors := list(filter(None, await asyncio.gather(*wakes, return_exceptions=True)))):
                return self.is_wanted_awake.set()
        await self._sleep_ready_replicas()
        raise errors[0]

    async def memory_use(self) -> MemoryUse:
        found = await self._ask_devices(lambda device: remote_call(device, DeviceActor.memory_use))
        return next(filter(None, found), MemoryUse())

    async def statuses(self) -> list[SlotStatus]:
        found = self._ask_devices(lambda device: remote_call(device, DeviceActor.ask, Command(DeviceCommands.regions)))
        statuses = await self._ask_scheduler(SchedulerActor.statuses)
        for number, regions in enumerate(await found):
            for slot_id, region in enumerate(regions or (), number * self.settings.batch.slots):
                if (status := statuses[slot_id]).is_processing:
                    status = replace(status, cached_tokens=region.cached_tokens, decoded_tokens=region.decoded_tokens)
                # The device may have evicted an idle slot's tokens, or not yet have heard that it should drop some.
                statuses[slot_id] = replace(status, cached_tokens=min(status.cached_tokens, region.cached_tokens))
        return statuses

    async def queued_requests(self) -> int:
        return await self._ask_scheduler(SchedulerActor.queued_requests)

    async def stats(self, namespace: bytes | None) -> list[EngineStats | None]:
        return await self._ask_devices(lambda device: remote_call(device, DeviceActor.stats, namespace))

    # What replicas ask and report.

    async def configure(self, replica: Replica) -> DeviceConfig:
        """Returns what a replica's device is to load. Unless it is the lone one, the device sizes its own engine."""
        if self._lone_device_config:
            return self._lone_device_config
        admission = remote_call(replica.device, DeviceActor.admit, self.settings_on(replica.node), self._hf_token)
        return self.agreed(await replica.while_loading(admission), replica.node)

    def settings_on(self, node: dict[str, Any]) -> DeviceSettings:
        """Returns the settings for a device on that node, which sees only its own GPUs."""
        resources, wanted = self._resources, self._cluster.replicas
        room = resources.count_in(node["Resources"]) if node else wanted or resources.count_in(*self._nodes)
        settings = self.settings.for_device().updated(
            gpus=(),
            host_replicas=max(1, min(room, wanted or room)),
            host_share_bytes=self._share_bytes.get(node.get("NodeID", ""), 0),
            least_context_tokens=self._context_tokens or self.settings.assigned.least_context_tokens,
            offline=self.settings.source.offline or not self._cluster.ray_address,  # see `may_download`
        )
        if resources.kind == "CPU":
            return settings.updated(device="cpu")
        if resources.size == 1:
            return settings.updated(split_mode="none", tensor_split=())
        shares = tuple(filter(None, settings.hardware.tensor_split))
        return settings.updated(split_mode=settings.hardware.split_mode or "layer", tensor_split=shares)

    def agreed(self, device_config: DeviceConfig, node: dict[str, Any]) -> DeviceConfig:
        """Checks a device's files, and gives it the context of the other replicas so that a reply ends alike on all."""
        own_parts, parts = _parts(device_config.weights), _parts(self._weights)
        if differing := [name for name in parts if own_parts[name] != parts[name]]:
            raise StartupError(f"its {differing[0]} is missing, or not the one that the front end has found")
        self._share_bytes.setdefault(node.get("NodeID", ""), device_config.settings.assigned.host_share_bytes)
        wanted = self._context_tokens = self._context_tokens or device_config.limits.context_tokens
        if (own := device_config.limits.context_tokens) < wanted:
            raise StartupError(f"it has room for a context of {own} tokens, and the others have {wanted}; set -c")
        return device_config._replace(limits=replace(device_config.limits, context_tokens=wanted))

    def require_alike(self, cache_info: KvCacheInfo) -> None:
        """Refuses a replica that computes otherwise, or a reply would depend on where it runs and could not resume."""
        first = self._cache_info = self._cache_info or cache_info
        if cache_info.identity.weights != first.identity.weights:
            raise StartupError("its weights differ from those of the other replicas")
        if cache_info.identity != first.identity:
            raise StartupError("it computes other bits than the other replicas; they need one kind of GPU or CPU")

    def add_replica(self, replica: Replica) -> None:
        self._connect_to_scheduler(replica)
        if self._has_started:
            logger.info("%s", replica.named("the device is ready"))
        if not self.is_wanted_awake.is_set():  # it was loading when the others went to sleep
            self.actors.supervise(self._sleep_ready_replicas())

    def add_slot(self, slot_id: int, slot: ActorHandle[SlotActor]) -> None:
        self.actors.supervise(self.calls.placing(self.calls.call(SchedulerActor.add_slot, slot_id, slot)))

    def update_index(self, changes: IndexChanges, replica: int) -> None:
        self.calls.post(IndexUpdate(changes, replica))

    def lose_slot(self, slot_id: int, begun_request_id: int | None, cause: str) -> None:
        logger.warning("%s; starting another", cause)
        lost = self.calls.call(SchedulerActor.lose_slot, slot_id, begun_request_id)
        self._report_lost(lost, cause, keeps_pins=True)

    def lose_replica(self, replica: Replica, was_ready: bool) -> bool:
        """Returns whether the replica should start again."""
        if was_ready:
            lost = self.calls.call(SchedulerActor.lose_replica, replica.number)
            self._report_lost(lost, replica.trouble, keeps_pins=len(self.replicas) == 1)
        have_all_failed = all(each.failed_starts >= MAX_FAILED_STARTS for each in self.replicas)
        if (have_all_failed and not self._cluster.ray_address) or not self._has_started:
            self.listener.fail(replica.trouble)
        elif not self._is_closing:
            logger.warning("%s; starting another", replica.trouble)
        return not self._is_closing

    async def _start(self, replicas: list[Replica]) -> None:
        self._watch_scheduler(await self._driver.ask(self._new_scheduler))
        for replica in replicas:
            self._add(replica)
        self.actors.supervise(self._keep_scheduler_alive())
        expected = replicas if self._cluster.is_lone else replicas[: max(1, self._resources.count_in(*self._nodes))]
        deadline = asyncio.get_running_loop().time() + PLACING_PATIENCE_S
        while not all(replica.is_ready for replica in expected):
            await asyncio.sleep(0.01)
            if self._cluster.ray_address and asyncio.get_running_loop().time() > deadline:
                expected = [replica for replica in replicas if replica.is_placed]
        await self._heartbeat.answer(self.calls.call(SchedulerActor.statuses), StartupError, SCHEDULER_DIED)
        if missing := sum(not replica.is_ready for replica in replicas):
            logger.warning("%d of %d replicas wait for a node with %s free", missing, len(replicas), self._resources)
        self._has_started = True
        self.actors.supervise(self._count_outages())

    async def _admit_first(self, choices: list[ReplicaResources]) -> Replica:
        while True:
            self._resources = choices.pop(0)
            if self._cluster.ray_address:
                logger.info("placing the first replica, on a node with %s free", self._resources)
            replica = await self._new_replica(0)
            try:
                await replica.admit()
                return replica
            except StartupError as error:
                replica.disconnect()
                if not choices or not isinstance(error, NotEnoughMemoryError):
                    error.args = (replica.named(str(error)),)
                    raise
            logger.info("the model is too large for %s, so it is split over %s", self._resources, choices[0])
            await self.host.release_group(self._resources, 0)

    async def _new_replica(self, number: int) -> Replica:
        return Replica(self, number, self._resources, await self.host.group(self._resources, number))

    def _resource_choices(self) -> list[ReplicaResources]:
        """Models that share a replica's resources must agree on their size, and Ray shares only a single GPU."""
        if not self.host.is_shared:
            return choose_resources(self.settings, self._nodes)
        smallest = choose_resources(self.settings.updated(threads=self.host.settings.hardware.threads), self._nodes)[0]
        if smallest.kind == "GPU" and smallest.size > 1:
            raise StartupError("with replicas or on a cluster, a router's model cannot be split over several GPUs")
        return [smallest]

    async def _sleep_ready_replicas(self) -> None:
        async with self._sleeping:
            if not self.is_wanted_awake.is_set():
                await asyncio.gather(*(each.sleep() for each in self.replicas if each.is_ready and not each.is_asleep))

    async def _ask_scheduler(self, method: Callable[[SchedulerActor], T]) -> T:
        if self._heartbeat.has_started and self.scheduler_trouble:
            raise UnavailableError(self.scheduler_trouble)
        return await self._heartbeat.answer(self.calls.call(method), UnavailableError, SCHEDULER_REPLACED)

    def _ask_devices(self, call: Callable[[ActorHandle[DeviceActor]], Awaitable[T]]) -> Awaitable[list[T | None]]:
        return asyncio.gather(*(replica.ask(call) for replica in self.replicas))

    def _add(self, replica: Replica) -> None:
        self.replicas.append(replica)
        self.calls.call(SchedulerActor.grow, len(self.replicas))
        self.actors.supervise(replica.keep_alive())

    def _connect_to_scheduler(self, replica: Replica) -> None:
        rate, info = self._cluster.move_rate_mb * 1e6, replica.cache_info
        link = Link(info.token_bytes / rate, info.state_bytes / rate) if rate else None
        self.calls.call(SchedulerActor.add_device, replica.number, replica.device, link)
        remote_call(replica.device, DeviceActor.report_index)

    async def _use_new_nodes(self) -> None:
        while True:
            await asyncio.sleep(NODES_INTERVAL_S)
            while len(self.replicas) < self._resources.count_in(*await self._driver.ask(self._driver.nodes)):
                self._add(await self._new_replica(len(self.replicas)))

    async def _count_outages(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.is_wanted_awake.wait()
            for replica in self.replicas:
                replica.down_s += not replica.is_ready
            timeout_s = self.settings.cluster.resume_timeout_s
            if any(not each.is_ready and each.down_s >= timeout_s for each in self.replicas):
                self.listener.fail_overdue()

    def _new_scheduler(self) -> ActorHandle[SchedulerActor]:
        """Starts it beside the front end, so that losing a worker's node does not take it along."""
        settings, options = self.settings, dict[str, Any]()
        if settings.cluster.ray_address:
            here = ray.get_runtime_context().get_node_id()
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(here, soft=False)
        start, similarity = self.actors.starter(SchedulerActor, **options), self._cluster.slot_prompt_similarity
        return start(self._scheduler_epoch, settings.batch.slots, similarity, bool(settings.disk.folder))

    def _watch_scheduler(self, scheduler: ActorHandle[SchedulerActor]) -> None:
        def run(heartbeat: Heartbeat) -> Awaitable[None]:
            return heartbeat.run(self.actors.timeout_s, lambda: SCHEDULER_PULSE_INTERVAL_S)

        self._heartbeat = self.actors.watch("the scheduler actor", scheduler, run)
        self.scheduler, self.calls = scheduler, SchedulerCalls(scheduler, self._heartbeat, self.actors.supervise)

    async def _keep_scheduler_alive(self) -> None:
        """A scheduler holds nothing that the front end and the devices cannot tell its successor."""
        failed_starts = 0
        while True:
            cause = await self._heartbeat.end()
            failed_starts = 0 if self._heartbeat.has_started else failed_starts + 1
            if not self._has_started:
                raise StartupError(cause)
            if failed_starts == MAX_FAILED_STARTS:
                raise StartupError(f"{failed_starts} new schedulers in a row failed to start: {cause}")
            logger.warning("%s; starting another", cause)
            self.actors.kill(self.scheduler)
            self._scheduler_epoch += 1
            self._watch_scheduler(self._new_scheduler())
            self.calls.call(SchedulerActor.grow, len(self.replicas))
            for replica in self.replicas:
                if replica.is_ready:
                    self._connect_to_scheduler(replica)
                for slot_id, slot in replica.open_slots.items():
                    self.add_slot(slot_id, slot)
            self.listener.lose(None, cause)
            await asyncio.sleep(0.1)

    def _report_lost(self, call: Awaitable[tuple[list[int], list[Placement]]], cause: str, keeps_pins: bool) -> None:
        async def report(scheduler: Heartbeat) -> None:
            with suppress(*DEATHS):
                lost_ids, placements = await scheduler.guard(call)
                self.listener.lose(lost_ids, cause, keeps_pins)
                log_placements(placements)

        self.actors.supervise(report(self._heartbeat))


def _parts(weights: ModelWeights) -> dict[str, object]:
    drafter, vision = weights.drafter, weights.vision
    parts = {"model": weights.spec, "drafter": drafter and drafter.spec, "projector": vision and vision.digest}
    return parts | {"adapter": [adapter.digest for adapter in weights.adapters]}
