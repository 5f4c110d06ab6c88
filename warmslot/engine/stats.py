"""What a device reports of itself, for /metrics and the web page."""

from typing import NamedTuple

from warmslot.cache.paged.outline import Outline


class EngineStats(NamedTuple):
    steps: int  # the steps since the device was started
    stepped_sequences: int  # the batch sizes of those steps, summed
    free_pages: int
    cached_pages: int  # the pages in the pool that no slot holds
    held_pages: int  # the pages that slots hold
    tiers: dict[str, tuple[int, int | None]]  # the bytes that each holds and may hold; None for no limit
    prefixes: Outline | None
