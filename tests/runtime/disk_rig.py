"""A real runtime with a disk tier, whose slots' stores can be watched, held up and made to fail."""

import asyncio
import threading
from contextlib import asynccontextmanager

from tests.runtime.harness import SLOTS, Rig, drawn
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import chain, pack
from warmslot.settings import DiskSettings

BUDGET_MB = 64
BUFFER_PAGES = 3


class DiskRig(Rig):
    def __init__(self, model_folder, folder, **settings):
        disk = DiskSettings(str(folder), BUDGET_MB, 100, continued_interval_tokens=512, boundary_align_tokens=128)
        super().__init__(model_folder, disk=disk, slot_save_path=str(folder), batch_tokens=64, **settings)
        self.store = DiskStore(folder, BUDGET_MB << 20)

    async def start(self):
        def shrink_buffers(slot):  # so that a transfer takes several calls
            from warmslot.actors.transport import shared_buffer

            shared_buffer.BUFFER_BYTES = BUFFER_PAGES * slot._slot._cache_info.page_bytes

        await self.__aenter__()
        await asyncio.gather(*[slot.__ray_call__.remote(shrink_buffers) for slot in self.replica.slots])

    def keys(self, tokens):
        return list(chain(self.replica.cache_info.identity.namespace(b""), pack(tokens)))

    def stored_tokens(self, tokens):
        return self.store.find(self.replica.cache_info.identity.namespace(b""), pack(tokens)).tokens

    async def cached_tokens(self, tokens, **fields):
        outputs = await self.run(request := self.make_request(tokens, **fields))
        assert drawn(outputs) == self.cold(request)
        return outputs[-1].cached_tokens

    async def put_on_disk_alone(self, tokens):
        await self.run(self.make_request(tokens))
        await self.clear_memory()
        assert self.stored_tokens(tokens) == len(tokens)

    @asynccontextmanager
    async def intercepted(self, method, before=lambda count: None, slot_ids=range(SLOTS)):
        """Calls `before` ahead of that method of the slots' stores. Gives a function that counts the calls."""

        def install(slot):
            def intercept(*arguments, original):
                slot.counts[method] += 1
                answer = before(slot.counts[method])
                return original(*arguments) if answer is None else slot.gate.wait() if answer == "hang" else answer

            slot.counts, slot.gate = vars(slot).get("counts", {}) | {method: 0}, threading.Event()
            for worker in slot._workers:
                original = getattr(worker.store, method)
                setattr(worker.store, method, lambda *each, original=original: intercept(*each, original=original))

        def remove(slot):
            for worker in slot._workers:
                vars(worker.store).pop(method, None)
            slot.gate.set()

        async def on_slots(action):
            return await asyncio.gather(*[slot.__ray_call__.remote(action) for slot in slots], return_exceptions=True)

        async def count():
            return sum(await on_slots(lambda slot: slot.counts[method]))

        slots = [self.replica.slots[slot_id] for slot_id in slot_ids]
        await on_slots(install)
        try:
            yield count
        finally:
            if not self.runtime._closing:
                await on_slots(remove)
