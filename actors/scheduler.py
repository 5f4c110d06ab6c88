"""The actor that queues jobs and hands them to slots."""

from ray.actor import ActorHandle

from warmslot.actors.lifeline import Watched
from warmslot.actors.timers import slow_ray_timers
from warmslot.cache.messages import IndexChanges
from warmslot.scheduling.messages import Release, Work
from warmslot.scheduling.placement import Placement
from warmslot.scheduling.scheduler import Scheduler
from warmslot.scheduling.status import SlotStatus


class SchedulerActor(Watched):
    """It waits for no other actor. A method that can start jobs answers with their placements."""

    def __init__(self, slots: int, min_similarity: float) -> None:
        slow_ray_timers()
        self._scheduler = Scheduler(slots, min_similarity)
        self._slots: dict[int, ActorHandle] = {}

    def add_slot(self, slot_id: int, slot: ActorHandle) -> list[Placement]:
        self._slots[slot_id] = slot
        self._scheduler.add_slot(slot_id)
        return self._dispatch()

    def lose_slot(self, slot_id: int, begun_job_id: int | None) -> tuple[int | None, list[Placement]]:
        del self._slots[slot_id]
        return self._scheduler.lose_slot(slot_id, begun_job_id), self._dispatch()

    def submit(self, request: list[Work]) -> list[Placement]:
        self._scheduler.submit(request)
        return self._dispatch()

    def release(self, releases: list[Release]) -> list[Placement]:
        for release in releases:
            slot_id = self._scheduler.release(release)
            if slot_id is not None:
                self._slots[slot_id].end.remote(release.job_id, release.keep_tokens)
        return self._dispatch()

    def update_index(self, changes: IndexChanges) -> None:
        self._scheduler.update_index(changes)

    def statuses(self) -> list[SlotStatus]:
        return self._scheduler.statuses()

    def _dispatch(self) -> list[Placement]:
        placed = self._scheduler.dispatch()
        for placement, work in placed:
            self._slots[placement.slot_id].begin.remote(work)
        return [placement for placement, _ in placed]
