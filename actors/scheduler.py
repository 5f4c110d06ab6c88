"""The actor that queues jobs and hands them to slots."""

import threading
import time

import ray
from ray.actor import ActorHandle

from warmslot.actors.ray_host.timers import slow_ray_timers
from warmslot.actors.supervision.liveness import Watched
from warmslot.cache.messages import IndexChanges
from warmslot.scheduler.messages import Release, Ticket, Work
from warmslot.scheduler.placement import Placement
from warmslot.scheduler.routing import Link
from warmslot.scheduler.scheduler import Scheduler
from warmslot.scheduler.status import SlotStatus


class SchedulerActor(Watched):
    """It waits for no other actor. A method that can start jobs answers with their placements."""

    def __init__(self, reign: int, slots: int, min_similarity: float) -> None:
        slow_ray_timers()
        self._reign = reign
        self._scheduler = Scheduler(slots, min_similarity)
        self._slots: dict[int, ActorHandle] = {}
        self._devices: dict[int, ActorHandle] = {}
        self._alarm_at_s: float | None = None

    def grow(self, replicas: int) -> None:
        self._scheduler.grow(replicas)

    def add_device(self, replica: int, device: ActorHandle, link: Link | None) -> None:
        self._devices[replica], self._scheduler.router.link = device, link

    def add_slot(self, slot_id: int, slot: ActorHandle) -> list[Placement]:
        self._slots[slot_id] = slot
        if self._reign:
            slot.follow.remote(self._reign)
        self._scheduler.add_slot(slot_id)
        return self._dispatch()

    def lose_slot(self, slot_id: int, begun_job_id: int | None) -> tuple[list[int], list[Placement]]:
        lost_id = self._scheduler.lose_slot(slot_id, begun_job_id)
        return [] if lost_id is None else [lost_id], self._dispatch()

    def lose_replica(self, replica: int) -> tuple[list[int], list[Placement]]:
        return self._scheduler.lose_replica(replica), self._dispatch()

    def submit(self, request: list[Work]) -> list[Placement]:
        self._scheduler.submit(request)
        return self._dispatch()

    def resubmit(self, tickets: list[Ticket]) -> list[Placement]:
        self._scheduler.resubmit(tickets)
        return self._dispatch()

    def release(self, releases: list[Release]) -> list[Placement]:
        for release in releases:
            slot_id = self._scheduler.release(release)
            if slot_id is not None:
                self._slots[slot_id].end.remote(release.job_id, release.keep_tokens)
        return self._dispatch()

    def update_index(self, changes: IndexChanges, replica: int) -> None:
        self._scheduler.update_index(changes, replica)

    def statuses(self) -> list[SlotStatus]:
        return self._scheduler.statuses()

    def queued_jobs(self) -> int:
        return self._scheduler.queued_jobs

    def ring(self) -> None:
        self._alarm_at_s = None
        self._dispatch()

    def _dispatch(self) -> list[Placement]:
        placed = self._scheduler.dispatch(now_s := time.monotonic())
        for placement, work in placed:
            donor = self._devices[work.donor.replica] if isinstance(work, Ticket) and work.donor else None
            self._slots[placement.slot_id].begin.remote(self._reign, work, donor)
        if (due_at_s := self._scheduler.due_at_s) and due_at_s < (self._alarm_at_s or float("inf")):
            self._alarm_at_s = due_at_s
            threading.Timer(due_at_s - now_s, ray.get_runtime_context().current_actor.ring.remote).start()
        return [placement for placement, _ in placed]
