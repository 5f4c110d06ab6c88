"""What a slot writes to the disk tier, behind its requests' backs."""

import logging
from collections.abc import Generator, Sequence
from typing import Any

from warmslot.cache.checkpoints.keys import CheckpointKey, parents_along
from warmslot.cache.hashes import PageKey, chain
from warmslot.cache.messages import Save
from warmslot.engine.commands import DeviceCommands
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.slot.calls import Call, KvCacheInfo, Procedure, TransferWorker, call

logger = logging.getLogger("warmslot.slot")


def write_save(worker: TransferWorker, cache_info: KvCacheInfo, save: Save) -> Procedure:
    """A save that fails keeps the pages that it has written, and has no bearing on the next."""
    is_stored = False
    try:
        is_stored = yield from _write_pages(worker, cache_info, save)
        if save.checkpoints:
            yield from _write_checkpoints(worker, cache_info, save)
    except Exception as error:
        logger.warning("cannot save to the disk cache: %r", error)
    is_wanted = yield call(DeviceCommands.finish_save, save.id, is_stored)
    if not is_wanted and worker.store is not None:  # its slot was erased meanwhile
        worker.store.forget(save.root, save.tokens)


def record_hit(worker: TransferWorker, keys: Sequence[PageKey]) -> Procedure:
    if worker.store is not None and keys:
        worker.store.touch(keys)
    yield from ()


def _write_pages(worker: TransferWorker, cache_info: KvCacheInfo, save: Save) -> Generator[Call, Any, bool]:
    store, keys = worker.store, list(chain(save.root, save.tokens))
    assert store is not None
    missing = store.missing(keys)
    batch_pages = cache_info.batch_pages(worker.buffer)
    for start in range(0, len(missing), batch_pages):
        pages = missing[start : start + batch_pages]
        blobs = yield call(DeviceCommands.export, save.id, pages)
        written = all(store.write(keys[page], blob) for page, blob in zip(pages, blobs, strict=False))
        if not written or len(blobs) < len(pages):
            return False
    logger.debug("%s save: %d of %d pages were new", save.reason, len(missing), len(keys))
    return True


def _write_checkpoints(worker: TransferWorker, cache_info: KvCacheInfo, save: Save) -> Generator[Call, Any, None]:
    """Oldest first, so that on a full disk each takes its room from earlier ones. One that fails stops no other."""
    store, parents = worker.store, parents_along(save.root, save.tokens)
    assert store is not None
    for place in (CheckpointKey.within(parents, save.tokens, position) for position in save.checkpoints):
        if store.needs_checkpoint(place) and (
            blobs := (yield call(DeviceCommands.export_checkpoint, save.id, place.position))
        ):
            store.write(place.key, *blobs, follows_page=place.position >= PAGE_TOKENS)
            store.prune_checkpoints(save.root, save.tokens, cache_info.checkpoints)
