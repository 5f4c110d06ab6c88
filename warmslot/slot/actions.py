"""Saving a slot to a file, and erasing it."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from warmslot.cache.disk.slot_files import write_slot_file
from warmslot.cache.hashes import TOKEN_BYTES, before_images
from warmslot.cache.messages import Save
from warmslot.engine.commands import DeviceCommands
from warmslot.engine.leases import Lease
from warmslot.engine.messages import ActionResult, RequestFailure
from warmslot.errors import GenerationError, InvalidRequestError, WarmslotError
from warmslot.kernels.paging import pages_for
from warmslot.scheduler.messages import SlotAction
from warmslot.slot.calls import Call, KvCacheInfo, Procedure, TransferWorker, call


def run_action(
    worker: TransferWorker,
    cache_info: KvCacheInfo,
    lease: Lease,
    slot_action: SlotAction,
    is_wanted: Callable[[], bool],
) -> Procedure:
    """A cancelled save leaves the old file as it was. An erase goes through, since the scheduler has counted on it."""
    news: ActionResult | RequestFailure = ActionResult(
        slot_action.id, len(slot_action.held_tokens(cache_info.context_tokens)) // TOKEN_BYTES
    )
    try:
        if slot_action.action == "save":
            news = yield from _save(worker, cache_info, lease, slot_action, is_wanted)
        elif slot_action.action == "clear":
            yield call(DeviceCommands.end, lease, 0)
        elif slot_action.tokens:
            yield call(DeviceCommands.erase, lease, slot_action.tenant, slot_action.tokens)
            if worker.store is not None:
                worker.store.forget(cache_info.identity.root(slot_action.tenant), slot_action.tokens)
    except WarmslotError as error:
        news = RequestFailure(slot_action.id, str(error), isinstance(error, InvalidRequestError))
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else repr(error)
        news = RequestFailure(slot_action.id, f"cannot {slot_action.action} slot {lease.slot_id}: {cause}")
    yield call(DeviceCommands.report, news)


def _save(
    worker: TransferWorker,
    cache_info: KvCacheInfo,
    lease: Lease,
    slot_action: SlotAction,
    is_wanted: Callable[[], bool],
) -> Generator[Call, Any, ActionResult]:
    def require_wanted() -> None:
        if not is_wanted():
            raise GenerationError("the save was cancelled")

    def blobs(save: Save) -> Iterator[memoryview]:
        pages = range(pages_for(len(save.tokens) // TOKEN_BYTES))
        batch_pages = cache_info.batch_pages(worker.buffer)
        for start in range(0, len(pages), batch_pages):
            batch = list(pages[start : start + batch_pages])
            yield from (exported := worker.ask(call(DeviceCommands.export, save.id, batch)))
            require_wanted()
            if len(exported) < len(batch):
                return

    def checkpoints(save: Save | None) -> Iterator[tuple[int, list[memoryview]]]:
        for position in save.checkpoints if save else ():
            if save and (parts := worker.ask(call(DeviceCommands.export_checkpoint, save.id, position))):
                yield position, parts
            require_wanted()

    assert slot_action.path
    require_wanted()
    # the longest prompt
    packed = slot_action.held_tokens(cache_info.context_tokens)[: (cache_info.context_tokens - 1) * TOKEN_BYTES]
    packed = before_images(packed)  # a restore could not compute their tokens
    save = (yield call(DeviceCommands.save_slot, lease, slot_action.tenant, packed)) if packed else None
    failure = None
    try:
        require_wanted()
        contents = blobs(save) if save else (), checkpoints(save) if cache_info.state_bytes else None
        size = write_slot_file(slot_action.path, cache_info.identity, packed, cache_info.token_bytes, *contents)
    except Exception as error:  # a `finally` that yields would break closing the generator
        failure = error
    if save:
        yield call(DeviceCommands.finish_save, save.id, False)  # not in the disk tier
    if failure:
        raise failure
    return ActionResult(slot_action.id, len(packed) // TOKEN_BYTES, size)
