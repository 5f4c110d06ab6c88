"""Who may go on when the pool cannot hold every job, and where their pages come from."""

from collections.abc import Sequence

from warmslot.cache.paged.region import Region, give_up_idle_page
from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.sequence import Run
from warmslot.kernels.paging import PAGE_TOKENS, pages_for


class StepInFlightError(Exception):
    """The pages that are needed come free when the step in flight has finished."""


class Seating:
    """Seats the runs that can go on, oldest first, as long as all their tokens fit the pool together.

    The oldest always fits, so all finish. Younger runs may pass one that does not fit, since it unseats them as soon as
    that is enough. Pages change hands only as they are needed: first the cache's, then those of idle slots, of runs
    whose receiver lags, and of the youngest runs. What a run loses goes to the cache, from where it comes back.
    """

    def __init__(self, cache: PageCache, runs: Sequence[Run], idle: Sequence[Region]) -> None:
        """`runs` is oldest first, and `idle` least recently used first."""
        self._cache, self._runs, self._idle = cache, runs, idle
        ready = [run for run in runs if run.pending_tokens and not (run.waits_for_receiver or run.waits_for_guide)]
        pool = cache.pool
        spare_pages = pool.free_count + pool.held_count + cache.device_pages - cache.held_pages
        fits = sum(run.region.missing_pages(run.length) for run in ready) <= spare_pages
        self.seated = ready if fits else _oldest_that_fit(ready, pool.size)
        for run in ready:
            run.note_seat(fits or run in self.seated)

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
        paused = [run for run in self._runs if run.region.pages and run not in self.seated]
        donor = max(reversed(paused), key=lambda run: run.waits_for_receiver)
        if donor.region.is_in_flight:
            raise StepInFlightError
        if donor.state and donor.region.length >= donor.region.exact_limit:
            # Computing an exact page again would spoil its shifted tail, so those are swapped out too.
            donor.region.exact_limit = min(donor.region.exact_limit, (len(donor.region.pages) - 1) * PAGE_TOKENS)
        donor.give_up_page()


def _oldest_that_fit(ready: list[Run], free_pages: int) -> list[Run]:
    seated: list[Run] = []
    claimed: set[int] = set()
    for run in ready:
        pages = pages_for(run.length) - len(claimed.intersection(run.region.pages))
        if pages <= free_pages:
            seated.append(run)
            claimed.update(run.region.pages)
            free_pages -= pages
    return seated
