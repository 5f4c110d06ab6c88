"""Hands queued work to idle slots, and records what each slot holds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from warmslot.cache.messages import IndexChanges
from warmslot.scheduler.messages import QueuedRequest, Release, SlotAction, SlotStatus, Work
from warmslot.scheduler.placement import IdleSlot, Placement, Reason, choose_slot, plan_reuse
from warmslot.scheduler.plan import FromReplica
from warmslot.scheduler.prefix_index import PrefixIndex
from warmslot.scheduler.queue import Queue
from warmslot.scheduler.routing import ReplicaView, Route, Router

MAX_RETRIES = 2
"""How often a request that a dead slot never began is placed again. It may be what kills slots, or its restore may."""

Placed = tuple[Placement, Work]


class _Waiter(NamedTuple):
    """A request that has left the queue, and waits for the replica that has its prefix."""

    queued: QueuedRequest
    home: ReplicaView
    until_s: float


class Scheduler:
    """Work is queued, then placed, until its front end releases it or its slot is lost. `dispatch` places it.

    A release frees the slot at once and says what the slot holds. So the next turn of a conversation, which comes
    behind it, finds that slot without anyone waiting for the device.

    Slots are numbered through all replicas, each of which has `slots` of them.
    """

    def __init__(self, slots: int, min_similarity: float, has_disk_tier: bool = False) -> None:
        self.replicas: list[ReplicaView] = []
        self.router = Router(slots)
        self._slots, self._min_similarity, self._has_disk_tier = slots, min_similarity, has_disk_tier
        self.queue = Queue(slots)
        self._waiters: dict[int, _Waiter] = {}  # by request id
        self._idle: set[int] = set()
        self._busy: dict[int, Work] = {}  # by slot id; a slot that is neither idle nor busy has no actor
        self._slot_ids: dict[int, int] = {}  # the slot of each piece of placed work, by the work's id
        self._idle_slots: list[IdleSlot] = []
        self._statuses: list[SlotStatus] = []
        self._releases = 0
        self.grow(1)

    @property
    def queued_requests(self) -> int:
        return len(self.queue) + len(self._waiters)

    @property
    def due_at_s(self) -> float | None:
        """The time at which to dispatch even if nothing has happened."""
        return min((waiter.until_s for waiter in self._waiters.values()), default=None)

    def statuses(self) -> list[SlotStatus]:
        busy, idle = self._busy, self._idle
        return [
            replace(status, is_processing=status.id in busy, is_ready=status.id in busy or status.id in idle)
            for status in self._statuses
        ]

    def grow(self, replicas: int) -> None:
        self.replicas += map(ReplicaView, range(len(self.replicas), replicas))
        for slot_id in range(len(self._idle_slots), replicas * self._slots):
            self._idle_slots.append(IdleSlot())
            self._statuses.append(SlotStatus(slot_id, False, 0))
        self.queue.slots = len(self._idle_slots)

    def update_index(self, changes: IndexChanges, replica: int = 0) -> None:
        self.grow(replica + 1)
        self.replicas[replica].index.update(changes)
        for slot_id in self._slots_of(replica):
            self._idle_slots[slot_id].note_evictions(changes)

    def add_slot(self, slot_id: int) -> None:
        self.grow(slot_id // self._slots + 1)
        self._idle.add(slot_id)
        self._replica_of(slot_id).idle.add(slot_id)

    def lose_slot(self, slot_id: int, begun_request_id: int | None) -> int | None:
        """Returns the id of the work that is lost too. A request that the device never began is queued again, first."""
        if (work := self._remove_slot(slot_id)) is None:
            return None
        if work.id == begun_request_id or isinstance(work, SlotAction) or work.dead_slots == MAX_RETRIES:
            return work.id
        self.queue.put_back(work._replace(dead_slots=work.dead_slots + 1))
        return None

    def lose_replica(self, replica: int) -> list[int]:
        """Returns the ids of the work that is lost too."""
        self.replicas[replica].index = PrefixIndex()
        return [work.id for work in map(self._remove_slot, self._slots_of(replica)) if work]

    def submit(self, submission: Sequence[Work]) -> None:
        self.queue.add(submission)

    def resubmit(self, queued_requests: Sequence[QueuedRequest]) -> None:
        """Queues requests that were accepted before. They go first, whatever the queue's limits."""
        for queued in reversed(queued_requests):
            self.queue.put_back(queued)

    def release(self, release: Release) -> int | None:
        """Returns the slot that held the work, if one did. Releasing unknown work changes nothing."""
        if (slot_id := self._slot_ids.get(release.request_id)) is None:
            self.queue.remove(release.request_id)
            self._end_wait(release.request_id)
            return None
        if isinstance(work := self._vacate(slot_id), QueuedRequest):
            self._keep(slot_id, work, release)
            self.router.learn(release)
        self.add_slot(slot_id)
        return slot_id

    def dispatch(self, now_s: float = 0.0) -> list[Placed]:
        placed: list[Placed] = []
        for queued, home, until_s in list(self._waiters.values()):
            if self._unwanted(home):
                self._end_wait(queued.id)
                placed.append(self._start_request(queued, *self._choose(queued, home), now_s))
            elif now_s >= until_s or not (home.busy or home.idle):
                self._end_wait(queued.id)
                self.queue.put_back(queued._replace(has_waited=True))
        while self._idle and (taken := self.queue.take(self._idle)):
            work, pin = taken
            if isinstance(work, SlotAction):
                assert pin is not None
                if work.empties(self._idle_slots[pin].tokens):
                    self._clear(pin)
                placed.append(self._occupy(Placement(work.id, pin, "pinned"), work))
            elif pin is not None:
                placed.append(self._start_request(work, pin, "pinned", now_s))
            else:
                placed += self._route(work, now_s)
        return placed

    def _route(self, queued: QueuedRequest, now_s: float) -> list[Placed]:
        route = self.router.choose(queued, self.replicas, now_s) if len(self.replicas) > 1 else Route(0)
        replica = self.replicas[route.replica]
        if route.wait_s:
            self._waiters[queued.id] = _Waiter(queued, replica, now_s + route.wait_s)
            replica.waiters += 1
            return []
        return [self._start_request(queued, *self._choose(queued, replica), now_s, route.source)]

    def _end_wait(self, request_id: int) -> None:
        if waiter := self._waiters.pop(request_id, None):
            waiter.home.waiters -= 1

    def _unwanted(self, replica: ReplicaView) -> list[int]:
        """Returns a replica's idle slots that no pinned work waits for."""
        return [slot_id for slot_id in replica.idle if not self.queue.is_waiting_for(slot_id)]

    def _choose(self, queued: QueuedRequest, replica: ReplicaView) -> tuple[int, Reason]:
        idle = {slot_id: self._idle_slots[slot_id] for slot_id in self._unwanted(replica) or replica.idle}
        return choose_slot(queued.prompt, idle, self._min_similarity, self._releases)

    def _start_request(
        self, queued: QueuedRequest, slot_id: int, reason: Reason, now_s: float, source: FromReplica | None = None
    ) -> Placed:
        request, replica = queued.request, self._replica_of(slot_id)
        plan = plan_reuse(queued, self._idle_slots[slot_id], replica.index, source, self._has_disk_tier)
        queued = queued._replace(plan=plan)
        tokens = plan.restore.tokens if isinstance(plan.restore, FromReplica) else plan.cached_tokens
        self._idle_slots[slot_id] = IdleSlot()
        self._statuses[slot_id] = SlotStatus(
            slot_id, True, tokens, request.id, request.sampling, request.max_tokens, tenant=request.tenant
        )
        if len(self.replicas) > 1:
            self.router.note_start(replica, slot_id, queued, now_s)
        return self._occupy(Placement(request.id, slot_id, reason, plan), queued)

    def _occupy(self, placement: Placement, work: Work) -> Placed:
        replica = self._replica_of(slot_id := placement.slot_id)
        self._idle.remove(slot_id)
        replica.idle.remove(slot_id)
        replica.busy += 1
        self._busy[slot_id], self._slot_ids[work.id] = work, slot_id
        return placement, work

    def _vacate(self, slot_id: int) -> Work | None:
        if work := self._busy.pop(slot_id, None):
            del self._slot_ids[work.id]
            self._replica_of(slot_id).busy -= 1
            self.router.note_end(self._replica_of(slot_id), slot_id)
        return work

    def _remove_slot(self, slot_id: int) -> Work | None:
        self._idle.discard(slot_id)
        self._replica_of(slot_id).idle.discard(slot_id)
        self._clear(slot_id)
        return self._vacate(slot_id)

    def _replica_of(self, slot_id: int) -> ReplicaView:
        return self.replicas[slot_id // self._slots]

    def _slots_of(self, replica: int) -> range:
        return range(replica * self._slots, (replica + 1) * self._slots)

    def _keep(self, slot_id: int, queued: QueuedRequest, release: Release) -> None:
        self._releases += 1
        if not (tokens := release.kept(queued.prompt)):
            self._clear(slot_id)
            return
        self._idle_slots[slot_id] = IdleSlot(tokens, release.is_shifted, self._releases)
        status = self._statuses[slot_id]
        self._statuses[slot_id] = replace(status, cached_tokens=len(tokens), decoded_tokens=len(release.reply))

    def _clear(self, slot_id: int) -> None:
        self.router.forget(self._replica_of(slot_id), slot_id)
        self._idle_slots[slot_id] = IdleSlot()
        self._statuses[slot_id] = SlotStatus(slot_id, False, 0)
