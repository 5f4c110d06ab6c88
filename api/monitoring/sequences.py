"""A front end's access to the sequences by which misses are explained."""

from collections.abc import Sequence
from datetime import date

from warmslot.cache.misses import ClosestSequence, Outcome, RecentSequences


class Sequences:
    """Holds them in this process. Its questions are coroutines, since one of several front ends must ask the driver."""

    def __init__(self) -> None:
        self._recent = RecentSequences()

    async def closest(self, scope: bytes, prompts: Sequence[bytes]) -> list[ClosestSequence]:
        return [self._recent.closest(scope, packed) for packed in prompts]

    async def days_to_try(self, earlier: ClosestSequence, today: date) -> list[date]:
        return self._recent.days_to_try(earlier, today)

    def add(self, scope: bytes, packed: bytes, outcome: Outcome) -> None:
        self._recent.add(scope, packed, outcome)
