"""Splits the time that a sequence spends on the device before its first token."""

from warmslot.requests import TIME_PARTS, TimePart


class PromptClock:
    """Every moment from its start counts for exactly one part, or is shared with the work of others."""

    def __init__(self, started_at: float, restoring_s: float) -> None:
        self._seconds = dict.fromkeys(TIME_PARTS, 0.0) | {"restoring": restoring_s}
        self._since, self._share = started_at, 1.0
        self._part: TimePart = "others"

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

    def stop(self, now: float) -> tuple[float, ...]:
        """Returns the milliseconds of each of TIME_PARTS."""
        self.switch(now, "others")
        return tuple(seconds * 1000 for seconds in self._seconds.values())
