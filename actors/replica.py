"""One device with its slots: starting them, watching them, and replacing what dies."""

import asyncio
import itertools
import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmslot.actors.calling import answer, remote, survives
from warmslot.actors.channel import FrontEnd
from warmslot.actors.device import DeviceActor, Loadout
from warmslot.actors.slot import SlotActor
from warmslot.errors import GenerationError, StartupError, WarmslotError
from warmslot.jobs import Output
from warmslot.scheduling.calls import CacheFacts
from warmslot.scheduling.messages import Done, Loss
from warmslot.scheduling.seats import Seat

if TYPE_CHECKING:
    from warmslot.actors.fleet import Fleet

logger = logging.getLogger("warmslot.runtime")

DEVICE_DIED = "the device actor died: it crashed or was killed, perhaps for lack of memory"
SLOT_START_ATTEMPTS = 3
ANSWER_TIMEOUT_S = 5
MAX_PAUSE_S = 60
"""Between starts that fail."""

SUSPECT_SHARE = 0.25
"""Of --device-timeout, the silence after which a device no longer counts as healthy."""


class Replica:
    """It keeps its number and its placement group for good. Ray moves the group when its node is lost."""

    facts: CacheFacts
    loadout: Loadout

    def __init__(self, fleet: "Fleet", number: int, seat: Seat | None = None, group: PlacementGroup | None = None):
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
        self._fleet, self._seat, self._settings = fleet, seat, fleet.settings
        self._first_slot = number * fleet.settings.slots
        self._is_admitted = False

    @property
    def is_healthy(self) -> bool:
        patience_s = self._settings.device_timeout_s * SUSPECT_SHARE
        return self.is_ready and not 0 < patience_s < self.channel.unanswered_pings - 1

    def named(self, message: str) -> str:
        if self._settings.is_lone:
            return message
        place = f" on node {self.node['NodeManagerAddress']} ({self.node['NodeID'][:8]})" if self.node else ""
        return f"replica {self.number}{place}: {message}"

    async def admit(self) -> None:
        """Makes the actors, and has the device size its engine unless that has been done for it."""
        fleet, seat = self._fleet, self._seat
        gpus = seat.size if seat and seat.kind == "GPU" else 0
        self.device = self._remote(DeviceActor, num_gpus=gpus).remote()  # first, so that it loads as the others start
        self.slots = [self._new_slot(slot_id, 0) for slot_id in range(self._settings.slots)]
        if self._settings.ray_address:
            self.node = await fleet.find_node(await self._started(self.device.node_id.remote()))
        self.is_placed, self.channel = True, FrontEnd(self._receive)
        invitation, withdraw = fleet.switchboard.invite(self.channel)
        try:
            await self._started(self.device.connect.remote(invitation, self._settings.verbose))
        finally:
            withdraw()
        if seat:
            loadout = await self._started(self.device.admit.remote(fleet.settings_on(self.node)))
            self.loadout = fleet.agreed(loadout, self.node)
        else:
            self.loadout = fleet.lone_loadout()
        self._is_admitted = True

    async def keep_alive(self) -> None:
        """Until the fleet is closing."""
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
            self.channel.close()
            if not self._fleet.lose_replica(self, was_ready):
                return
            await self.kill()
            await asyncio.sleep(min(2**self.failed_starts - 1, MAX_PAUSE_S))

    async def kill(self) -> None:
        actors, self._is_admitted = [self.device, *self.slots], False
        await self._fleet.driver.in_thread(lambda: [ray.kill(actor) for actor in actors])

    async def ask(self, method: str, *arguments: object) -> Any:
        """None from a device that does not answer."""
        with suppress(GenerationError, TimeoutError):
            if self.is_healthy:
                call = answer(getattr(self.device, method).remote(*arguments), GenerationError, DEVICE_DIED)
                return await asyncio.wait_for(call, ANSWER_TIMEOUT_S)
        return None

    async def drain(self) -> None:
        await answer(self.device.drain.remote(), GenerationError, DEVICE_DIED)

    async def _start(self) -> None:
        if not self._is_admitted:
            await self.admit()
        self.facts = await self._started(self.device.load.remote(self.loadout, self._fleet.vocabulary))
        self._fleet.require_alike(self)
        for slot_id, slot in enumerate(self.slots):
            await answer(slot.open.remote(self.facts), StartupError, f"the actor of slot {slot_id} did not start")
        self.is_ready, self.failed_starts, self.down_s = True, 0, 0
        self._fleet.add_replica(self)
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

    async def _watch_pulse(self) -> None:
        """It counts pings and not seconds, as this process may be the one that was stopped."""
        if timeout_s := self._settings.device_timeout_s:
            while self.channel.unanswered_pings <= timeout_s:
                await asyncio.sleep(1)
                self.channel.ping()
            raise GenerationError(f"the device is frozen: it has not answered for {timeout_s} s (--device-timeout)")

    async def _keep_slot_alive(self, slot_id: int) -> None:
        for incarnation in itertools.count():
            await survives(self.slots[slot_id].watch.remote())
            begun_job_id = await answer(self.device.reap.remote(slot_id, incarnation), GenerationError, DEVICE_DIED)
            del self.open_slots[self._first_slot + slot_id]
            self._fleet.lose_slot(self._first_slot + slot_id, begun_job_id)
            await self._revive_slot(slot_id, incarnation + 1)

    async def _revive_slot(self, slot_id: int, incarnation: int) -> None:
        for _ in range(SLOT_START_ATTEMPTS):
            slot = self.slots[slot_id] = self._new_slot(slot_id, incarnation)
            with suppress(StartupError):
                await self._started(slot.open.remote(self.facts))
                return self._open_slot(slot_id)
        raise GenerationError(f"the actor of slot {slot_id} died, and {SLOT_START_ATTEMPTS} new ones did not start")

    def _open_slot(self, slot_id: int) -> None:
        slot = self.open_slots[self._first_slot + slot_id] = self.slots[slot_id]
        self.device.add_slot.remote(slot_id, slot)
        self._fleet.add_slot(self._first_slot + slot_id, slot)

    def _new_slot(self, slot_id: int, incarnation: int) -> Any:
        return self._remote(SlotActor).remote(slot_id, incarnation, self.device, self._settings)

    def _remote(self, actor_class: type, **options: Any) -> Any:
        if self.group is None:
            return remote(actor_class)
        strategy = PlacementGroupSchedulingStrategy(self.group, placement_group_bundle_index=0)
        return remote(actor_class).options(scheduling_strategy=strategy, **options)

    async def _started(self, call: Any) -> Any:
        return await answer(call, StartupError, DEVICE_DIED)

    def _receive(self, news: Output | Loss | Done) -> None:
        if self._first_slot and isinstance(news, Output):
            news = news._replace(slot_id=self._first_slot + news.slot_id)
        self._fleet.listener.receive(news, self.channel)
