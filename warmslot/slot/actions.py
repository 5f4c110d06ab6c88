"""The slot actions: saving a slot to a file, erasing it, and clearing it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warmslot.cache.disk.slot_files import write_slot_file
from warmslot.cache.hashes import TOKEN_BYTES, HashedTokens, before_images
from warmslot.cache.messages import Save
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.engine.messages import ActionResult, Lease, RequestFailure
from warmslot.errors import GenerationError, InvalidRequestError, WarmslotError
from warmslot.kernels.paging import pages_for
from warmslot.scheduler.messages import SlotAction
from warmslot.slot.transfers import Export, KvCacheInfo, TransferWorker


@dataclass
class ActionRunner:
    """A cancelled save leaves the old file as it was. An erase goes through, since the scheduler has counted on it."""

    worker: TransferWorker
    cache_info: KvCacheInfo
    lease: Lease
    action: SlotAction
    is_wanted: Callable[[], bool]

    async def run(self, sequence: HashedTokens, region_tokens: bytes) -> None:
        """`region_tokens` is the sequence without what context shifts have dropped, as the action's tenant sees it."""
        action = self.action
        news: ActionResult | RequestFailure = ActionResult(action.id, len(region_tokens) // TOKEN_BYTES)
        try:
            if action.kind == "save":
                news = await self._save(region_tokens, sequence.adapters)
            elif action.kind == "clear":
                await Command(DeviceCommands.end, self.lease, 0)
            elif region_tokens:
                await Command(DeviceCommands.erase, self.lease, action.namespace, sequence.packed)
                if self.worker.store is not None:
                    self.worker.store.forget(action.namespace, sequence.packed)
        except WarmslotError as error:
            news = RequestFailure(action.id, str(error), isinstance(error, InvalidRequestError))
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            news = RequestFailure(action.id, f"cannot {action.kind} slot {self.lease.slot_id}: {cause}")
        await Command(DeviceCommands.report, news)

    async def _save(self, packed: bytes, adapters: bytes) -> ActionResult:
        info, action = self.cache_info, self.action
        assert action.path
        self._require_wanted()
        # A restore reads the tokens as a prompt, which must be shorter than the context and cannot compute an image.
        packed = before_images(packed[: (info.context_tokens - 1) * TOKEN_BYTES])
        save = await Command(DeviceCommands.save_slot, self.lease, action.namespace, packed) if packed else None
        failure = None
        try:
            self._require_wanted()
            contents = self._pages(save) if save else (), self._checkpoints(save) if save and info.state_bytes else ()
            size = write_slot_file(action.path, info.identity.under(adapters), packed, info.token_bytes, *contents)
        except Exception as error:  # a `finally` that awaits would break closing the coroutine
            failure = error
        if save:
            await Command(DeviceCommands.finish_save, save.id, False)  # its pages are not in the disk tier
        if failure:
            raise failure
        return ActionResult(action.id, len(packed) // TOKEN_BYTES, size)

    def _pages(self, save: Save) -> Iterator[bytes | memoryview]:
        pages = range(pages_for(len(save.tokens) // TOKEN_BYTES))
        batch_pages = self.cache_info.batch_pages(self.worker.buffer)
        for start in range(0, len(pages), batch_pages):
            batch = pages[start : start + batch_pages]
            yield from (blobs := self.worker.ask(Export(DeviceCommands.export_pages, save.id, batch)))
            self._require_wanted()
            if len(blobs) < len(batch):
                return

    def _checkpoints(self, save: Save) -> Iterator[tuple[int, list[bytes | memoryview]]]:
        for position in save.checkpoints:
            if parts := self.worker.ask(Export(DeviceCommands.export_checkpoint, save.id, position)):
                yield position, list(parts)
            self._require_wanted()

    def _require_wanted(self) -> None:
        if not self.is_wanted():
            raise GenerationError("the save was cancelled")
