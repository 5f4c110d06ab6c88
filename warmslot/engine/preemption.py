"""Admission and preemption: which sequences go on when the pool cannot hold all, and where their pages come from."""

from collections.abc import Sequence

from warmslot.cache.paged.region import Region, give_up_idle_page
from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.sequence import ActiveSequence
from warmslot.kernels.paging import pages_for


class StepInFlightError(Exception):
    """The pages that are needed come free when the step in flight has finished."""


class Admission:
    """Admits the sequences that can go on, oldest first, as long as all their tokens fit the pool together.

    The oldest always fits, so all finish. Younger ones may pass one that does not fit, since it preempts them as soon
    as that is enough. Pages change hands only as they are needed: first the cache's, then those of idle slots, of
    sequences whose receiver lags, and of the youngest. What a preempted sequence loses goes to the cache.
    """

    def __init__(self, cache: PageCache, seqs: Sequence[ActiveSequence], idle: Sequence[Region]) -> None:
        """`seqs` is oldest first, and `idle` least recently used first."""
        self._cache, self._seqs, self._idle = cache, seqs, idle
        ready = [seq for seq in seqs if seq.pending_tokens and not (seq.waits_for_receiver or seq.waits_for_mask)]
        pool = cache.pool
        spare_pages = pool.free_count + pool.held_count + cache.device_pages - cache.held_pages
        fits = sum(seq.region.missing_pages(seq.length) for seq in ready) <= spare_pages
        self.admitted = ready if fits else _oldest_that_fit(ready, pool.size)
        for seq in ready:
            seq.note_admission(fits or seq in self.admitted)

    def reserve(self, region: Region, length: int) -> None:
        """Reserves pages for an admitted sequence. It would rather wait for a page that is about to come free."""
        if missing := region.missing_pages(length):
            pool = self._cache.pool
            while pool.free_count + pool.held_count < missing:
                if not self._cache.evict():
                    self._take_page()
            if pool.free_count < missing:
                raise StepInFlightError
            region.reserve(length)

    def _take_page(self) -> None:
        if give_up_idle_page(self._idle):
            return
        waiting = [seq for seq in self._seqs if seq.region.pages and seq not in self.admitted]
        preempted = max(reversed(waiting), key=lambda seq: seq.waits_for_receiver)
        if preempted.region.is_in_flight:
            raise StepInFlightError
        preempted.give_up_page()


def _oldest_that_fit(ready: list[ActiveSequence], free_pages: int) -> list[ActiveSequence]:
    admitted: list[ActiveSequence] = []
    claimed: set[int] = set()
    for seq in ready:
        pages = pages_for(seq.length) - len(claimed.intersection(seq.region.pages))
        if pages <= free_pages:
            admitted.append(seq)
            claimed.update(seq.region.pages)
            free_pages -= pages
    return admitted
