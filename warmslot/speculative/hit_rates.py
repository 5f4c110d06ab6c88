"""How often a drafter's guesses have been right of late."""

FIRST_WEIGHT = 4
"""The rate that is assumed at first counts for this many guesses."""

MEMORY_GUESSES = 48


class HitRate:
    __slots__ = ("_weight", "value")

    def __init__(self, value: float) -> None:
        self.value = value
        self._weight = FIRST_WEIGHT

    def observe(self, is_hit: bool) -> None:
        self._weight = min(self._weight + 1, MEMORY_GUESSES)
        self.value += (is_hit - self.value) / self._weight

    def doubt(self) -> None:
        """It has seen no guess for a while, so the next ones count for more."""
        self._weight = min(self._weight, FIRST_WEIGHT)
