"""Splits the time that a sequence spends in its slot and on the device before its first token."""

from collections.abc import Sequence

from warmslot.requests import TIME_PARTS, TimePart


class PromptClock:
    """Every moment from its start counts for exactly one part, or is shared with the work of others."""

    def __init__(self, started_at: float, part: TimePart, earlier_ms: Sequence[float] = ()) -> None:
        """`earlier_ms` is a reading of the clock that this one follows."""
        self._seconds = dict.fromkeys(TIME_PARTS, 0.0)
        self._seconds.update((name, ms / 1000) for name, ms in zip(TIME_PARTS, earlier_ms, strict=False))
        self._since, self._part, self._share = started_at, part, 1.0

    def switch(self, now: float, part: TimePart, share: float = 1.0) -> None:
        """Counts that share of the time from now on for `part`, and the rest for the work of others."""
        elapsed_s = now - self._since
        self._seconds[self._part] += elapsed_s * self._share
        self._seconds["others"] += elapsed_s * (1 - self._share)
        self._since, self._part, self._share = now, part, share

    def move(self, seconds: float, part: TimePart) -> None:
        """Counts some of the time since the last switch for another part."""
        self._seconds[part] += seconds
        self._since += seconds

    def read(self, now: float) -> tuple[float, ...]:
        """Returns the milliseconds of each of TIME_PARTS."""
        self.switch(now, self._part, self._share)
        return tuple(seconds * 1000 for seconds in self._seconds.values())
