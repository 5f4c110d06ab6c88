"""The seam between the engine and the slots: real device commands and a slot's procedures, on a real folder."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.engine.programs import ROW
from tests.engine.rig import ROOMY, Rig, cold, make_request, prompt
from tests.engine.slot_rig import InlineSlot
from warmslot.actors.transport.step_loop import StepLoop
from warmslot.cache.disk.saves import MAX_WAITING_SAVES
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import Identity, pack
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.engine.start import SequenceStart
from warmslot.kernels.errors import DeviceLostError
from warmslot.scheduler.plan import FromDisk, ReusePlan
from warmslot.settings import DiskSettings
from warmslot.slot.restoring import Restore

PAGE_BYTES = 64 * ROW.size


class CommandsRig(Rig):
    """One slot writes the saves of all."""

    def __init__(self, folder, ram_pages=0, **cache):
        disk = DiskSettings(str(folder), min_tokens=1, cold_max_tokens=0, continued_interval_tokens=0)
        super().__init__(1, replace(ROOMY, pages=8), ram_bytes=ram_pages * PAGE_BYTES, disk=disk, **cache)
        self.store = DiskStore(folder, 1 << 30)
        self.slot = InlineSlot(self, self.store, 2 * PAGE_BYTES)
        self.write_all = self.slot.write_all
        for slot_id in range(ROOMY.sequences):
            self.slot.device.add_slot(slot_id, self.slot.saves.append)

    def put_on_disk(self, *texts):
        for slot_id, text in enumerate(texts):
            self.serve(make_request(text, 1), slot_id)
            self.write_all()

    def restored_tokens(self, text):
        slot, again = self.slot, make_request([*text, 1])
        start = SequenceStart.of(again, self.hashed(again.prompt), self.engine.saves.disk, has_state=False)
        plan = ReusePlan(restore=FromDisk())
        slot.run(Restore(slot, slot.cache_info, self.new_lease(0), start, plan, None, lambda: True).run(None, slot))
        self.settle()
        assert self.result(again) == cold(again)
        return self.outputs[again.id][-1].cached_tokens

    def stored(self, tokens, tenant=b""):
        return self.store.find(Identity().namespace(tenant), pack(tokens)).tokens


@pytest.mark.parametrize("keeps_idle_pages", [False, True])
@pytest.mark.parametrize("other_tokens", [500, 400])
@pytest.mark.parametrize("ram_pages", [0, 1, 3])
def test_a_conversation_larger_than_the_ram_tier_comes_back_whole(tmp_path, ram_pages, other_tokens, keeps_idle_pages):
    rig = CommandsRig(tmp_path, ram_pages, keeps_idle_pages=keeps_idle_pages)
    rig.put_on_disk(prompt(0, 440), prompt(1, other_tokens))
    assert rig.restored_tokens(prompt(0, 440)) == 440


@pytest.mark.parametrize(("shared_tokens", "waits"), [(0, True), (320, False)])
def test_a_restore_waits_for_an_earlier_request_only_if_that_leaves_it_no_room(tmp_path, shared_tokens, waits):
    rig, text = CommandsRig(tmp_path), prompt(0, 380)
    rig.put_on_disk(text, prompt(1, 500))
    rig.begin(1, earlier := make_request(text[:shared_tokens] + prompt(2, 330 - shared_tokens), 40))
    rig.step(15)
    assert rig.restored_tokens(text) == 380
    assert any(len(batch) == 2 for batch in rig.runner.submitted) != waits and rig.result(earlier) == cold(earlier)


def test_a_restore_does_not_wait_for_a_stalled_reader(tmp_path):
    rig = CommandsRig(tmp_path)
    rig.put_on_disk(prompt(0, 380), prompt(1, 500))
    rig.begin(1, make_request(prompt(2, 100), 200), reads=False)
    rig.settle()
    assert rig.restored_tokens(prompt(0, 380)) >= 256


def test_a_full_backlog_drops_the_oldest_save_that_waits_and_not_the_one_being_written(tmp_path):
    rig, texts = CommandsRig(tmp_path, 100), [prompt(seed, 10) for seed in range(MAX_WAITING_SAVES + 3)]
    for text in texts:
        rig.serve(make_request(text, 1))
        rig.engine.saves.hand_out()
    rig.write_all()
    assert [index for index, text in enumerate(texts) if rig.stored(text) < 10] == [1, 2]


def test_a_late_save_drops_none_of_a_shutdown(tmp_path):
    rig, texts = CommandsRig(tmp_path, 100), [prompt(seed, 10) for seed in range(MAX_WAITING_SAVES + 3)]
    for text in texts:
        rig.serve(make_request(text, 1))
        rig.engine.saves.finish(rig.new_saves()[0].id, False)
    rig.begin(0, make_request(prompt(-1, 10), 1))
    rig.settle()
    rig.engine.drain()
    rig.end(0, 10)
    rig.write_all()
    assert {rig.stored(text) for text in texts} == {10}


def test_erasing_a_slot_leaves_the_saves_of_its_earlier_sequences(tmp_path):
    rig = CommandsRig(tmp_path)
    rig.serve(make_request(prompt(0, 100), 1, tenant=b"other"))
    rig.serve(make_request(prompt(1, 100), 1))
    rig.slot.device.erase(rig.new_lease(0), Identity().namespace(b""), pack(prompt(1, 100)))
    rig.write_all()
    assert (rig.stored(prompt(0, 100), b"other"), rig.stored(prompt(1, 100))) == (100, 0)


def test_calls_that_keep_coming_do_not_keep_the_device_from_stepping():
    class Channel:
        queue_news = queue_outputs = wake = staticmethod(lambda *_: None)

        def exchange(self, wait):
            if rig.runner.submitted:
                raise ConnectionError
            return []

    def call_again(_):
        if len(answered) < 10:
            answered.append(loop.ask(Command(DeviceCommands.export_pages, 0, [])))
            answered[-1].add_done_callback(call_again)

    rig, answered = Rig(1), []
    loop = StepLoop(rig.engine, Channel())
    rig.begin(0, make_request(prompt(0)))
    call_again(None)
    with pytest.raises(ConnectionError):
        loop.run()
    assert sum(answer.done() for answer in answered) == 1


def test_a_device_lost_within_a_slots_call_ends_the_step_loop():
    def fail(*_):
        raise DeviceLostError("the GPU has failed")

    rounds = iter([[]])  # a second one would raise another error
    channel = SimpleNamespace(queue_news=None, wake=lambda: None, exchange=lambda wait: next(rounds))
    loop = StepLoop(Rig(1).engine, channel)
    answer = loop.ask(Command(fail))
    with pytest.raises(DeviceLostError):
        loop.run()
    assert isinstance(answer.exception(0), DeviceLostError)
