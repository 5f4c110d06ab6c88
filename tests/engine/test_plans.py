"""A real scheduler's plans, carried out by a real slot. A stale or wrong plan may cost time, and nothing else."""

import sys
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

import pytest

from tests.engine.rig import LOOKING_BACK, ROOMY, Rig, cold, make_request, prompt, stateful_rig
from tests.engine.slot_rig import InlineSlot
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import FULL_PAGE, unpack
from warmslot.cache.shift.kv_shift import Stretch
from warmslot.engine.commands import Begin
from warmslot.engine.start import SequenceStart, ShiftSearch
from warmslot.requests import SOURCES, ContextShift
from warmslot.scheduler.messages import Release, SlotAction
from warmslot.scheduler.plan import FromDisk, FromReplica, RegionPlan, ReusePlan
from warmslot.scheduler.scheduler import Scheduler
from warmslot.settings import DiskSettings
from warmslot.slot.slot import SlotState

HEAD, MIDDLE, END = [*prompt(0, 99), 50], [51, *prompt(1, 68), 52], [53, *prompt(2, 149)]
TEXT, EDITED, OTHER = HEAD + MIDDLE + END, [*HEAD, *END, 54], [55, *prompt(3, 199)]


class Server(InlineSlot):
    """One slot behind a scheduler."""

    def __init__(self, rig, store=None, **options):
        super().__init__(rig, store, **options)
        self.replace_scheduler()

    def replace_scheduler(self):
        self.scheduler = Scheduler(1, 0.1, has_disk_tier=self.store is not None)
        self.scheduler.add_slot(0)

    def send(self, tokens, max_tokens=1, plan=None, source=None, **fields):
        """Serves a request, under `plan` if that is given, and returns its last output."""
        self.request = request = make_request(tokens, max_tokens, **fields)
        self.scheduler.submit([self.queued(request)])
        ((_, queued),) = self.scheduler.dispatch()
        self.plan, self.commands = queued.plan, []
        self.slot.begin(queued._replace(plan=plan or queued.plan), source)
        self.begins = sum(isinstance(command, Begin) for command in self.commands)
        self.scheduler.release(self.finish(request))
        self.write_all()
        self.scheduler.update_index(self.rig.engine.cache.take_index_changes())
        last = self.rig.outputs[request.id][-1]
        assert last.is_approximate or self.rig.result(request) == cold(request)
        return last

    def evict_unannounced(self, pages=100):
        for _ in range(pages):
            self.rig.engine.cache.evict()
        self.rig.engine.cache.take_index_changes()


def sources(output):
    return +Counter(dict(zip(SOURCES, output.sources, strict=True)))


@pytest.fixture
def server(rig):
    return Server(rig)


@pytest.fixture
def disk_server(tmp_path):
    with closing(DiskStore(tmp_path, 1 << 30)) as store:
        yield Server(Rig(1, disk=DiskSettings(str(tmp_path), min_tokens=1)), store)


def test_keep(server):
    server.send(TEXT, 10)
    turn = [*TEXT, *server.rig.tokens(server.request), 7]
    assert unpack(server.slot.record.tokens.packed) == turn[:329]
    assert sources(server.send(turn)) == {"slot": 329} and server.plan.region == RegionPlan("keep", 329, 329)
    assert server.slot.record.tokens == server.rig.hashed(turn)


def test_rewind(server):
    server.send(TEXT)
    assert sources(server.send(EDITED)) == {"slot": 100} and server.plan.region == RegionPlan("rewind", 100, 320)


def test_adopt(server):
    server.send(TEXT)
    server.send(OTHER)
    assert sources(server.send([*TEXT, 7])) == {"shared": 320}
    assert server.plan == ReusePlan(RegionPlan("adopt", 0, 200), 320, "device")


@pytest.mark.parametrize(("action", "cached_tokens"), [("shift", 250), ("rewind", 100)])
def test_runs_are_shifted_if_the_plan_says_so(server, action, cached_tokens):
    server.send(TEXT)
    last = server.send(EDITED, plan=ReusePlan(RegionPlan(action, 100, 320)), cache_reuse=32)
    assert (last.cached_tokens, last.is_approximate, server.begins) == (cached_tokens, action == "shift", 1)
    assert server.plan.region == RegionPlan("shift", 100, 320)


def test_shifted_kv_is_kept_for_the_next_turn_without_a_search(server):
    server.send(TEXT)
    server.send(EDITED, cache_reuse=32)
    assert server.send([*EDITED, *OTHER[:50]], cache_reuse=32).cached_tokens == 251
    assert server.plan.region.action == "keep" and server.commands[0].start.shifts is None


def test_a_turn_after_shifted_kv_takes_one_call_to_begin_with_a_disk_tier(disk_server):
    disk_server.send(TEXT)
    disk_server.send(EDITED, cache_reuse=32)
    assert (disk_server.send([*EDITED, 7], cache_reuse=32).cached_tokens, disk_server.begins) == (251, 1)


def test_a_restore_that_waits_for_room_does_not_prepare_or_search_its_prompt_at_each_try(tmp_path):
    rig = Rig(1, replace(ROOMY, pages=8), disk=DiskSettings(str(tmp_path), min_tokens=1))
    with closing(DiskStore(tmp_path, 1 << 30)) as store:
        server = Server(rig, store)
        server.send(TEXT)
        server.send(prompt(5, 500))
        rig.begin(1, make_request(prompt(6, 330), 40))
        rig.step(15)
        with (
            mock.patch.object(rig.engine, "prepare", wraps=rig.engine.prepare) as prepare,
            mock.patch("warmslot.engine.start.common_stretches", return_value=()) as search,
        ):
            assert sources(server.send([*TEXT, 7], cache_reuse=32)) == {"disk": 320}
    assert server.begins > 30 and prepare.call_count == 1
    assert search.call_count <= 4  # also after the restore, for the region's evicted pages, and in the cold run


def test_restore_from_ram():
    server = Server(Rig(1, ram_bytes=None))
    server.send(TEXT)
    server.send(OTHER)
    while server.rig.engine.cache.evict():
        server.scheduler.update_index(server.rig.engine.cache.take_index_changes())
    assert sources(server.send([*TEXT, 7])) == {"ram": 320} and server.plan.tier == "ram"


def test_restore_from_the_disk(disk_server):
    disk_server.send(TEXT)
    disk_server.send(OTHER)
    while disk_server.rig.engine.cache.evict():
        disk_server.scheduler.update_index(disk_server.rig.engine.cache.take_index_changes())
    assert sources(disk_server.send([*TEXT, 7])) == {"disk": 320}
    assert disk_server.plan.restore == FromDisk() and disk_server.begins == 2


@pytest.mark.parametrize(("new_tokens", "begins_first"), [(1, True), (100, False)])
def test_the_plan_decides_whether_a_request_waits_for_the_disk(disk_server, new_tokens, begins_first):
    disk_server.send(TEXT)
    find, had_begun = disk_server.store.find, []
    disk_server.store.find = lambda *arguments: had_begun.append(bool(disk_server.commands)) or find(*arguments)
    assert disk_server.send(TEXT + OTHER[:new_tokens]).cached_tokens == 320
    assert had_begun == [begins_first] and disk_server.begins == 1


@pytest.mark.parametrize("new_rig", [Rig, stateful_rig])
@pytest.mark.parametrize("has_lost_it", [False, True])
def test_restore_from_a_replica(new_rig, has_lost_it):
    source, server = Server(new_rig(1)), Server(new_rig(1))
    source.send(TEXT)
    if has_lost_it:
        source.evict_unannounced()
    last = server.send([*TEXT, 7], plan=ReusePlan(restore=FromReplica(1, 320, False)), source=source)
    assert sources(last) == ({} if has_lost_it else {"replica": 320})


def test_a_prefix_that_has_left_memory_unannounced_still_comes_from_the_disk(disk_server):
    disk_server.send(TEXT)
    disk_server.evict_unannounced()
    assert sources(disk_server.send([*TEXT, 7])) == {"disk": 320}
    assert disk_server.plan == ReusePlan(RegionPlan("keep", 320, 320), 320, "device", None)


@pytest.mark.parametrize("region", [RegionPlan(), RegionPlan("keep", 250, 250), RegionPlan("rewind", 250, 320)])
def test_a_slot_corrects_a_plan_that_was_made_for_another_sequence(server, region):
    server.send(TEXT)
    assert server.send(EDITED, plan=ReusePlan(region), cache_reuse=32).cached_tokens == 250


def test_a_search_that_skipped_tokens_which_are_not_cached_is_made_again(server):
    server.send(TEXT)
    last = server.send(EDITED, plan=ReusePlan(RegionPlan("shift", 100, 320), cached_tokens=240), cache_reuse=32)
    assert (last.cached_tokens, server.begins) == (250, 2)


def test_the_runs_that_are_shifted_do_not_depend_on_how_stale_the_plan_is():
    def shifted(is_stale):
        server = Server(Rig(1))
        server.rig.serve(make_request([*HEAD, *END[:60], 7], 1), 1)
        server.send([*HEAD, 56, *END[60:], 57, *END[:80]])
        plan = ReusePlan(RegionPlan("shift", 100, 272), 100 if is_stale else 160)
        last = server.send([*HEAD, *END, 54], plan=plan, cache_reuse=32)
        return server.commands[server.begins - 1].start.shifts.stretches, last.cached_tokens

    assert shifted(is_stale=True) == shifted(is_stale=False) == ((Stretch(101, 160, 90),), 250)


def test_runs_whose_pages_are_gone_are_computed(server):
    server.send(TEXT)
    server.evict_unannounced(pages=1)
    assert server.send(EDITED, cache_reuse=32).cached_tokens == 256 - 70


def test_the_device_shifts_only_tokens_that_really_match(rig):
    rig.serve(make_request(TEXT, 1))
    request = make_request([*HEAD, *OTHER], cache_reuse=32)
    start = SequenceStart.of(request, rig.hashed(request.prompt), DiskSettings(), has_state=False)
    start = start._replace(kept_tokens=250, shifts=ShiftSearch(b"", 0, (Stretch(170, 100, 150),)))
    assert rig.engine.begin_prepared(rig.new_lease(0), start, rig.engine.prepare(start)) == 100
    rig.settle()
    assert rig.result(request) == cold(request)


def test_a_slot_whose_request_was_abandoned_learns_its_tokens_from_the_device(server):
    server.slot.begin(server.queued(make_request(TEXT, 1)))
    server.rig.settle()
    server.slot.abandon()
    server.replace_scheduler()
    assert (server.send(EDITED, cache_reuse=32).cached_tokens, server.begins) == (250, 2)


def test_a_sequence_that_has_shifted_its_context_goes_on_as_the_region_has_it(server):
    server.send(first := prompt(4, 500), 30, context_shift=ContextShift(10, 100))
    history = first + server.rig.tokens(server.request)
    last = server.send([*history[:10], *history[110:], 7], cache_reuse=32)
    assert (last.cached_tokens, server.begins) == (429, 1)


@pytest.mark.parametrize("cache_reuse", [0, 32])
def test_a_successor_has_no_record_and_loses_no_hit(server, tmp_path, cache_reuse):
    server.send(TEXT)
    server.device.reap(0, 0)
    successor = Server(server.rig, incarnation=1)
    successor.slot.begin(SlotAction(-1, 0, "save", server.slot.record.tokens.namespace, tmp_path / "slot"))
    successor.slot.end(Release(-1))
    assert successor.news.pop().tokens == 0
    successor.scheduler = server.scheduler  # it still plans for the dead slot's sequence
    assert successor.send([*TEXT, 7], cache_reuse=cache_reuse).cached_tokens == 320
    assert successor.plan.region.action == "keep"


def test_the_states_of_a_slot(disk_server):
    slot, waiting, request = disk_server.slot, [], make_request(TEXT)
    run, disk_server.run = disk_server.run, waiting.append
    states = [slot.state]
    for event in (
        lambda: slot.begin(disk_server.queued(request)),
        lambda: run(waiting.pop()),
        lambda: slot.end(Release(request.id)),
        lambda: slot.begin(SlotAction(-1, 0, "clear", b"")),
        lambda: run(waiting.pop()) or slot.end(Release(-1)),
    ):
        event()
        states.append(slot.state)
    assert states == [SlotState[name] for name in ("IDLE", "RESTORING", "RUNNING", "IDLE", "ACTING", "IDLE")]


SCANS = {"common_stretches", "plan_checkpoints", "unpack", "_self_overlaps", "hashing a full page"}


@contextmanager
def watching(seen):
    """Notes which of the scans of a prompt run inside the block."""

    def note(frame, event, _):
        name = frame.f_code.co_name
        if event == "call" and name == "page_key" and len(frame.f_locals["tokens"]) == FULL_PAGE:
            name = "hashing a full page"
        seen.update({name} & SCANS)

    outer = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(outer)


@pytest.mark.parametrize(("new_rig", "unused"), [(Rig, "plan_checkpoints"), (stateful_rig, None)])
def test_the_step_thread_never_scans_a_prompt(new_rig, unused):
    on_step_thread, elsewhere = set(), set()

    class Watched(InlineSlot):
        def ask(self, command):
            run = command.bind(self.device)
            with watching(on_step_thread):
                return run()

    slot = Watched(rig := new_rig(1))
    for tokens in (TEXT[:310], EDITED[:250]):
        request = make_request(tokens, 2, LOOKING_BACK[1], cache_reuse=32, turn_ends=frozenset([50]))
        with watching(elsewhere):
            queued = slot.queued(request)
            slot.slot.begin(queued)
        with watching(on_step_thread):
            slot.finish(request)
    assert elsewhere == SCANS - {unused} and not on_step_thread
    assert rig.outputs[request.id][-1].cached_tokens >= 100 and rig.cached(TEXT[:310]) >= 256
