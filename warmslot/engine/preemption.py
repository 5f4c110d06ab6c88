"""Who may go on when the pool cannot hold every request, and where their pages come from."""

from collections.abc import Sequence

from warmslot.cache.paged.region import Region, give_up_idle_page
from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.sequence import ActiveSequence
from warmslot.kernels.paging import PAGE_TOKENS, pages_for


class StepInFlightError(Exception):
    """The pages that are needed come free when the step in flight has finished."""


class Admission:
    """Seats the runs that can go on, oldest first, as long as all their tokens fit the pool together.

    The oldest always fits, so all finish. Younger runs may pass one that does not fit, since it unseats them as soon as
    that is enough. Pages change hands only as they are needed: first the cache's, then those of idle slots, of runs
    whose receiver lags, and of the youngest runs. What a run loses goes to the cache, from where it comes back.
    """

    def __init__(self, cache: PageCache, seqs: Sequence[ActiveSequence], idle: Sequence[Region]) -> None:
        """`seqs` is oldest first, and `idle` least recently used first."""
        self._cache, self._seqs, self._idle = cache, seqs, idle
        ready = [seq for seq in seqs if seq.pending_tokens and not (seq.waits_for_receiver or seq.waits_for_mask)]
        pool = cache.pool
        spare_pages = pool.free_count + pool.held_count + cache.device_pages - cache.held_pages
        fits = sum(seq.region.missing_pages(seq.length) for seq in ready) <= spare_pages
        self.seated = ready if fits else _oldest_that_fit(ready, pool.size)
        for seq in ready:
            seq.note_seat(fits or seq in self.seated)

    def reserve(self, region: Region, length: int) -> None:
        """For a seated run. Waiting for a page that is about to come free beats taking another one."""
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
        paused = [seq for seq in self._seqs if seq.region.pages and seq not in self.seated]
        source_replica = max(reversed(paused), key=lambda seq: seq.waits_for_receiver)
        if source_replica.region.is_in_flight:
            raise StepInFlightError
        if source_replica.state and source_replica.region.length >= source_replica.region.exact_limit:
            # Computing an exact page again would spoil its shifted tail, so those are swapped out too.
            source_replica.region.exact_limit = min(
                source_replica.region.exact_limit, (len(source_replica.region.pages) - 1) * PAGE_TOKENS
            )
        source_replica.give_up_page()


def _oldest_that_fit(ready: list[ActiveSequence], free_pages: int) -> list[ActiveSequence]:
    seated: list[ActiveSequence] = []
    claimed: set[int] = set()
    for seq in ready:
        pages = pages_for(seq.length) - len(claimed.intersection(seq.region.pages))
        if pages <= free_pages:
            seated.append(seq)
            claimed.update(seq.region.pages)
            free_pages -= pages
    return seated
