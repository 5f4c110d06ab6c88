"""A real slot on a rig's engine, without Ray or threads."""

from contextlib import suppress

from warmslot.engine.commands import DeviceCommands
from warmslot.engine.messages import Lease
from warmslot.scheduler.messages import Release, make_queued_requests
from warmslot.slot.slot import Slot
from warmslot.slot.transfers import Export, KvCacheInfo, Sleep


class InlineSlot:
    """It is its slot's two transfer workers, which run each procedure at once, and another slot's source replica."""

    def __init__(self, rig, store=None, buffer_bytes=8 << 20, slot_id=0, incarnation=0):
        self.rig, self.store, self.buffer = rig, store, memoryview(bytearray(buffer_bytes))
        self.news, self.commands, self.saves = [], [], []  # what the device has reported, been sent, and handed out
        engine, context_tokens = rig.engine, rig.engine._limits.context_tokens
        self.device = DeviceCommands(engine, self.news.append)
        self.device.add_slot(slot_id, self.saves.append)
        state_info = (engine.prefixes.kv.largest_state_blob_bytes(context_tokens), 32) if engine.checkpoints else ()
        self.cache_info = KvCacheInfo(engine.identity, engine.cache.token_bytes, context_tokens, *state_info)
        self.slot = Slot(Lease(slot_id, incarnation, 0), self.cache_info, engine.saves.disk, self.ask, self, self)

    def ask(self, command):
        self.commands.append(command)
        answer = command.bind(self.device)()
        return [memoryview(blob) for blob in answer] if isinstance(command, Export) else answer

    def run(self, procedure):
        """The device takes a step whenever the procedure sleeps."""
        answer = None
        with suppress(StopIteration):
            while True:
                awaited = procedure.send(answer)
                answer = self.rig.step() if isinstance(awaited, Sleep) else self.ask(awaited)

    def queued(self, request):
        return make_queued_requests([request], self.cache_info.identity, bool(self.cache_info.state_bytes))[0]

    def finish(self, request):
        """Runs a request that has begun to its end, and returns its release."""
        self.rig.engine.acknowledge(request.id, 1 << 20)
        self.rig.settle()
        reply, is_shifted = self.rig.tokens(request), self.rig.outputs[request.id][-1].is_approximate
        self.slot.end(release := Release(request.id, len(request.prompt) + max(0, len(reply) - 1), reply, is_shifted))
        return release

    def serve(self, request, **fields):
        """Returns how many tokens it did not compute."""
        self.slot.begin(self.queued(request)._replace(**fields))
        self.finish(request)
        self.write_all()
        return self.rig.outputs[request.id][-1].cached_tokens

    def write_all(self):
        self.rig.engine.saves.hand_out()
        while self.saves:
            self.slot.save(self.saves.pop(0))
            self.rig.engine.saves.hand_out()
