"""Picks each event from a seed, and checks the invariants after it."""

import itertools
import logging
import random
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from tests.simulation.audits import DISK_PAGE_BYTES, DeviceAudit, check_disk_budget
from tests.simulation.clients import Front
from tests.simulation.disk_faults import DiskFaults, Killed
from tests.simulation.model import InjectedError, Violation, require
from tests.simulation.server import Server
from tests.simulation.setups import ROOMY_DISK_PAGES, choose_setup
from tests.simulation.transport import Worker
from warmslot.cache.hashes import HashedTokens, Identity, pack
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.scheduler.messages import SlotAction
from warmslot.scheduler.plan import MIN_RESTORED_TOKENS, FromDisk, RegionPlan, ReusePlan

ROUNDS = 5  # of arrivals, each followed by a rest or a restart
ROUND_EVENTS = 300
MAX_SETTLING_EVENTS = 50_000
SPEEDS = (1, 1, 1, 1, 4, 0.2, 0.01)


def simulate(seed, trace=None):
    """Returns how often each kind of thing happened, "events" among them. `trace` is called with every event."""
    with tempfile.TemporaryDirectory(prefix="warmslot-simulation-") as folder, ExitStack() as stack:
        world = World(seed, Path(folder), trace)
        replaced = {
            **world.setup.constants,
            "warmslot.actors.transport.step_loop.time": SimpleNamespace(monotonic=world.now_s),
            "warmslot.engine.speculation.speculator.time": SimpleNamespace(
                perf_counter=itertools.count(0, 0.001).__next__
            ),
            "warmslot.cache.disk.store.create_private_file": world.disk.create_file,
        }
        for name, value in replaced.items():
            stack.enter_context(patch(name, value))
        logger = logging.getLogger("warmslot")
        stack.enter_context(patch.multiple(logger, handlers=[_Complaints(world.setup)], propagate=False))
        try:
            world.run()
        except (Violation, Exception) as error:
            error.add_note(f"at event {world.seen['events']} of: python -m tests.simulation --seed {seed} --trace")
            raise
        finally:
            world.server.close()
    return world.seen


class _Complaints(logging.Handler):
    """The server contains a bug as it does a fault, so the log is where one shows."""

    def __init__(self, setup):
        super().__init__(logging.WARNING)
        self._has_disk_faults = "disk faults" in setup.features

    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        is_of_disk = record.name == "warmslot.disk" or "was unusable" in record.msg
        if not isinstance(error, InjectedError) and not (is_of_disk and self._has_disk_faults):
            raise Violation("nothing fails but what was made to", record.getMessage()) from (error or None)


class World:
    def __init__(self, seed, folder, trace):
        self.rng, self.seen, self._trace = random.Random(seed), Counter(), trace
        self.setup = choose_setup(self.rng, folder)
        self.disk = DiskFaults(self.rng, self.setup.disk.folder, self.seen)
        self.front = Front(self.rng, self.setup, self.seen)
        self._written = self._disk_pages = 0
        self._start(Identity(b"1", b"1"))

    def now_s(self):
        return self.seen["events"] * 0.1

    def run(self):
        if self._trace:
            self._trace(self.setup)
        for _ in range(ROUNDS):
            self._load(self.rng.choice((1, 2, 6, 10)))
            if "restarts" in self.setup.features and self.rng.random() < 0.5:
                self._restart()
            else:
                self._rest()
            self._probe()

    def _start(self, identity):
        self.server = self.front.server = Server(
            self.setup, identity, self.front.scripts, self.now_s, self.front.deliver, self._falsify
        )
        self.front.is_closing = False
        self._audit = DeviceAudit(self.server, self.seen)

    def _falsify(self, work):
        rng = self.rng
        if isinstance(work, SlotAction) or "wrong plans" not in self.setup.features or rng.random() < 0.3:
            return work
        self.seen["wrong plan"] += 1
        _, kept_tokens, held_tokens = work.plan.region
        any_tokens = [rng.randrange(len(work.prompt) + 1) for _ in range(3)]
        region = RegionPlan(
            rng.choice(("keep", "rewind", "shift", "adopt")),
            rng.choice((kept_tokens, any_tokens[0])),
            rng.choice((held_tokens, any_tokens[1])),
        )
        return work._replace(plan=ReusePlan(region, any_tokens[2], None, rng.choice((None, FromDisk()))))

    def _load(self, clients):
        rng, front, features = self.rng, self.front, self.setup.features
        rates = {
            "cancels": [(front.cancel, 0.015), (front.stop, 0.01)],
            "slot actions": [(front.act_on_slot, 0.015)],
            "deaths": [(self._kill_slot, 0.005), (self._fail_step, 0.001)],
            "disk faults": [(self.disk.inject, 0.015)] if self.setup.disk.folder else [],
        }
        upsets = [upset for feature in features for upset in rates.get(feature, ())]
        for event in range(ROUND_EVENTS):
            if event % 75 == 0:
                for part in self._parts():
                    part.speed = rng.choice(SPEEDS)
            if upset := next((action for action, rate in upsets if rng.random() < rate), None):
                self._happen(upset.__name__, upset)
            elif len(front.readers) < clients and rng.random() < 0.15:
                self._happen("arrive", front.arrive)
            elif not self._advance():
                require(not front.readers and not front.slot_actions, "every request ends", "all are asleep")
                self._happen("arrive", front.arrive)

    def _parts(self):
        return self.server.parts + self.front.open_readers

    def _advance(self):
        """Lets one part act, if any can."""
        if not (ready := [part for part in self._parts() if part.is_ready()]):
            return False
        # Without the device's head start, nearly all that is ever on its way would be a single step's outputs.
        (part,) = self.rng.choices(ready, [part.speed * (3 if part is self.server.device else 1) for part in ready])
        try:
            self._happen(part.name, part.act, changes_device=part is self.server.device or isinstance(part, Worker))
        except Killed:
            self._kill_slot(next(slot.id for slot in self.server.slots.values() if part in slot.workers))
        return True

    def _happen(self, name, action, changes_device=False):
        self.seen["events"] += 1
        if self._trace:
            self._trace(f"{self.seen['events']} {name}")
        action()
        if changes_device:
            self._audit.check()
        if self.seen["page written"] != self._written:
            pages = check_disk_budget(self.disk.folder, self.setup.disk_bytes)
            self.seen["disk eviction"] += pages == self._disk_pages == self.setup.disk_bytes // DISK_PAGE_BYTES - 16
            self._written, self._disk_pages = self.seen["page written"], pages

    def _settle(self):
        for part in self._parts():
            part.speed = 1
        for _ in range(MAX_SETTLING_EVENTS):
            if not self._advance():
                return
        raise Violation("every request ends", "the server never comes to rest")

    def _rest(self):
        self._settle()
        require(not self.front.readers and not self.front.slot_actions, "every request ends", "all are asleep")
        self._audit.check_at_rest()

    def _probe(self):
        """Alone on the server, a prompt computes nothing that a tier has."""
        self._rest()
        (request, send), namespace = self.front.probe(), self.server.cache_info.identity.namespace
        in_memory, on_disk = (
            self.server.engine.prefixes.find(HashedTokens(namespace(request.tenant)).extended(request.prompt)),
            0,
        )
        if self.setup.disk.folder and "disk faults" not in self.setup.features:
            store = self.server.slots[0].workers[0].store
            on_disk = store.find(namespace(request.tenant), pack(request.prompt)).tokens
            if self.front.has_state:
                checkpoints = store.checkpoints(namespace(request.tenant), pack(request.prompt[:-1]))
                on_disk = checkpoints[-1].position if checkpoints else 0
        reader = send()
        self._rest()
        if reader.replies[request.id]:
            expected = min(len(request.prompt) - 1, max(in_memory, on_disk - MIN_RESTORED_TOKENS + 1))
            computed = self.front.scripts[request.id].computed_tokens
            require(
                computed <= len(request.prompt) - expected, "a prefix is computed once", computed, in_memory, on_disk
            )
            kind = "checkpoint from the disk" if self.front.has_state else "disk hit"
            self.seen[kind] += reader.last_output.cached_tokens > in_memory

    def _kill_slot(self, slot_id=None):
        if self.server.slots:
            self.server.kill_slot(self.rng.choice(list(self.server.slots)) if slot_id is None else slot_id, self.rng)
            self.seen["slot death"] += 1

    def _fail_step(self):
        self.server.runner.fails_next = True

    def _restart(self):
        self.front.hang_up()
        if is_clean := self.rng.random() < 0.6:
            self._drain()
        self.seen["shutdown" if is_clean else "crash"] += 1
        self.server.close()
        self._start(Identity(*self.rng.choice([(b"1", b"1")] * 4 + [(b"1", b"2"), (b"2", b"1")])))

    def _drain(self):
        loop, disk = self.server.device.loop, self.setup.disk
        draining = loop.ask(Command(DeviceCommands.drain))
        self.server.device.act()
        leaves = [node.lineage() for node in self.server.engine.cache.tree]
        self._settle()
        require(draining.result().is_set(), "every save ends", "at shutdown")
        is_lossless = (
            not {"disk faults", "deaths", "slot actions"} & set(self.setup.features) and not self.setup.constants
        )
        if disk.folder and is_lossless and self.setup.disk_bytes > ROOMY_DISK_PAGES * DISK_PAGE_BYTES:
            store = self.server.slots[0].workers[0].store
            for lineage in leaves:
                packed = b"".join(node.key.tokens for node in lineage)
                found = store.find(lineage[0].key.parent, packed).tokens
                require(found == len(packed) // 4 or len(packed) // 4 < disk.min_tokens, "a shutdown saves all")
