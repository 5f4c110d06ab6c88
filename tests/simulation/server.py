"""One life of a server: the real engine, step loop, scheduler, slots and disk stores, wired as the actors wire them."""

from functools import partial

from tests.simulation.model import ROW_BYTES, VOCAB_SIZE, Device, require
from tests.simulation.transport import DeviceThread, Mailbox, Tasks, Worker
from warmslot.actors.transport.step_loop import StepLoop
from warmslot.cache.disk.store import DiskStore
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.engine.engine import CacheConfig, Engine
from warmslot.engine.messages import Lease, RequestFailure
from warmslot.engine.step_budget import StepBudget
from warmslot.requests import EngineOutput
from warmslot.scheduler.messages import QueueFullError
from warmslot.scheduler.scheduler import Scheduler
from warmslot.slot.slot import Slot
from warmslot.slot.transfers import KvCacheInfo


class SlotProcess:
    def __init__(self, server, slot_id, incarnation):
        setup, self.id, self.incarnation = server.setup, slot_id, incarnation
        self.from_scheduler, self.from_device = Mailbox("scheduler to slot"), Mailbox("device to slot")
        self.commands = Mailbox("slot to device")
        self.workers = [
            Worker(name, server.open_store(), setup, self.commands, server.device)
            for name in ("request worker", "save worker")
        ]
        tell = server.device.loop.tell
        self.slot = Slot(
            Lease(slot_id, incarnation, 0),
            server.cache_info,
            setup.disk,
            lambda command: self.commands.post(tell, command),
            *self.workers,
        )
        self.outgoing = [self.commands, *(worker.calls for worker in self.workers)]
        self.parts = [self.from_scheduler, self.from_device, *self.workers, *self.outgoing]

    def close(self):
        for worker in self.workers:
            worker.close()


class Server:
    def __init__(self, setup, identity, scripts, now_s, deliver, falsify):
        """`deliver` takes frames to the front end, and `falsify` may spoil a plan on its way to the slot."""
        limits = setup.limits
        state_cache_info = (setup.state_bytes, setup.checkpoints.per_sequence) if limits.states else ()
        self.setup, self.cache_info = setup, KvCacheInfo(identity, ROW_BYTES, limits.context_tokens, *state_cache_info)
        self._now_s, self._deliver, self._falsify = now_s, deliver, falsify
        self.runner = Device(setup, scripts)
        settings = CacheConfig(
            ROW_BYTES, setup.ram_bytes, identity, setup.keeps_idle_pages, setup.disk, setup.checkpoints
        )
        self.engine = Engine(self.runner, limits, VOCAB_SIZE, StepBudget(1000, 1), settings, draft=setup.draft)
        self.runner.engine = self.engine
        self.scheduler = Scheduler(limits.sequences, setup.similarity, bool(setup.disk.folder))
        self.scheduler.queue.max_requests = setup.max_queued
        self.to_scheduler, self.from_scheduler = Mailbox("front to scheduler"), Mailbox("scheduler to front")
        self.receipts, self.frames, self.index = Mailbox("receipts"), Mailbox("frames"), Mailbox("index")
        self.to_device, self.supervisor = Mailbox("front to device"), Tasks("supervisor")
        self.device = DeviceThread(self._emit)
        self.device.loop = StepLoop(self.engine, self.device)
        self.device.loop.tell(Command(DeviceCommands.report_to, partial(self.index.post, self.scheduler.update_index)))
        mailboxes = [self.to_scheduler, self.from_scheduler, self.receipts, self.frames, self.index, self.to_device]
        self.parts = [self.device, self.supervisor, *mailboxes]
        self.news, self.unplaced = [], {}  # for the audits
        self.slots, self._routes, self._frame = {}, {}, []
        for slot_id in range(limits.sequences):
            self._start_slot(slot_id, 0)

    def open_store(self):
        disk = self.setup.disk
        return DiskStore(disk.folder, self.setup.disk_bytes, self._now_s) if disk.folder else None

    def submit(self, request):
        self.to_scheduler.post(self._submit, request)

    def release(self, releases):
        self.to_scheduler.post(self._release, releases)

    def acknowledge(self, request_id, taken_tokens, held_tokens):
        self.receipts.post(lambda: self.device.receipts.append((request_id, taken_tokens, held_tokens)))

    def halt(self, request_ids):
        self.receipts.post(lambda: self.device.receipts.extend((request_id, None, 0) for request_id in request_ids))

    def kill_slot(self, slot_id, rng):
        """What it has sent may be lost, or arrive long after its successor has started."""
        process = self.slots.pop(slot_id)
        process.close()
        self.parts = [part for part in self.parts if part not in process.parts]
        if rng.random() < 0.5:
            self.parts += [mailbox for mailbox in process.outgoing if mailbox.messages]
        self.supervisor.tasks.append(self._replace_slot(process))

    def close(self):
        for process in self.slots.values():
            process.close()

    def _emit(self, news):
        self.news.append(news)
        if not (isinstance(news, EngineOutput) and self.frames.messages and len(self._frame) < 8):
            self._frame = []
            self.frames.post(self._deliver, self._frame)
        self._frame.append(news)

    def _start_slot(self, slot_id, incarnation):
        process = self.slots[slot_id] = SlotProcess(self, slot_id, incarnation)
        self.parts += process.parts
        push_save = partial(process.from_device.post, process.slot.save)
        self.to_device.post(self.device.loop.tell, Command(DeviceCommands.add_slot, slot_id, push_save))
        self.to_scheduler.post(self._add_slot, process)

    def _replace_slot(self, dead):
        reaped, buried = [], []
        reap = Command(DeviceCommands.reap, dead.id, dead.incarnation)
        self.to_device.post(lambda: reaped.append(self.device.loop.ask(reap)))
        yield lambda: reaped and reaped[0].done()

        def lose():
            del self._routes[dead.id]
            self.from_scheduler.post(buried.append, self.scheduler.lose_slot(dead.id, reaped[0].result()))
            self._dispatch()

        self.to_scheduler.post(lose)
        yield lambda: buried
        if buried[0] is not None:
            self._deliver([RequestFailure(buried[0], "its slot died")])
        yield None
        self._start_slot(dead.id, dead.incarnation + 1)

    def _add_slot(self, process):
        self._routes[process.id] = process
        self.scheduler.add_slot(process.id)
        self._dispatch()

    def _submit(self, request):
        try:
            self.scheduler.submit(request)
        except QueueFullError:
            self.from_scheduler.post(self._deliver, [RequestFailure(request[0].id, "the queue is full")])
            return
        self.unplaced[request[0].id] = request[0].slot_id
        self._dispatch()

    def _release(self, releases):
        for release in releases:
            self.unplaced.pop(release.request_id, None)
            if (slot_id := self.scheduler.release(release)) is not None:
                process = self._routes[slot_id]
                process.from_scheduler.post(process.slot.end, release)
        self._dispatch()

    def _dispatch(self):
        for placement, work in self.scheduler.dispatch():
            require(work.slot_id in (None, placement.slot_id), "pinned work gets its slot", placement)
            if work.id in self.unplaced:
                first = next(id for id, pin in self.unplaced.items() if pin in (None, placement.slot_id))
                require(first == work.id, "no request starves in the queue", first)
                del self.unplaced[work.id]
            process = self._routes[placement.slot_id]
            process.from_scheduler.post(process.slot.begin, self._falsify(work))
