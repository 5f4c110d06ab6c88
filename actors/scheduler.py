"""The actor that queues requests and hands them to slots."""

import threading
import time
from collections.abc import Sequence

import ray
from ray.actor import ActorHandle

from warmslot.actors.device import DeviceActor
from warmslot.actors.ray_host.timers import slow_ray_timers
from warmslot.actors.slot import SlotActor
from warmslot.actors.supervision.liveness import Watched
from warmslot.actors.transport.remote import remote_call
from warmslot.cache.messages import IndexChanges
from warmslot.scheduler.messages import QueuedRequest, Release, SlotStatus, Work
from warmslot.scheduler.placement import Placement
from warmslot.scheduler.plan import FromReplica
from warmslot.scheduler.routing import Link
from warmslot.scheduler.scheduler import Scheduler


class SchedulerActor(Watched):
    """The scheduler waits for no other actor. A method that can start requests returns their placements."""

    def __init__(self, scheduler_epoch: int, slots: int, min_similarity: float, has_disk_tier: bool) -> None:
        slow_ray_timers()
        self._scheduler_epoch = scheduler_epoch
        self._scheduler = Scheduler(slots, min_similarity, has_disk_tier)
        self._slots: dict[int, ActorHandle[SlotActor]] = {}
        self._devices: dict[int, ActorHandle[DeviceActor]] = {}
        self._alarm_at_s: float | None = None

    def grow(self, replicas: int) -> None:
        self._scheduler.grow(replicas)

    def add_device(self, replica: int, device: "ActorHandle[DeviceActor]", link: Link | None) -> None:
        self._devices[replica], self._scheduler.router.link = device, link

    def add_slot(self, slot_id: int, slot: "ActorHandle[SlotActor]") -> list[Placement]:
        self._slots[slot_id] = slot
        if self._scheduler_epoch:
            remote_call(slot, SlotActor.follow, self._scheduler_epoch)
        self._scheduler.add_slot(slot_id)
        return self._dispatch()

    def lose_slot(self, slot_id: int, begun_request_id: int | None) -> tuple[list[int], list[Placement]]:
        lost_id = self._scheduler.lose_slot(slot_id, begun_request_id)
        return [] if lost_id is None else [lost_id], self._dispatch()

    def lose_replica(self, replica: int) -> tuple[list[int], list[Placement]]:
        return self._scheduler.lose_replica(replica), self._dispatch()

    def submit(self, submission: Sequence[Work]) -> list[Placement]:
        self._scheduler.submit(submission)
        return self._dispatch()

    def resubmit(self, queued_requests: list[QueuedRequest]) -> list[Placement]:
        self._scheduler.resubmit(queued_requests)
        return self._dispatch()

    def release(self, releases: list[Release]) -> list[Placement]:
        for release in releases:
            if (slot_id := self._scheduler.release(release)) is not None:
                remote_call(self._slots[slot_id], SlotActor.end, release)
        return self._dispatch()

    def update_index(self, changes: IndexChanges, replica: int) -> None:
        self._scheduler.update_index(changes, replica)

    def statuses(self) -> list[SlotStatus]:
        return self._scheduler.statuses()

    def queued_requests(self) -> int:
        return self._scheduler.queued_requests

    def wake(self) -> None:
        """Places the requests whose wait for a replica is over."""
        self._alarm_at_s = None
        self._dispatch()

    def _dispatch(self) -> list[Placement]:
        placed = self._scheduler.dispatch(now_s := time.monotonic())
        for placement, work in placed:
            restore = placement.plan.restore
            source = self._devices[restore.replica] if isinstance(restore, FromReplica) else None
            remote_call(self._slots[placement.slot_id], SlotActor.begin, self._scheduler_epoch, work, source)
        if (due_at_s := self._scheduler.due_at_s) and due_at_s < (self._alarm_at_s or float("inf")):
            self._alarm_at_s = due_at_s
            this = ray.get_runtime_context().current_actor
            threading.Timer(due_at_s - now_s, lambda: remote_call(this, SchedulerActor.wake)).start()
        return [placement for placement, _ in placed]
