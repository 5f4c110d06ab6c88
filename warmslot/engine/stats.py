"""What a device reports of itself, for /metrics and the web page."""

from typing import NamedTuple

from warmslot.cache.checkpoints.store import Checkpoints
from warmslot.cache.paged.outline import Outline, outline
from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.overlap import StepOverlap
from warmslot.kernels.paging import PAGE_TOKENS


class EngineStats(NamedTuple):
    steps: int  # the steps since the device was started
    stepped_sequences: int  # the batch sizes of those steps, summed
    free_pages: int
    cached_pages: int  # the pages in the pool that no slot holds
    held_pages: int  # the pages that slots hold
    tiers: dict[str, tuple[int, int | None]]  # the bytes that each holds and may hold; None for no limit
    prefixes: Outline | None


def take_stats(
    cache: PageCache, checkpoints: Checkpoints | None, overlap: StepOverlap, namespace: bytes | None
) -> EngineStats:
    """With a namespace, the stats also outline that tenant's cached prefixes."""
    pool, page_bytes = cache.pool, cache.token_bytes * PAGE_TOKENS
    free, cached = pool.free_count + pool.held_count, cache.device_pages - cache.held_pages
    held = pool.size - free - cached
    tiers: dict[str, tuple[int, int | None]] = {"device": ((cached + held) * page_bytes, pool.size * page_bytes)}
    if cache.ram_limit_bytes != 0:
        tiers["ram"] = cache.ram_bytes, cache.ram_limit_bytes
    if checkpoints:
        tiers["checkpoints"] = checkpoints.ram_bytes, checkpoints.settings.ram_bytes
    prefixes = None if namespace is None else outline(cache.tree, namespace)
    return EngineStats(overlap.submitted_steps, overlap.stepped_sequences, free, cached, held, tiers, prefixes)
