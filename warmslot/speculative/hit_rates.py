"""Tracks how often a drafter's recent guesses have been right."""

FIRST_WEIGHT = 4
"""The rate that is assumed at first counts for this many guesses."""

MEMORY_GUESSES = 48


class HitRate:
    """A moving average of hits, over about the last MEMORY_GUESSES guesses."""

    __slots__ = ("_weight", "value")

    def __init__(self, value: float) -> None:
        self.value = value
        self._weight = FIRST_WEIGHT

    def observe(self, is_hit: bool) -> None:
        self._weight = min(self._weight + 1, MEMORY_GUESSES)
        self.value += (is_hit - self.value) / self._weight

    def doubt(self) -> None:
        """Makes the next guesses count for more. It is called when there has been no guess for a while."""
        self._weight = min(self._weight, FIRST_WEIGHT)
