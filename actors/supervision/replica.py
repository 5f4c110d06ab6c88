"""One device with its slots: starting them, watching them, and replacing what dies or freezes."""

import asyncio
import itertools
import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmslot.actors.device import DeviceActor, DeviceConfig
from warmslot.actors.slot import SlotActor
from warmslot.actors.supervision.calls import answer
from warmslot.actors.supervision.liveness import Heartbeat
from warmslot.actors.supervision.resources import ReplicaResources
from warmslot.actors.transport.token_socket import FrontEnd
from warmslot.engine.messages import ActionResult, RequestFailure
from warmslot.errors import GenerationError, StartupError, WarmslotError
from warmslot.requests import EngineOutput
from warmslot.slot.calls import KvCacheInfo

if TYPE_CHECKING:
    from warmslot.actors.supervision.supervisor import Supervisor

logger = logging.getLogger("warmslot.runtime")

DEVICE_DIED = "the device actor died: it crashed or was killed, perhaps for lack of memory"
SLOT_START_ATTEMPTS = 3
ANSWER_TIMEOUT_S = 5
MAX_PAUSE_S = 60
"""Between starts that fail."""

SUSPECT_SHARE = 0.25
"""Of --device-timeout, the silence after which a device no longer counts as healthy."""

PULSE_INTERVAL_S = 5
MAX_PULSES_PER_S = 16
"""The slots of all replicas share this limit, so those of a large supervisor are asked less often."""

MIN_LOADING_TIMEOUT_S = 600
"""On slow storage, reading one large tensor can take minutes. So can importing torch, which holds the GIL."""

NODE_SETUP_TIMEOUT_S = 660
"""On a cluster, Ray gives a node ten minutes to install a job's packages before it starts the device."""


class Replica:
    """It keeps its number and its placement group for good. Ray moves the group when its node is lost."""

    cache_info: KvCacheInfo
    device_config: DeviceConfig

    def __init__(
        self,
        supervisor: "Supervisor",
        number: int,
        seat: ReplicaResources | None = None,
        group: PlacementGroup | None = None,
    ):
        self.number, self.group = number, group
        self.device: Any = None
        self.slots: list[Any] = []
        self.open_slots: dict[int, Any] = {}  # by their ids among all replicas
        self.channel = FrontEnd(self._receive)
        self.node: dict[str, Any] = {}  # as Ray lists it; empty on a private Ray, and until it is placed
        self.is_placed = self.is_ready = False
        self.trouble = f"it waits for a node with {seat} free" if seat else "it is starting"  # while it is not ready
        self.failed_starts = 0  # in a row
        self.down_s = self.lost_devices = 0
        self._supervisor, self._seat, self._settings = supervisor, seat, supervisor.settings
        self._first_slot = number * supervisor.settings.batch.slots
        self._is_admitted = self._is_loaded = False
        self._heartbeats: dict[int, Heartbeat] = {}  # by the slots' ids within this replica
        self._loading: Heartbeat | None = None  # the device's, until its step loop can answer on the channel

    @property
    def ailment(self) -> str:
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
        patience_s = self._settings.hardware.device_timeout_s * SUSPECT_SHARE
        return self.is_ready and not 0 < patience_s < self.channel.unanswered_pings - 1

    def named(self, message: str) -> str:
        if self._settings.cluster.is_lone:
            return message
        place = f" on node {self.node['NodeManagerAddress']} ({self.node['NodeID'][:8]})" if self.node else ""
        return f"replica {self.number}{place}: {message}"

    async def admit(self) -> None:
        """Makes the actors, and has the device size its engine unless that has been done for it."""
        supervisor, seat = self._supervisor, self._seat
        gpus = seat.size if seat and seat.kind == "GPU" else 0
        # The device comes first, so that it loads as the others start.
        self.device = self._new_actor(DeviceActor, num_gpus=gpus, may_download=supervisor.may_download)
        self._loading = supervisor.watch("the device actor", self.device, self._watch_loading)
        self.slots = [self._new_slot(slot_id, 0) for slot_id in range(self._settings.batch.slots)]
        if self._settings.cluster.ray_address:
            self.node = await supervisor.find_node(await self._started(self.device.node_id.remote()))
        self.is_placed, self.channel = True, FrontEnd(self._receive)
        credentials, revoke = supervisor.token_server.issue(self.channel)
        try:
            await self._started(self.device.connect.remote(credentials, self._settings.verbose))
        finally:
            revoke()
        if seat:
            device_config = await self._started(
                self.device.admit.remote(supervisor.settings_on(self.node), supervisor.hf_token)
            )
            self.device_config = supervisor.agreed(device_config, self.node)
        else:
            self.device_config = supervisor.lone_device_config()
        self._is_admitted = True

    async def keep_alive(self) -> None:
        """Until the supervisor is closing."""
        while True:
            try:
                await self._start()
                await self._serve()
            except WarmslotError as error:
                self.trouble = self.named(str(error))
            was_ready = self.is_ready
            self.is_ready, self.open_slots = False, {}
            self.failed_starts += not was_ready
            self.lost_devices += was_ready
            self.disconnect()
            if not self._supervisor.lose_replica(self, was_ready):
                return
            await self._supervisor.kill(*filter(None, [self.device, *self.slots]))
            await asyncio.sleep(min(2**self.failed_starts - 1, MAX_PAUSE_S))

    def disconnect(self) -> None:
        """Stops listening to the device and watching the actors."""
        self._is_admitted = self._is_loaded = False
        self.channel.close()
        for heartbeat in filter(None, [self._loading, *self._heartbeats.values()]):
            heartbeat.stop()

    async def ask(self, method: str, *arguments: object) -> Any:
        """None from a device that does not answer."""
        with suppress(GenerationError, TimeoutError):
            if self._device_answers:
                call = answer(getattr(self.device, method).remote(*arguments), GenerationError, DEVICE_DIED)
                return await asyncio.wait_for(call, ANSWER_TIMEOUT_S)
        return None

    async def drain(self) -> None:
        await answer(self.device.drain.remote(), GenerationError, DEVICE_DIED)

    async def _start(self) -> None:
        if not self._is_admitted:
            await self.admit()
        self.cache_info = await self._started(self.device.load.remote(self.device_config, self._supervisor.vocabulary))
        self._supervisor.require_alike(self)
        assert self._loading
        self._loading.stop()
        self._is_loaded = True
        for slot_id in range(len(self.slots)):
            await self._start_slot(slot_id)
        self.is_ready, self.failed_starts, self.down_s = True, 0, 0
        self._supervisor.add_replica(self)
        for slot_id in range(len(self.slots)):
            self._open_slot(slot_id)

    async def _serve(self) -> None:
        """Raises what ends it."""
        watchers = [self._run_device(), self._watch_pulse(), *map(self._keep_slot_alive, range(len(self.slots)))]
        tasks = list(map(asyncio.create_task, watchers))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _run_device(self) -> None:
        await answer(self.device.run.remote(), GenerationError, DEVICE_DIED)

    async def _watch_loading(self, heartbeat: Heartbeat) -> None:
        """A load that advances may take any time, and so may the wait for a node."""
        settings = self._settings
        while settings.cluster.ray_address and not (heartbeat.has_started or heartbeat.is_stopped):
            if (await self._supervisor.driver.ask(lambda: placement_group_table(self.group)))["state"] == "CREATED":
                break
            await asyncio.sleep(PULSE_INTERVAL_S)
        timeout_s = settings.hardware.device_timeout_s and max(
            settings.hardware.device_timeout_s, MIN_LOADING_TIMEOUT_S
        )
        start_timeout_s = NODE_SETUP_TIMEOUT_S if settings.cluster.ray_address else 0
        await heartbeat.run(timeout_s, lambda: PULSE_INTERVAL_S, start_timeout_s=start_timeout_s)

    async def _watch_slot(self, heartbeat: Heartbeat) -> None:
        """A slot is blamed only while the device beside it answers. If both are silent, their node may be busy."""
        timeout_s = self._supervisor.actor_timeout_s

        def interval_s() -> float:
            slots = len(self._supervisor.replicas) * self._settings.batch.slots
            return max(min(PULSE_INTERVAL_S, timeout_s / 3), slots / MAX_PULSES_PER_S)

        await heartbeat.run(timeout_s, interval_s, lambda: self._is_loaded and self.channel.unanswered_pings <= 1)

    async def _watch_pulse(self) -> None:
        """It counts pings and not seconds, as this process may be the one that was stopped."""
        if timeout_s := self._settings.hardware.device_timeout_s:
            while self.channel.unanswered_pings <= timeout_s:
                await asyncio.sleep(1)
                self.channel.ping()
            raise GenerationError(f"the device is frozen: it has not answered for {timeout_s} s (--device-timeout)")

    async def _keep_slot_alive(self, slot_id: int) -> None:
        for incarnation in itertools.count():
            cause = await self._heartbeats[slot_id].end()
            self._supervisor.kill(self.slots[slot_id])
            begun_request_id = await answer(self.device.reap.remote(slot_id, incarnation), GenerationError, DEVICE_DIED)
            del self.open_slots[self._first_slot + slot_id]
            self._supervisor.lose_slot(self._first_slot + slot_id, begun_request_id, cause)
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
            self._supervisor.kill(self.slots[slot_id])
        raise GenerationError(f"{SLOT_START_ATTEMPTS} new actors in a row failed to start for a slot: {cause}")

    async def _start_slot(self, slot_id: int) -> None:
        opening, cause = self.slots[slot_id].open.remote(self.cache_info), f"the actor of slot {slot_id} did not start"
        await self._heartbeats[slot_id].answer(opening, StartupError, cause)

    def _open_slot(self, slot_id: int) -> None:
        slot = self.open_slots[self._first_slot + slot_id] = self.slots[slot_id]
        self.device.add_slot.remote(slot_id, slot)
        self._supervisor.add_slot(self._first_slot + slot_id, slot)

    def _new_slot(self, slot_id: int, incarnation: int) -> Any:
        slot = self._new_actor(SlotActor, slot_id, incarnation, self.device, self._settings.for_device())
        name = f"the actor of slot {self._first_slot + slot_id}"
        self._heartbeats[slot_id] = self._supervisor.watch(name, slot, self._watch_slot)
        return slot

    def _new_actor(self, actor_class: type, *arguments: object, **options: Any) -> Any:
        if self.group:
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self.group, 0)
        return self._supervisor.new_actor(actor_class, *arguments, **options)

    async def _started(self, call: Any) -> Any:
        assert self._loading
        return await self._loading.answer(call, StartupError, DEVICE_DIED)

    def _receive(self, news: EngineOutput | RequestFailure | ActionResult) -> None:
        if self._first_slot and isinstance(news, EngineOutput):
            news = news._replace(slot_id=self._first_slot + news.slot_id)
        self._supervisor.listener.receive(news, self.channel)
