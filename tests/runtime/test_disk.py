"""The disk tier and slot files, through real actors. Every reply is compared with a cold, lone run's."""

import asyncio
import logging
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import pytest_asyncio

from tests.runtime.disk_rig import BUDGET_MB, DiskRig
from tests.runtime.harness import ENDLESS, SLOTS, drawn, eventually, process_of, prompt, take_tokens, tokens
from warmslot.actors.supervision import runtime
from warmslot.cache.disk.saves import MAX_WAITING_SAVES
from warmslot.cache.disk.slot_files import SlotFile, write_slot_file
from warmslot.cache.hashes import Identity, pack
from warmslot.errors import GenerationError, InvalidRequestError
from warmslot.requests import ContextShift

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig(model_folder, tmp_path_factory):
    rig = DiskRig(model_folder, tmp_path_factory.mktemp("disk"))
    await rig.start()
    yield rig
    await rig.__aexit__()
    rig.store.close()


async def test_any_slot_restores_a_prefix_to_the_token_for_its_own_tenant_alone(rig):
    await rig.put_on_disk_alone(prompt(0, 700))
    assert await rig.cached_tokens(prompt(0, 700), tenant=b"other") == 0
    assert await rig.cached_tokens([*prompt(0, 700)[:300], 1], slot_id=1) == 300
    async with rig.intercepted("read") as reads:
        assert await rig.cached_tokens(prompt(0, 700), slot_id=2) == 699
        assert await reads() == 11 - 5


async def test_a_hit_in_memory_reads_nothing_and_is_recorded(rig):
    await rig.run(rig.make_request(prompt(1, 300)))
    await rig.saved()
    async with rig.intercepted("read") as reads, rig.intercepted("touch") as hits:
        assert await rig.cached_tokens(prompt(1, 300)) == 299
        await eventually(hits, lambda count: count == 1)
        assert await reads() == 0


async def test_choices_write_their_prefix_once_and_read_it_once(rig):
    async def run_choices():
        shared = prompt(2, 640)
        return await rig.run(*[rig.make_request(shared, 1, seed) for seed in range(SLOTS)])

    async with rig.intercepted("write") as writes:
        cold = await run_choices()
        await rig.clear_memory()
        assert await writes() == 10
    async with rig.intercepted("read") as reads:
        warm = await run_choices()
        assert await reads() == 10
    assert sorted(drawn(warm)) == sorted(drawn(cold)) and {each.cached_tokens for each in warm if each.finish} == {639}


def buffers_of(process):
    return [path for path in Path(f"/proc/{process.pid}/fd").iterdir() if "warmslot-transfer" in str(path.resolve())]


async def test_buffers_are_private_and_take_no_memory_when_unused(rig):
    async def blocks():
        return sum(path.stat().st_blocks for path in buffers)

    await rig.put_on_disk_alone(prompt(3, 300))
    await rig.cached_tokens(prompt(3, 300))
    slot = await process_of(rig.replica.slots[0])
    buffers = buffers_of(slot)
    assert buffers and {path.stat().st_mode & 0o777 for path in buffers} == {0o600}
    await eventually(blocks, lambda count: count == 0)
    assert not [region.path for region in slot.memory_maps() if "/numpy/" in region.path]


@pytest.mark.parametrize(("seed", "fault"), [(4, "damaged"), (5, "not finite")])
async def test_a_bad_entry_is_discarded_recomputed_and_written_again(rig, seed, fault):
    text = prompt(seed, 500)
    await rig.put_on_disk_alone(text)
    key = rig.keys(text)[4]
    if fault == "damaged":
        with rig.store._folder.page_path(key.hash).open("r+b") as file:
            file.seek(-100, os.SEEK_END)
            file.write(b"damage")
    else:
        rig.store.discard(key)
        assert rig.store.write(key, b"\xff" * rig.replica.cache_info.page_bytes)
    assert await rig.cached_tokens(text) == 4 * 64
    await rig.clear_memory()
    assert await rig.cached_tokens(text) == 499


async def test_a_cancel_cuts_a_restore_short(rig):
    def hold_the_first(count):
        if count == 1:
            import time

            while not cancelled.exists():
                time.sleep(0.005)

    cancelled = Path(rig.settings.disk.folder) / "cancelled"
    await rig.put_on_disk_alone(prompt(6, 900))
    async with rig.intercepted("read", hold_the_first) as reads:
        async with rig.runtime.generate([rig.make_request(prompt(6, 900), slot_id=0)]):
            await eventually(reads, bool)
        await rig.settled_regions()
        cancelled.touch()
        assert await rig.cached_tokens(prompt(7), slot_id=0) == 0
        assert await reads() == 1
    assert await rig.cached_tokens(prompt(6, 900), slot_id=1) == 899


async def test_a_stuck_save_delays_no_request_and_the_backlog_is_bounded(rig):
    await rig.put_on_disk_alone(prompt(8, 300))
    async with rig.intercepted("write", lambda count: "hang") as writes:
        await rig.run(rig.make_request(prompt(9, 300), slot_id=0))
        await eventually(writes, bool)
        assert await rig.cached_tokens(prompt(8, 300), slot_id=0) == 299
        await rig.run(*[rig.make_request(prompt(100 + seed, 100), 1) for seed in range(MAX_WAITING_SAVES + 10)])
        backlog = await rig.on_engine(lambda engine: engine.saves.hand_out() or len(engine.saves.unfinished))
        assert await writes() <= SLOTS and backlog <= MAX_WAITING_SAVES + SLOTS


async def test_a_failed_cold_save_does_not_stop_the_continued_one(rig):
    text = prompt(10, 560)  # both saves are at 512 tokens
    failing_once = rig.intercepted("write", lambda count: False if count == 1 else None)
    async with failing_once as writes, rig.runtime.generate([rig.make_request(text, ENDLESS)]) as stream:
        await take_tokens(stream, 1)
        await rig.saved()
        assert (rig.stored_tokens(text), await writes()) == (512, 1 + 8)


async def test_a_failing_disk_costs_no_request_and_logs_one_line(rig):
    def capture(device):
        device.records = []
        device._throttles.clear()
        logging.getLogger("warmslot.disk").addFilter(device.records.append)

    await rig.replica.device.__ray_call__.remote(capture)
    incoming = rig.store._folder.incoming_path
    incoming.mkdir()
    try:
        for slot_id in range(SLOTS):
            assert await rig.cached_tokens(prompt(11 + slot_id, 300), slot_id=slot_id) == 0
        await rig.saved()
    finally:
        incoming.rmdir()
    assert await rig.replica.device.__ray_call__.remote(lambda device: len(device.records)) == 1


async def test_a_slot_killed_in_mid_save_loses_the_rest_of_that_save_alone(rig):
    def die_before_the_fifth_rename(slot):
        def replace(path, target):
            if len(renamed) == 4:
                os.kill(os.getpid(), signal.SIGKILL)
            renamed.append(os.replace(path, target))  # noqa: PTH105

        renamed, Path.replace = [], replace

    text, bystander, doomed = prompt(14, 500), rig.make_request(prompt(15, 90), 200, slot_id=1), rig.replica.slots[0]
    await doomed.__ray_call__.remote(die_before_the_fifth_rename)
    async with rig.runtime.generate([bystander]) as unharmed:
        async with rig.runtime.generate([rig.make_request(text, ENDLESS, slot_id=0)]):
            await eventually(lambda: asyncio.sleep(0, rig.replica.slots[0]), lambda slot: slot is not doomed)
        assert drawn([output async for output in unharmed]) == rig.cold(bystander)
    async with rig.intercepted("write", lambda count: False, slot_ids=range(1, SLOTS)):
        await rig.run(rig.make_request([1], slot_id=0))
        await rig.clear_memory()  # the last slot that it uses gets the saves of what it evicts
    assert await rig.cached_tokens(text, slot_id=0) == 4 * 64
    await rig.clear_memory()
    assert await rig.cached_tokens(text, slot_id=0) == 499


@pytest.fixture
def path(tmp_path):
    return tmp_path / "slot.bin"


async def converse(rig, text, **fields):
    """Answers with what the slot then holds."""
    return text + tokens(await rig.run(rig.make_request(text, slot_id=0, **fields)))[:-1]


async def test_a_slot_file_gives_another_slot_the_tokens_without_computing_them(rig, path):
    held = await converse(rig, prompt(20, 300), tenant=b"a")
    assert await rig.runtime.save_slot(0, b"a", path) == (307, path.stat().st_size)
    assert (await rig.runtime.slots())[0].cached_tokens == 307
    assert await rig.runtime.erase_slot(0, b"a") == 307
    await rig.clear_memory()

    steps = await rig.on_engine(lambda engine: engine._overlap.submitted_steps)
    assert await rig.runtime.restore_slot(1, b"a", path) == (307, path.stat().st_size)
    assert await rig.on_engine(lambda engine: engine._overlap.submitted_steps) <= steps + 1
    status = (await rig.runtime.slots())[1]
    assert (status.is_processing, status.cached_tokens, status.tenant) == (False, 307, b"a")
    assert await rig.cached_tokens([*held, 5], tenant=b"a") == 307


async def test_a_file_of_other_numerics_is_recomputed_and_other_bad_files_are_refused(rig, path):
    def write(identity, text):
        write_slot_file(path, identity, pack(text), cache_info.token_bytes, [bytes(cache_info.page_bytes)])

    cache_info, text = rig.replica.cache_info, prompt(21, 90)
    for saved in (
        replace(cache_info.identity, numerics=b"other"),
        replace(cache_info.identity, weights=b"converted otherwise"),
        Identity(min(cache_info.identity.old_weights), cache_info.identity.numerics + b"!"),  # as in versions 1 and 2
    ):
        write(saved, text)
        assert (await rig.runtime.restore_slot(0, b"", path)).tokens == 90
    for identity, held, cause in [
        (replace(cache_info.identity, stored=b"other"), text, "other weights"),
        (Identity(b"other", cache_info.identity.numerics), text, "other weights"),
        (cache_info.identity, [3] * cache_info.context_tokens, "do not fit"),
        (cache_info.identity, [*text, 10**6], "outside the vocabulary"),
    ]:
        write(identity, held)
        with pytest.raises(InvalidRequestError, match=cause):
            await rig.runtime.restore_slot(0, b"", path)
    write(cache_info.identity, prompt(22, 90))
    path.write_bytes(path.read_bytes()[:-100] + b"!" * 100)
    with pytest.raises(InvalidRequestError, match="damaged after token 0"):
        await rig.runtime.restore_slot(0, b"", path)
    assert await rig.cached_tokens([*text, 5]) == 90


async def test_erasing_forgets_a_sequence_in_every_tier_even_while_it_is_being_saved(rig):
    held = await converse(rig, prompt(23, 300))
    await rig.saved()
    async with rig.intercepted("write", lambda count: "hang" if count == 3 else None) as writes:
        held = await converse(rig, held + prompt(24, 400))
        await eventually(writes, lambda count: count == 3)
        assert await rig.runtime.erase_slot(0, b"") == len(held)
    await rig.saved()
    await eventually(lambda: asyncio.sleep(0, rig.stored_tokens(held)), lambda count: count == 0)
    assert (await rig.runtime.slots())[0].cached_tokens == 0
    assert await rig.cached_tokens(held) == 0


async def test_a_shifted_slot_is_saved_as_the_tokens_left_in_its_context(rig, path):
    context_tokens = rig.limits.context_tokens
    text = prompt(29, context_tokens - 10)
    unshifted = await converse(rig, text, max_tokens=30, context_shift=ContextShift(100, 1500))
    held = unshifted[:100] + unshifted[1600:]
    assert (await rig.runtime.slots())[0].cached_tokens == len(held)
    assert (await rig.runtime.save_slot(0, b"", path)).tokens == len(held)
    assert await rig.runtime.erase_slot(0, b"") == len(held)
    await rig.runtime.restore_slot(0, b"", path)
    assert await rig.cached_tokens([*held, 5]) == len(held)


async def test_another_tenant_s_slot_looks_empty_and_is_left_alone(rig, path):
    held = await converse(rig, prompt(25, 90), tenant=b"a")
    assert await rig.runtime.erase_slot(0, b"b") == 0
    assert (await rig.runtime.save_slot(0, b"b", path)).tokens == 0 and SlotFile(path).tokens == b""
    assert (await rig.runtime.slots())[0].cached_tokens == len(held)
    assert (await rig.runtime.restore_slot(0, b"a", path)).tokens == 0
    assert (await rig.runtime.slots())[0].cached_tokens == 0


async def test_a_save_waits_for_its_slot_and_one_that_is_cancelled_or_fails_changes_nothing(rig, path):
    def queued():
        return rig.runtime.supervisor.scheduler.__ray_call__.remote(lambda actor: actor._scheduler.queued_requests)

    request = rig.make_request(prompt(26, 90), ENDLESS, slot_id=0)
    async with rig.runtime.generate([request]) as stream:
        reply = tokens(await take_tokens(stream, 3))
        erasing, saving = map(
            asyncio.create_task, [rig.runtime.erase_slot(0, b""), rig.runtime.save_slot(0, b"", path)]
        )
        await eventually(queued, lambda count: count == 2)
        erasing.cancel()
        await eventually(queued, lambda count: count == 1)
        assert not path.exists()
        stream.stop(request.id)
    assert (await saving).tokens == SlotFile(path).blob_tokens == 92
    assert SlotFile(path).tokens == pack(request.prompt + reply[:2])

    with pytest.raises(GenerationError, match="cannot write"):
        await rig.runtime.save_slot(0, b"", path / "below a file" / "name")
    for attempt in range(10):
        saving = asyncio.create_task(rig.runtime.save_slot(0, b"", path))
        await asyncio.sleep(attempt / 500)
        saving.cancel()
    assert (await rig.runtime.save_slot(0, b"", path)).tokens == SlotFile(path).blob_tokens == 92
    assert list(path.parent.iterdir()) == [path]


async def test_a_slot_that_dies_while_it_writes_a_file_fails_the_save_and_keeps_the_old_file(rig, path):
    await converse(rig, prompt(27, 90))
    await rig.runtime.save_slot(0, b"", path)
    old = path.read_bytes()
    await converse(rig, prompt(28, 90))
    die = lambda _: setattr(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL))  # noqa: E731
    await rig.replica.slots[0].__ray_call__.remote(die)
    with pytest.raises(GenerationError, match="slot 0 died"):
        await rig.runtime.save_slot(0, b"", path)
    assert path.read_bytes() == old
    assert (await rig.runtime.restore_slot(0, b"", path)).tokens == 97


async def test_closing_saves_a_request_in_flight_despite_a_stuck_slot_and_the_next_server_hits(
    rig, monkeypatch, caplog
):
    monkeypatch.setattr(runtime, "DRAIN_TIMEOUT_S", 3)
    finished, running = await converse(rig, prompt(30, 300)), prompt(31, 200)
    await rig.saved()
    async with rig.intercepted("write", lambda count: "hang", slot_ids=[2]) as writes:
        await rig.run(rig.make_request(prompt(32, 300), slot_id=2))
        await eventually(writes, bool)
        async with rig.runtime.generate([rig.make_request(running, ENDLESS, slot_id=1)]) as stream:
            running = running + tokens(await take_tokens(stream, 50))
            await rig.runtime.close()
    assert caplog.messages == ["stopping before everything is saved to the disk cache"]

    with caplog.at_level(logging.INFO, "warmslot.runtime"):
        await rig.start()
    assert f"holds up to {(BUDGET_MB << 20) // rig.replica.cache_info.token_bytes} tokens" in caplog.messages[-1]
    assert await rig.cached_tokens([*finished, 5]) == len(finished)
    assert await rig.cached_tokens(running[:-1]) == len(running) - 2
