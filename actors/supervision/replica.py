"""One device with its slots: starting them, watching them, and replacing what dies or freezes."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmslot.actors.device import DeviceActor, DeviceConfig
from warmslot.actors.slot import SlotActor
from warmslot.actors.supervision.actor_pool import ActorPool
from warmslot.actors.supervision.calls import answer
from warmslot.actors.supervision.host import RayHost
from warmslot.actors.supervision.liveness import Heartbeat
from warmslot.actors.supervision.resources import ReplicaResources
from warmslot.actors.supervision.retries import DeviceChannel, Loss
from warmslot.actors.transport.remote import remote_call
from warmslot.actors.transport.step_loop import Sender
from warmslot.actors.transport.token_server import Credentials
from warmslot.actors.transport.token_socket import FrontEnd
from warmslot.cache.messages import IndexChanges
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.engine.messages import DeviceNews
from warmslot.errors import GenerationError, StartupError, WarmslotError
from warmslot.settings import Settings
from warmslot.slot.transfers import KvCacheInfo
from warmslot.structured.vocabulary import Vocabulary

T = TypeVar("T")
Device = ActorHandle[DeviceActor]

DEVICE_DIED = "the device actor died: it crashed or was killed, perhaps for lack of memory"
SLOT_START_ATTEMPTS = 3
ANSWER_TIMEOUT_S = 5
MAX_BACKOFF_S = 60
"""The longest wait between starts that fail."""

UNHEALTHY_SHARE = 0.25
"""A device that has been silent for this part of --device-timeout no longer counts as healthy."""

PULSE_INTERVAL_S = 5
MAX_PULSES_PER_S = 16
"""The slots of all replicas share this limit, so those of a large cluster are asked less often."""

MIN_LOADING_TIMEOUT_S = 600
"""On slow storage, reading one large tensor can take minutes. So can importing torch, which holds the GIL."""

NODE_SETUP_TIMEOUT_S = 660
"""On a cluster, Ray gives a node ten minutes to install a job's packages before it starts the device."""

SHARED_GPU = 0.01
"""A router's device asks Ray for this part of its replica's GPU, so that the devices of other models fit beside it."""


class Listener(Protocol):
    """What the supervisor and its replicas report to."""

    def receive(self, news: DeviceNews, channel: DeviceChannel | None = None) -> None: ...
    def lose(self, work_ids: Sequence[int] | None, cause: str, keeps_pins: bool = True) -> None: ...
    def fail_overdue(self) -> None: ...
    def fail(self, cause: str) -> None: ...


class OtherFrontEnd(Protocol):
    """A front end in a process of its own, as one model's supervisor sees it."""

    number: int

    async def expect_device(self, replica: int) -> Credentials:
        """Raises ConnectionError if the front end is gone."""

    def lose(self, work_ids: Sequence[int] | None, loss: Loss) -> None: ...
    def fail_overdue(self) -> None: ...


class ReplicaOwner(Protocol):
    """What a replica needs of the supervisor."""

    settings: Settings
    actors: ActorPool
    listener: Listener
    host: RayHost
    is_wanted_awake: asyncio.Event
    vocabulary: Vocabulary | None
    may_download: bool
    replicas: list["Replica"]
    front_ends: set[OtherFrontEnd]

    async def configure(self, replica: "Replica") -> DeviceConfig: ...
    def require_alike(self, cache_info: KvCacheInfo) -> None: ...
    def add_replica(self, replica: "Replica") -> None: ...
    def lose_replica(self, replica: "Replica", was_ready: bool) -> bool: ...
    def add_slot(self, slot_id: int, slot: ActorHandle[SlotActor]) -> None: ...
    def update_index(self, changes: IndexChanges, replica: int) -> None: ...
    def lose_slot(self, slot_id: int, begun_request_id: int | None, cause: str) -> None: ...


class Replica:
    """A replica keeps its number and its placement group for good. Ray moves the group when its node is lost."""

    device: Device  # set when it is admitted
    device_config: DeviceConfig
    cache_info: KvCacheInfo  # set when its device has loaded

    def __init__(
        self,
        owner: ReplicaOwner,
        number: int,
        resources: ReplicaResources | None = None,
        group: PlacementGroup | None = None,
    ):
        self.number, self.group = number, group
        self.slots: list[ActorHandle[SlotActor]] = []
        self.open_slots: dict[int, ActorHandle[SlotActor]] = {}  # by their ids among all replicas
        self.channel = FrontEnd(owner.listener.receive)
        self.node: dict[str, Any] = {}  # as Ray lists it; empty on a private Ray, and until it is placed
        self.is_placed = self.is_ready = self.is_asleep = False
        self.trouble = f"it waits for a node with {resources} free" if resources else "it is starting"  # if not ready
        self.failed_starts = 0  # how many starts in a row have failed
        self.down_s = self.lost_devices = 0
        self.complaint = ""  # a front end sets it to have the device replaced
        self._owner, self._actors, self._resources, self._settings = owner, owner.actors, resources, owner.settings
        self._first_slot = number * owner.settings.batch.slots
        self._strategy = PlacementGroupSchedulingStrategy(group, 0) if group else None
        self._devices: list[ActorHandle[Any]] = []  # the device, once it has been started
        self._is_admitted = self._is_loaded = False
        self._heartbeats: dict[int, Heartbeat] = {}  # by the slots' ids within this replica
        self._loading: Heartbeat | None = None  # the device's, until its step loop can answer on the channel

    @property
    def hindrance(self) -> str:
        """Why no request could start here now. It is empty if one could."""
        if not self.is_ready:
            return self.trouble
        if not self._device_answers:
            return self.named("the device does not answer")
        if not any(self._heartbeats[slot_id - self._first_slot].is_answering for slot_id in self.open_slots):
            return self.named("no slot answers")
        return ""

    @property
    def _device_answers(self) -> bool:
        patience_s = self._settings.hardware.device_timeout_s * UNHEALTHY_SHARE
        return self.is_ready and not 0 < patience_s < self.channel.overdue_pings - 1

    def named(self, message: str) -> str:
        if self._settings.cluster.is_lone:
            return message
        place = f" on node {self.node['NodeManagerAddress']} ({self.node['NodeID'][:8]})" if self.node else ""
        return f"replica {self.number}{place}: {message}"

    async def admit(self) -> None:
        """Starts the actors, connects the device, and settles what it will load."""
        owner, resources = self._owner, self._resources
        gpus = (SHARED_GPU if owner.host.is_shared else resources.size) if resources and resources.kind == "GPU" else 0
        start = self._actors.starter(DeviceActor, owner.may_download, num_gpus=gpus, scheduling_strategy=self._strategy)
        self.device = start()
        self._devices = [self.device]
        self._loading = self._actors.watch("the device actor", self.device, self._watch_loading)
        if self._settings.cluster.ray_address:
            node_id = await self.while_loading(remote_call(self.device, DeviceActor.node_id))
            self.node = next(node for node in await self._actors.driver.ask(ray.nodes) if node["NodeID"] == node_id)
        update_index = partial(owner.update_index, replica=self.number)
        self.is_placed, self.channel = True, FrontEnd(owner.listener.receive, self._first_slot, update_index)
        credentials, revoke = owner.host.token_server.issue(self.channel)
        try:
            await self.while_loading(remote_call(self.device, DeviceActor.connect, credentials, self._settings.verbose))
        finally:
            revoke()
        # No other actor may start before the device has, or it could get the process that has begun to load.
        self.slots = [self._new_slot(slot_id, 0) for slot_id in range(self._settings.batch.slots)]
        self.device_config = await owner.configure(self)
        self._is_admitted = True

    async def while_loading(self, call: Awaitable[T]) -> T:
        """Awaits a call to a device whose step loop does not run yet."""
        assert self._loading
        return await self._loading.answer(call, StartupError, DEVICE_DIED)

    async def connect(self, front_end: OtherFrontEnd) -> None:
        """Connects the device to one more front end, unless either is lost. Raises StartupError if it cannot."""
        device, channel = self.device, self.channel
        with suppress(ConnectionError, GenerationError):
            credentials = await front_end.expect_device(self.number)
            call = _answer(remote_call(device, DeviceActor.connect_front_end, front_end.number, credentials))
            connecting = asyncio.ensure_future(call)
            try:
                while not (channel.is_lost or (await asyncio.wait([connecting], timeout=1))[0]):
                    pass
                if connecting.done() and front_end in self._owner.front_ends:
                    connecting.result()
            finally:
                connecting.cancel()

    async def keep_alive(self) -> None:
        """Serves, and starts again after each failure, until the supervisor is closing."""
        while True:
            try:
                await self._start()
                await self._serve()
            except WarmslotError as error:
                self.trouble = self.named(str(error))
            was_ready = self.is_ready
            self.is_ready, self.is_asleep, self.open_slots = False, False, {}
            self.failed_starts += not was_ready
            self.lost_devices += was_ready
            self.disconnect()
            if not self._owner.lose_replica(self, was_ready):
                return
            await self._actors.kill(*self._devices, *self.slots)
            await asyncio.sleep(min(2**self.failed_starts - 1, MAX_BACKOFF_S))

    def disconnect(self) -> None:
        """Stops listening to the device and watching the actors."""
        self._is_admitted = self._is_loaded = False
        self.channel.close()
        for heartbeat in filter(None, [self._loading, *self._heartbeats.values()]):
            heartbeat.stop()

    async def ask(self, call: Callable[[Device], Awaitable[T]]) -> T | None:
        """Returns None if the device does not answer."""
        with suppress(GenerationError, TimeoutError):
            if self._device_answers:
                return await asyncio.wait_for(_answer(call(self.device)), ANSWER_TIMEOUT_S)
        return None

    async def drain(self) -> None:
        await _answer(remote_call(self.device, DeviceActor.drain))

    async def sleep(self) -> None:
        """A device that is lost meanwhile has freed its memory too."""
        self.is_asleep = True
        with suppress(GenerationError):
            await _answer(remote_call(self.device, DeviceActor.sleep))

    async def wake(self, reserved_bytes: int, least_tokens: int) -> None:
        await _answer(remote_call(self.device, DeviceActor.wake, reserved_bytes, least_tokens))
        self.is_asleep = False

    async def _start(self) -> None:
        await self._owner.is_wanted_awake.wait()
        if not self._is_admitted:
            await self.admit()
        loading = remote_call(self.device, DeviceActor.load, self.device_config, self._owner.vocabulary)
        self.cache_info = await self.while_loading(loading)
        self._owner.require_alike(self.cache_info)
        assert self._loading
        self._loading.stop()
        self._is_loaded = True
        for slot_id in range(len(self.slots)):
            await self._start_slot(slot_id)
        connected: set[OtherFrontEnd] = set()
        while waiting := self._owner.front_ends - connected:  # more may come meanwhile
            await asyncio.gather(*map(self.connect, waiting))
            connected |= waiting
        self.is_ready, self.failed_starts, self.down_s, self.complaint = True, 0, 0, ""
        self._owner.add_replica(self)
        for slot_id in range(len(self.slots)):
            self._open_slot(slot_id)

    async def _serve(self) -> None:
        """Runs the device and watches the actors. It ends only by raising the cause."""
        running = _answer(remote_call(self.device, DeviceActor.run))
        watchers = [running, self._watch_pulse(), *map(self._keep_slot_alive, range(len(self.slots)))]
        tasks = list(map(asyncio.create_task, watchers))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _watch_loading(self, heartbeat: Heartbeat) -> None:
        """A load that advances may take any time, and so may the wait for a node."""
        is_on_cluster, timeout_s = bool(self._settings.cluster.ray_address), self._settings.hardware.device_timeout_s
        while is_on_cluster and not (heartbeat.has_started or heartbeat.is_stopped):
            if (await self._actors.driver.ask(lambda: placement_group_table(self.group)))["state"] == "CREATED":
                break
            await asyncio.sleep(PULSE_INTERVAL_S)
        timeout_s = timeout_s and max(timeout_s, MIN_LOADING_TIMEOUT_S)
        start_timeout_s = NODE_SETUP_TIMEOUT_S if is_on_cluster else 0
        await heartbeat.run(timeout_s, lambda: PULSE_INTERVAL_S, start_timeout_s=start_timeout_s)

    async def _watch_slot(self, heartbeat: Heartbeat) -> None:
        """A slot is blamed only while the device beside it answers. If both are silent, their node may be busy."""
        timeout_s = self._actors.timeout_s

        def interval_s() -> float:
            slots = len(self._owner.replicas) * self._settings.batch.slots
            return max(min(PULSE_INTERVAL_S, timeout_s / 3), slots / MAX_PULSES_PER_S)

        await heartbeat.run(timeout_s, interval_s, lambda: self._is_loaded and self.channel.unanswered_pings <= 1)

    async def _watch_pulse(self) -> None:
        """Watches the device. It counts pings and not seconds, as this process may be the one that was stopped."""
        timeout_s = self._settings.hardware.device_timeout_s
        while not self.complaint:
            await asyncio.sleep(1)
            self.channel.ping()
            if 0 < timeout_s < self.channel.overdue_pings:
                raise GenerationError(f"the device is frozen: it has not answered for {timeout_s} s (--device-timeout)")
        raise GenerationError(self.complaint)

    async def _keep_slot_alive(self, slot_id: int) -> None:
        for incarnation in itertools.count():
            cause = await self._heartbeats[slot_id].end()
            self._actors.kill(self.slots[slot_id])
            reap = Command(DeviceCommands.reap, slot_id, incarnation)
            begun_request_id = await _answer(remote_call(self.device, DeviceActor.ask, reap))
            del self.open_slots[self._first_slot + slot_id]
            self._owner.lose_slot(self._first_slot + slot_id, begun_request_id, cause)
            await self._revive_slot(slot_id, incarnation + 1)

    async def _revive_slot(self, slot_id: int, incarnation: int) -> None:
        for _ in range(SLOT_START_ATTEMPTS):
            self.slots[slot_id] = self._new_slot(slot_id, incarnation)
            try:
                await self._start_slot(slot_id)
                return self._open_slot(slot_id)
            except StartupError as error:
                cause = str(error)
            self._heartbeats[slot_id].stop()
            self._actors.kill(self.slots[slot_id])
        raise GenerationError(f"{SLOT_START_ATTEMPTS} new actors in a row failed to start for a slot: {cause}")

    async def _start_slot(self, slot_id: int) -> None:
        opening = remote_call(self.slots[slot_id], SlotActor.open, self.cache_info)
        await self._heartbeats[slot_id].answer(opening, StartupError, f"the actor of slot {slot_id} did not start")

    def _open_slot(self, slot_id: int) -> None:
        slot = self.open_slots[self._first_slot + slot_id] = self.slots[slot_id]
        command = Command(DeviceCommands.add_slot, slot_id, lambda save: remote_call(slot, SlotActor.save, save))
        remote_call(self.device, DeviceActor.tell, command)
        self._owner.add_slot(self._first_slot + slot_id, slot)

    def _new_slot(self, slot_id: int, incarnation: int) -> ActorHandle[SlotActor]:
        settings, sender = self._settings, Sender(slot_id, incarnation)
        start = self._actors.starter(SlotActor, scheduling_strategy=self._strategy)
        slot = start(sender, self.device, settings.disk, settings.hardware.device_timeout_s, settings.verbose)
        name = f"the actor of slot {self._first_slot + slot_id}"
        self._heartbeats[slot_id] = self._actors.watch(name, slot, self._watch_slot)
        return slot


async def _answer(call: Awaitable[T]) -> T:
    return await answer(call, GenerationError, DEVICE_DIED)
