"""What a slot writes to the disk tier, behind its requests' backs."""

import logging
from collections.abc import Generator, Sequence
from typing import Any

from warmslot.cache.checkpoints.keys import Place, parents_along
from warmslot.cache.hashes import PageKey, chain
from warmslot.cache.messages import Save
from warmslot.engine.commands import Desk
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.slot.calls import CacheFacts, Call, Lane, Procedure, call

logger = logging.getLogger("warmslot.slot")


def write_save(lane: Lane, facts: CacheFacts, save: Save) -> Procedure:
    """A save that fails keeps the pages that it has written, and has no bearing on the next."""
    is_stored = False
    try:
        is_stored = yield from _write_pages(lane, facts, save)
        if save.checkpoints:
            yield from _write_checkpoints(lane, facts, save)
    except Exception as error:
        logger.warning("cannot save to the disk cache: %r", error)
    is_wanted = yield call(Desk.finish_save, save.id, is_stored)
    if not is_wanted and lane.store is not None:  # its slot was erased meanwhile
        lane.store.forget(save.root, save.tokens)


def record_hit(lane: Lane, keys: Sequence[PageKey]) -> Procedure:
    if lane.store is not None and keys:
        lane.store.touch(keys)
    yield from ()


def _write_pages(lane: Lane, facts: CacheFacts, save: Save) -> Generator[Call, Any, bool]:
    store, keys = lane.store, list(chain(save.root, save.tokens))
    assert store is not None
    missing = store.missing(keys)
    batch_pages = facts.batch_pages(lane.buffer)
    for start in range(0, len(missing), batch_pages):
        pages = missing[start : start + batch_pages]
        images = yield call(Desk.export, save.id, pages)
        written = all(store.write(keys[page], image) for page, image in zip(pages, images, strict=False))
        if not written or len(images) < len(pages):
            return False
    logger.debug("%s save: %d of %d pages were new", save.reason, len(missing), len(keys))
    return True


def _write_checkpoints(lane: Lane, facts: CacheFacts, save: Save) -> Generator[Call, Any, None]:
    """Oldest first, so that on a full disk each takes its room from earlier ones. One that fails stops no other."""
    store, parents = lane.store, parents_along(save.root, save.tokens)
    assert store is not None
    for place in (Place.within(parents, save.tokens, position) for position in save.checkpoints):
        if store.lacks(place) and (images := (yield call(Desk.export_checkpoint, save.id, place.position))):
            store.write(place.key, *images, follows_page=place.position >= PAGE_TOKENS)
            store.thin(save.root, save.tokens, facts.checkpoints)
