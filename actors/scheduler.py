"""The actor that queues requests and hands them to slots."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence

import ray
from ray.actor import ActorHandle

from warmslot.actors.device import DeviceActor
from warmslot.actors.ray_host.timers import slow_ray_timers
from warmslot.actors.slot import Assigned, SlotActor
from warmslot.actors.supervision.liveness import Watched
from warmslot.actors.transport.remote import remote_call
from warmslot.scheduler.messages import (
    IndexUpdate,
    QueueFullError,
    Release,
    Resubmission,
    SchedulerInput,
    SlotStatus,
    Submission,
)
from warmslot.scheduler.placement import Placement
from warmslot.scheduler.plan import FromReplica
from warmslot.scheduler.routing import Link
from warmslot.scheduler.scheduler import Scheduler


class SchedulerActor(Watched):
    """The scheduler waits for no other actor. A method that can start requests returns their placements."""

    def __init__(self, scheduler_epoch: int, slots: int, min_similarity: float, has_disk_tier: bool) -> None:
        slow_ray_timers()
        self._scheduler_epoch = scheduler_epoch
        self._unsent = defaultdict[int, list[Assigned | Release]](list)  # by slot id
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

    def take(
        self, batch: Sequence[SchedulerInput], is_logged: bool
    ) -> tuple[dict[int, QueueFullError], list[Placement]]:
        """Has the effect of one call for each input. Returns the refusals, by their places in the batch.

        It returns the placements only if they are logged.
        """
        scheduler, refusals, placements = self._scheduler, {}, []
        for index, each in enumerate(batch):
            match each:
                case IndexUpdate():
                    scheduler.update_index(each.changes, each.replica)
                    continue
                case Release():
                    if (slot_id := scheduler.release(each)) is not None:
                        self._unsent[slot_id].append(each)
                case Resubmission():
                    scheduler.resubmit(each.requests)
                case Submission():
                    try:
                        scheduler.submit(each.work)
                    except QueueFullError as error:
                        refusals[index] = error
            placements += self._place()
        self._send()
        return refusals, placements if is_logged else []

    def statuses(self) -> list[SlotStatus]:
        return self._scheduler.statuses()

    def queued_requests(self) -> int:
        return self._scheduler.queued_requests

    def wake(self) -> None:
        """Places the requests whose wait for a replica is over."""
        self._alarm_at_s = None
        self._dispatch()

    def _dispatch(self) -> list[Placement]:
        placements = self._place()
        self._send()
        return placements

    def _place(self) -> list[Placement]:
        placed = self._scheduler.dispatch(now_s := time.monotonic())
        for placement, work in placed:
            restore = placement.plan.restore
            source = self._devices[restore.replica] if isinstance(restore, FromReplica) else None
            self._unsent[placement.slot_id].append(Assigned(work, source))
        if (due_at_s := self._scheduler.due_at_s) and due_at_s < (self._alarm_at_s or float("inf")):
            self._alarm_at_s = due_at_s
            this = ray.get_runtime_context().current_actor
            threading.Timer(due_at_s - now_s, lambda: remote_call(this, SchedulerActor.wake)).start()
        return [placement for placement, _ in placed]

    def _send(self) -> None:
        """Gives each slot its part in one call, which may end one request and begin the next."""
        for slot_id, own in self._unsent.items():
            remote_call(self._slots[slot_id], SlotActor.take, self._scheduler_epoch, own)
        self._unsent.clear()
