"""The queue, and the record of what each slot holds."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from warmslot.scheduling.messages import Release, Ticket, token_array
from warmslot.scheduling.placement import Placement, Reason, choose_slot, reusable_tokens
from warmslot.scheduling.status import QueueFullError, SlotStatus

MAX_QUEUED_JOBS = 8192


class Scheduler:
    """A job is queued, then placed, until its front end releases it or its slot is lost. `dispatch` places jobs.

    A release frees the slot at once and says what stays cached. So the next turn of a conversation, which comes behind
    it, finds that slot without anyone waiting for the device.
    """

    def __init__(self, slots: int, min_similarity: float, max_queued: int = MAX_QUEUED_JOBS) -> None:
        self._min_similarity = min_similarity
        self._max_queued = max_queued
        self._shared_queue: OrderedDict[int, Ticket] = OrderedDict()
        self._pinned_queues: list[OrderedDict[int, Ticket]] = [OrderedDict() for _ in range(slots)]
        self._idle: dict[int, Sequence[int]] = {}  # cached tokens by slot id, least recently used first
        self._busy: dict[int, Ticket] = {}  # by slot id; a slot that is neither idle nor busy has no actor
        self._statuses = [_cleared(slot_id) for slot_id in range(slots)]

    @property
    def queued_jobs(self) -> int:
        return sum(map(len, self._queues()))

    def statuses(self) -> list[SlotStatus]:
        return list(self._statuses)

    def add_slot(self, slot_id: int) -> None:
        self._idle[slot_id] = token_array()

    def lose_slot(self, slot_id: int, begun_job_id: int | None) -> int | None:
        """Answers with the job that is lost too. One that the device never began returns to the head of its queue."""
        self._idle.pop(slot_id, None)
        self._statuses[slot_id] = _cleared(slot_id)
        ticket = self._busy.pop(slot_id, None)
        if ticket is None:
            return None
        if ticket.job.id == begun_job_id:
            return begun_job_id
        queue = self._queue_for(ticket)
        queue[ticket.job.id] = ticket
        queue.move_to_end(ticket.job.id, last=False)
        return None

    def submit(self, tickets: Sequence[Ticket]) -> None:
        if self.queued_jobs + len(tickets) > self._max_queued:
            raise QueueFullError(
                f"the queue is full: {self.queued_jobs} jobs wait, the request adds {len(tickets)},"
                f" and the limit is {self._max_queued}"
            )
        for ticket in tickets:
            self._queue_for(ticket)[ticket.job.id] = ticket

    def release(self, release: Release) -> int | None:
        """Answers with the slot that held the job, if one did. Releasing an unknown job changes nothing."""
        for slot_id, ticket in self._busy.items():
            if ticket.job.id == release.job_id:
                self._vacate(slot_id, release)
                return slot_id
        for queue in self._queues():
            queue.pop(release.job_id, None)
        return None

    def dispatch(self) -> list[tuple[Placement, Ticket]]:
        """Fills the idle slots: each first takes a job pinned to it, and the rest take the oldest unpinned ones."""
        placed = []
        for slot_id in list(self._idle):
            if queue := self._pinned_queues[slot_id]:
                placed.append(self._occupy(queue.popitem(last=False)[1], slot_id, "pinned"))
        while self._idle and self._shared_queue:
            _, ticket = self._shared_queue.popitem(last=False)
            placed.append(self._occupy(ticket, *choose_slot(ticket.prompt, self._idle, self._min_similarity)))
        return placed

    def _occupy(self, ticket: Ticket, slot_id: int, reason: Reason) -> tuple[Placement, Ticket]:
        job, cached = ticket.job, self._idle.pop(slot_id)
        reused_tokens = reusable_tokens(ticket.prompt, cached) if job.cache_prompt else 0
        self._busy[slot_id] = ticket
        self._statuses[slot_id] = SlotStatus(slot_id, True, reused_tokens, job.id, job.sampling, job.max_tokens)
        return Placement(job.id, slot_id, reused_tokens, reason), ticket

    def _vacate(self, slot_id: int, release: Release) -> None:
        cached = (self._busy.pop(slot_id).prompt + token_array(release.reply))[: release.keep_tokens]
        self._idle[slot_id] = cached
        finished = replace(
            self._statuses[slot_id], is_processing=False, cached_tokens=len(cached), decoded_tokens=len(release.reply)
        )
        self._statuses[slot_id] = finished if cached else _cleared(slot_id)

    def _queue_for(self, ticket: Ticket) -> OrderedDict[int, Ticket]:
        pin = ticket.job.slot_id
        return self._shared_queue if pin is None else self._pinned_queues[pin % len(self._pinned_queues)]

    def _queues(self) -> list[OrderedDict[int, Ticket]]:
        return [self._shared_queue, *self._pinned_queues]


def _cleared(slot_id: int) -> SlotStatus:
    return SlotStatus(slot_id, is_processing=False, cached_tokens=0)
