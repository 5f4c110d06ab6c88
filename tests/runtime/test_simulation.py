"""The scheduler, the slots and the engine under random traffic, with late messages, cancellations and deaths."""

import random
from collections import Counter, deque
from contextlib import suppress
from functools import partial

import pytest

from warmslot.engine.engine import Engine
from warmslot.engine.leases import StaleLeaseError
from warmslot.engine.pacing import Pacer
from warmslot.jobs import Job, Sampling
from warmslot.kernels.draws import Drawn
from warmslot.kernels.interface import BlockingProgram, Capacity
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.scheduling.messages import Release, issue_tickets
from warmslot.scheduling.scheduler import Scheduler
from warmslot.scheduling.slot import Slot

SLOTS, VOCAB_SIZE = 3, 1000
CAPACITY = Capacity(batch_tokens=16, sequences=SLOTS, context_tokens=256, pages=6)


def next_token(tokens):
    return hash(tuple(tokens)) % VOCAB_SIZE


class PagedHash(BlockingProgram):
    """A model whose KV is its tokens, so a wrong or overwritten page changes the reply."""

    read = write = close = None

    def __init__(self):
        self.cells = {}

    def compute(self, batch):
        drawn = []
        for tokens, position, pages, draw in batch:
            cells = [(pages[i // PAGE_TOKENS], i % PAGE_TOKENS) for i in range(position + len(tokens))]
            self.cells.update(zip(cells[position:], tokens, strict=True))
            if draw:
                drawn.append(Drawn(next_token([self.cells[cell] for cell in cells])))
        return drawn


class World:
    """Calls from one actor to another keep their order, except those to the device, which arrive in any."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.scheduler = Scheduler(SLOTS, 0.1)
        self.engine = Engine(PagedHash(), CAPACITY, VOCAB_SIZE, Pacer(1, 0))
        self.incarnations = [0] * SLOTS
        self.slots = [Slot(slot_id, 0) for slot_id in range(SLOTS)]
        self.to_scheduler = deque(partial(self.scheduler.add_slot, slot_id) for slot_id in range(SLOTS))
        self.to_slots = [deque() for _ in range(SLOTS)]
        self.to_device, self.to_reader = [], deque()
        self.last_begun = {}
        self.jobs, self.replies, self.endings = [], {}, Counter()
        self.conversations = [[1]]
        self.reused_tokens = 0

    def submit(self):
        prompt = self.random.choice(self.conversations)[:150]
        prompt += self.random.choices(range(VOCAB_SIZE), k=self.random.randrange(40))
        pin = self.random.choice([None, None, None, self.random.randrange(SLOTS)])
        job = Job(len(self.jobs), prompt, Sampling(seed=0), self.random.randint(1, 12), slot_id=pin)
        self.jobs.append(job)
        self.replies[job.id] = []
        self.to_scheduler.append(partial(self.scheduler.submit, issue_tickets([job])))

    def cancel(self):
        if self.replies:
            self.end(self.random.choice(list(self.replies)), "cancelled")

    def kill_slot(self):
        slot_id = self.random.randrange(SLOTS)
        if self.slots[slot_id]:
            self.slots[slot_id] = None
            self.to_device.append(partial(self.reap, slot_id))

    def run_scheduler(self):
        if self.to_scheduler:
            self.to_scheduler.popleft()()
            for placement, ticket in self.scheduler.dispatch():
                assert ticket.job.slot_id in (None, placement.slot_id)
                self.to_slots[placement.slot_id].append(partial(self.slot_begins, ticket, placement.reused_tokens))

    def run_slots(self):
        for slot, calls in zip(self.slots, self.to_slots, strict=True):
            if slot and calls and self.random.random() < 0.5:
                calls.popleft()(slot)

    def run_device(self):
        while self.to_device and self.random.random() < 0.5:
            with suppress(StaleLeaseError):
                self.to_device.pop(self.random.randrange(len(self.to_device)))()
        self.to_reader += self.engine.step()

    def read(self):
        while self.to_reader and self.random.random() < 0.8:
            output = self.to_reader.popleft()
            if output.job_id not in self.replies or output.token is None:
                continue
            reply = self.replies[output.job_id]
            assert output.token == next_token(self.jobs[output.job_id].prompt + reply)
            reply.append(output.token)
            if output.finish or self.random.random() < 0.05:
                self.reused_tokens += output.cached_tokens
                self.end(output.job_id, "finished" if output.finish else "stopped")

    def end(self, job_id, how):
        tokens = self.jobs[job_id].prompt + self.replies[job_id]
        reply = self.replies.pop(job_id)
        self.endings[how] += 1
        self.to_device.append(partial(self.engine.halt, job_id))
        if how in ("finished", "stopped"):
            self.conversations = [*self.conversations[-3:], tokens]
            self.to_scheduler.append(partial(self.release, Release(job_id, len(tokens) - 1, reply)))
        else:
            self.to_scheduler.append(partial(self.release, Release(job_id)))

    def release(self, release):
        if (slot_id := self.scheduler.release(release)) is not None:
            self.to_slots[slot_id].append(partial(self.slot_ends, release))

    def slot_begins(self, ticket, keep_tokens, slot):
        self.to_device.append(partial(self.device_begins, slot.begin(ticket.job.id), ticket.unpack(), keep_tokens))

    def slot_ends(self, release, slot):
        self.to_device.append(partial(self.engine.end, slot.end(release.job_id), release.keep_tokens))

    def device_begins(self, lease, job, keep_tokens):
        self.engine.begin(lease, job, keep_tokens)
        self.last_begun[lease.slot_id] = job.id

    def reap(self, slot_id):
        self.engine.reap(slot_id, self.incarnations[slot_id])
        self.to_scheduler.append(partial(self.lose_slot, slot_id, self.last_begun.pop(slot_id, None)))

    def lose_slot(self, slot_id, begun_job_id):
        if (job_id := self.scheduler.lose_slot(slot_id, begun_job_id)) in self.replies:
            self.end(job_id, "lost")
        self.to_scheduler.append(partial(self.revive, slot_id))

    def revive(self, slot_id):
        self.incarnations[slot_id] += 1
        self.slots[slot_id] = Slot(slot_id, self.incarnations[slot_id])
        self.to_slots[slot_id].clear()
        self.scheduler.add_slot(slot_id)

    def check_pages(self):
        pages = [page for region in self.engine.regions() for page in region.pages]
        assert len(set(pages)) == len(pages) == CAPACITY.pages - self.engine.pool.free_count

    def is_settled(self):
        return not (self.replies or self.to_scheduler or self.to_device or any(self.to_slots))


@pytest.mark.parametrize("seed", range(20))
def test_every_job_ends_once_with_the_right_tokens_and_nothing_leaks(seed):
    world = World(seed)
    deliveries = [world.run_scheduler, world.run_slots, world.run_device, world.read]
    traffic = [world.submit, world.cancel, world.kill_slot]
    for event in world.random.choices(deliveries + traffic, [20, 20, 20, 20, 4, 1.5, 0.7], k=4000):
        event()
        world.check_pages()
    for event in world.random.choices(deliveries, k=100_000):
        if world.is_settled():
            break
        event()

    assert world.is_settled()
    assert world.endings.total() == len(world.jobs)
    assert world.endings.keys() == {"finished", "stopped", "cancelled", "lost"} and world.reused_tokens
    assert world.scheduler.queued_jobs == 0 and world.engine.step() == []
    for status, region in zip(world.scheduler.statuses(), world.engine.regions(), strict=True):
        assert not status.is_processing and region.cached_tokens <= status.cached_tokens
