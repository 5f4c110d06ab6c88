"""The driver's queue of the requests that may have crashed a model's worker, whichever front ends they came from."""

from collections.abc import Callable, Iterable, Sequence

from warmslot.scheduler.messages import QueuedRequest


class Quarantine:
    """Resubmits one attempt at a time, which finds the request at fault."""

    def __init__(self, resubmit: Callable[[list[QueuedRequest]], None]) -> None:
        self._resubmit = resubmit
        self._attempts: dict[int, QueuedRequest] = {}  # by id; the first runs, and the rest wait

    def enter(self, queued_requests: Iterable[QueuedRequest]) -> None:
        running = self._running
        self._attempts.update((queued.id, queued) for queued in queued_requests)
        self._start_successor(running)

    def leave(self, attempt_ids: Iterable[int]) -> None:
        """Ignores the ids that it does not have."""
        if (running := self._running) is not None:
            for attempt_id in attempt_ids:
                self._attempts.pop(attempt_id, None)
            self._start_successor(running)

    def lose(self, attempt_ids: Sequence[int] | None) -> bool:
        """Forgets these attempts, or with None all. Returns whether the one that was running is among them."""
        running = self._running
        self.leave(list(self._attempts) if attempt_ids is None else attempt_ids)
        return self._running != running

    @property
    def _running(self) -> int | None:
        return next(iter(self._attempts), None)

    def _start_successor(self, earlier: int | None) -> None:
        if (running := self._running) is not None and running != earlier:
            self._resubmit([self._attempts[running]])
