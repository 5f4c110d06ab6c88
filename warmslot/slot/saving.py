"""What a slot writes to the disk tier, in the background."""

import logging
from collections.abc import Sequence

from warmslot.cache.checkpoints.keys import CheckpointKey, parents_along
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import PageKey, chain
from warmslot.cache.messages import Save
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.slot.transfers import Export, KvCacheInfo, TransferWorker

logger = logging.getLogger("warmslot.slot")


async def write_save(worker: TransferWorker, cache_info: KvCacheInfo, save: Save) -> None:
    """A save that fails keeps the pages that it has written, and has no bearing on the next."""
    store, is_stored = worker.store, False
    assert store is not None
    try:
        is_stored = await _write_pages(store, cache_info.batch_pages(worker.buffer), save)
        if save.checkpoints:
            await _write_checkpoints(store, cache_info.checkpoints, save)
    except Exception as error:
        logger.warning("cannot save to the disk cache: %r", error)
    if not await Command(DeviceCommands.finish_save, save.id, is_stored):  # its slot was erased meanwhile
        store.forget(save.namespace, save.tokens)


async def record_hit(worker: TransferWorker, keys: Sequence[PageKey]) -> None:
    if worker.store is not None and keys:
        worker.store.touch(keys)


async def _write_pages(store: DiskStore, batch_pages: int, save: Save) -> bool:
    keys = list(chain(save.namespace, save.tokens))
    missing = store.missing(keys)
    for start in range(0, len(missing), batch_pages):
        pages = missing[start : start + batch_pages]
        blobs = await Export(DeviceCommands.export_pages, save.id, pages)
        written = all(store.write(keys[page], blob) for page, blob in zip(pages, blobs, strict=False))
        if not written or len(blobs) < len(pages):
            return False
    logger.debug("%s save: %d of %d pages were new", save.reason, len(missing), len(keys))
    return True


async def _write_checkpoints(store: DiskStore, limit: int, save: Save) -> None:
    """Writes the oldest first, so that on a full disk each takes room from earlier ones. A failure stops no other."""
    parents = parents_along(save.namespace, save.tokens)
    for position in save.checkpoints:
        key = CheckpointKey.within(parents, save.tokens, position)
        if store.needs_checkpoint(key) and (blobs := await Export(DeviceCommands.export_checkpoint, save.id, position)):
            store.write(key.key, *blobs, follows_page=position >= PAGE_TOKENS)
            store.prune_checkpoints(save.namespace, save.tokens, limit)
