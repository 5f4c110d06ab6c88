"""Random begins, ends, halts, reaps and failures on a pool that is too small, with an audit after each."""

import random
from collections import Counter

import pytest

from tests.engine.rig import LOOKING_BACK, PLAIN, Rig, cold, job, prompt
from warmslot.engine.leases import Lease, StaleLeaseError
from warmslot.kernels.interface import Capacity
from warmslot.kernels.paging import pages_for

CAPACITY = Capacity(batch_tokens=48, sequences=4, context_tokens=256, pages=7)


class World:
    def __init__(self, seed, steps_in_flight):
        self.random = random.Random(seed)
        self.rig = Rig(steps_in_flight, CAPACITY)
        self.engine = self.rig.engine
        self.jobs = []
        self.open = {}  # jobs by slot id
        self.cut_short = {}  # how many outputs a job had when it was ended, by its id
        self.old_leases = []
        self.history = [[1] for _ in range(CAPACITY.sequences)]
        self.owners = {}  # for each batch ever submitted, by its id: the slot of each page
        self.seen = Counter()
        self._submit, self.rig.program.submit = self.rig.program.submit, self.submit

    def submit(self, batch):
        self._submit(batch)
        holders = self.holders()
        self.owners[id(self.rig.program.queue[-1])] = {p: holders[p] for segment in batch for p in segment.pages}
        self.audit()

    def holders(self):
        return {page: slot_id for slot_id, region in enumerate(self.engine.regions()) for page in region.pages}

    def slot(self):
        return self.random.randrange(CAPACITY.sequences)

    def begin(self):
        slot_id, choose = self.slot(), self.random
        self.forget(slot_id)
        tokens = self.history[slot_id][: choose.randrange(170)] + prompt(choose.random(), choose.randint(1, 60))
        sampling = choose.choice(PLAIN * 5 + LOOKING_BACK)
        stops = frozenset(choose.sample(range(50), choose.choice([0, 1, 5])))
        self.open[slot_id] = new = job(tokens, choose.choice([0, 1, 5, 40, -1]), sampling, stop_tokens=stops)
        self.jobs.append(new)
        self.seen["cached"] += self.rig.begin(slot_id, new, choose.choice([0, 64, 1000]), choose.random() < 0.8)

    def end(self):
        if (slot_id := self.slot()) in self.open:
            self.forget(slot_id)
            kept = self.rig.end(slot_id, self.random.choice([0, 50, 1000]))
            assert kept == self.history[slot_id][: len(kept)]

    def halt(self):
        if running := self.open.get(self.slot()):
            self.engine.halt(running.id)
            self.cut_short.setdefault(running.id, len(self.rig.outputs[running.id]))

    def reap(self):
        self.forget(slot_id := self.slot())
        incarnation = self.rig.leases[slot_id].incarnation
        self.engine.reap(slot_id, incarnation)
        self.rig.leases[slot_id] = Lease(slot_id, incarnation + 1, 0)
        assert not self.engine.regions()[slot_id].pages

    def command_late(self):
        if self.old_leases:
            with pytest.raises(StaleLeaseError):
                self.engine.end(self.random.choice(self.old_leases), 0)

    def acknowledge(self):
        if running := self.open.get(self.slot()):
            self.engine.acknowledge(running.id, len(self.rig.tokens(running)) + 1000 * self.random.randrange(2))

    def step(self):
        self.rig.step(self.random.randint(1, 6))

    def fail(self):
        inner = self.rig.program.program
        inner.compute = lambda batch: 1 / 0
        try:
            self.rig.step()
        except ZeroDivisionError:
            self.seen["failed"] += 1
        del inner.compute

    def forget(self, slot_id):
        if ended := self.open.pop(slot_id, None):
            self.cut_short.setdefault(ended.id, len(self.rig.outputs[ended.id]))
            self.history[slot_id] = ended.prompt + self.rig.tokens(ended)
            self.old_leases.append(self.rig.leases[slot_id])

    def audit(self):
        pool, regions, holders = self.engine.pool, self.engine.regions(), self.holders()
        held = [page for _, pages in pool._held for page in pages]
        assert sorted([*(p for region in regions for p in region.pages), *held, *pool._free]) == list(range(pool.size))
        assert all(pages_for(region.cached_tokens) <= len(region.pages) for region in regions)
        for batch in self.rig.program.queue:
            for page, slot_id in self.owners[id(batch)].items():
                assert page in held or holders.get(page) == slot_id
        assert self.rig.program.queue or not held
        self.seen["held"] += len(held)


@pytest.mark.parametrize("seed", range(8))
def test_every_job_draws_its_lone_result_and_no_page_is_lost_or_shared(seed, steps_in_flight):
    world = World(seed, steps_in_flight)
    events = [world.step, world.begin, world.end, world.halt, world.reap, world.command_late, world.acknowledge]
    for event in world.random.choices([*events, world.fail], [30, 8, 2, 1, 1, 1, 2, 1], k=500):
        event()
        world.audit()
    for running in world.open.values():
        world.engine.acknowledge(running.id, 1000)
    world.rig.settle()
    world.audit()

    for each in world.jobs:
        result, expected = world.rig.result(each), cold(each, CAPACITY.context_tokens)
        if each.id in world.cut_short:
            assert len(world.rig.outputs[each.id]) == world.cut_short[each.id]
            expected = expected[: len(result)]
        assert result == expected
    assert world.seen["cached"] and world.seen["failed"]
    assert bool(world.seen["held"]) == bool(world.rig.program.overlapped_steps) == (steps_in_flight == 2)
