"""Hands queued work to idle slots, and records what each slot holds."""

from collections.abc import Sequence
from dataclasses import replace

from warmslot.cache.messages import IndexChanges
from warmslot.cache.names import TOKEN_BYTES, pack
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.scheduling.index import PrefixIndex
from warmslot.scheduling.messages import Errand, Release, Ticket, Work
from warmslot.scheduling.placement import Holding, Placement, Reason, choose_slot, plan_reuse
from warmslot.scheduling.status import SlotStatus
from warmslot.scheduling.waiting import MAX_QUEUED_JOBS, MAX_QUEUED_TOKENS, Queue

MAX_RETRIES = 2
"""It may be the job itself, or its restore, that kills slots."""


class Scheduler:
    """Work is queued, then placed, until its front end releases it or its slot is lost. `dispatch` places it.

    A release frees the slot at once and says what the slot holds. So the next turn of a conversation, which comes
    behind it, finds that slot without anyone waiting for the device.
    """

    def __init__(
        self,
        slots: int,
        min_similarity: float,
        max_queued: int = MAX_QUEUED_JOBS,
        max_queued_tokens: int = MAX_QUEUED_TOKENS,
    ) -> None:
        self.index = PrefixIndex()
        self._min_similarity = min_similarity
        self._queue = Queue(slots, max_queued, max_queued_tokens)
        self._idle: set[int] = set()
        self._busy: dict[int, Work] = {}  # by slot id; a slot that is neither idle nor busy has no actor
        self._holdings = [Holding() for _ in range(slots)]
        self._statuses = [SlotStatus(slot_id, False, 0) for slot_id in range(slots)]
        self._releases = 0

    @property
    def queued_jobs(self) -> int:
        return len(self._queue)

    def statuses(self) -> list[SlotStatus]:
        return [replace(status, is_processing=status.id in self._busy) for status in self._statuses]

    def update_index(self, changes: IndexChanges) -> None:
        self.index.update(changes)
        for held in self._holdings:
            held.note_evictions(changes)

    def add_slot(self, slot_id: int) -> None:
        self._idle.add(slot_id)

    def lose_slot(self, slot_id: int, begun_job_id: int | None) -> int | None:
        """Answers with the work that is lost too. A job that the device never began is queued again, first."""
        self._idle.discard(slot_id)
        self._clear(slot_id)
        work = self._busy.pop(slot_id, None)
        if work is None:
            return None
        if work.id == begun_job_id or isinstance(work, Errand) or work.dead_slots == MAX_RETRIES:
            return work.id
        self._queue.put_back(work._replace(dead_slots=work.dead_slots + 1))
        return None

    def submit(self, request: Sequence[Work]) -> None:
        self._queue.add(request)

    def release(self, release: Release) -> int | None:
        """Answers with the slot that held the work, if one did. Releasing unknown work changes nothing."""
        for slot_id, work in self._busy.items():
            if work.id == release.job_id:
                del self._busy[slot_id]
                self._idle.add(slot_id)
                if isinstance(work, Ticket):
                    self._keep(slot_id, work, release)
                return slot_id
        self._queue.remove(release.job_id)
        return None

    def dispatch(self) -> list[tuple[Placement, Work]]:
        placed: list[tuple[Placement, Work]] = []
        while self._idle and (taken := self._queue.take(self._idle)):
            work, pin = taken
            if isinstance(work, Errand):
                assert pin is not None
                placement, work = Placement(work.id, pin, "pinned"), self._start_errand(work, pin)
            else:
                placement = self._start_job(work, *(self._choose(work) if pin is None else (pin, "pinned")))
            self._idle.remove(placement.slot_id)
            self._busy[placement.slot_id] = work
            placed.append((placement, work))
        return placed

    def _choose(self, ticket: Ticket) -> tuple[int, Reason]:
        unwanted = [slot_id for slot_id in self._idle if not self._queue.is_waiting_for(slot_id)]
        idle = {slot_id: self._holdings[slot_id] for slot_id in unwanted or self._idle}
        return choose_slot(ticket, idle, self._min_similarity, self._releases)

    def _start_job(self, ticket: Ticket, slot_id: int, reason: Reason) -> Placement:
        job = ticket.job
        tokens, source = plan_reuse(ticket, self._holdings[slot_id], self.index)
        self._holdings[slot_id] = Holding()
        self._statuses[slot_id] = SlotStatus(
            slot_id, True, tokens, job.id, job.sampling, job.max_tokens, tenant=job.tenant
        )
        return Placement(job.id, slot_id, reason, tokens, source)

    def _start_errand(self, errand: Errand, slot_id: int) -> Errand:
        """Another tenant's slot looks empty to it."""
        held = self._holdings[slot_id]
        is_own = held.tenant == errand.tenant
        if errand.action == "clear" or (errand.action == "erase" and is_own):
            self._clear(slot_id)
        return errand._replace(tokens=held.packed if is_own else b"", shift=held.shift)

    def _keep(self, slot_id: int, ticket: Ticket, release: Release) -> None:
        self._releases += 1
        packed = (ticket.prompt + pack(release.reply))[: release.keep_tokens * TOKEN_BYTES]
        if not packed:
            self._clear(slot_id)
            return
        names = ticket.names.first(release.keep_tokens // PAGE_TOKENS)
        held = Holding(ticket.job.tenant, packed, names, release.is_shifted, self._releases, ticket.job.context_shift)
        self._holdings[slot_id] = held
        self._statuses[slot_id] = replace(
            self._statuses[slot_id], cached_tokens=held.tokens, decoded_tokens=len(release.reply)
        )

    def _clear(self, slot_id: int) -> None:
        self._holdings[slot_id] = Holding()
        self._statuses[slot_id] = SlotStatus(slot_id, False, 0)
