"""Actors that are stopped, busy, or wake after they were replaced, and a disk that hangs."""

import asyncio
import os
import threading
import time

import psutil
import pytest
import pytest_asyncio

from tests.runtime.disk_rig import DiskRig
from tests.runtime.harness import drawn, eventually, process_of, prompt, take_tokens
from warmslot.actors.supervision import actor_pool
from warmslot.errors import GenerationError, UnavailableError
from warmslot.scheduler.messages import Release

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig(model_folder, tmp_path_factory):
    rig = DiskRig(model_folder, tmp_path_factory.mktemp("disk"), slots=2, device_timeout_s=20)
    await rig.start()
    assert rig.runtime.supervisor.actors.timeout_s == actor_pool.MIN_ACTOR_TIMEOUT_S
    yield rig
    await rig.__aexit__()
    rig.store.close()


async def trouble(rig):
    health = await eventually(lambda: asyncio.sleep(0, rig.runtime.health()), lambda now: not now.ready_replicas)
    return health.trouble


async def gone(process):
    await eventually(lambda: asyncio.to_thread(process.is_running), lambda runs: not runs)


async def test_frozen_slots_are_replaced_and_both_a_running_and_a_new_request_finish(rig, caplog):
    running, new = rig.make_request(prompt(0), 400), rig.make_request(prompt(1))
    processes = [await process_of(slot) for slot in rig.replica.slots]
    async with asyncio.timeout(120), rig.runtime.generate([running]) as stream:
        outputs = await take_tokens(stream, 5)
        for process in processes:
            process.suspend()
        later, cause = await asyncio.gather(rig.run(new), trouble(rig))
        outputs += [output async for output in stream]
    assert cause == "no slot answers" and "the actor of slot 1 is frozen" in caplog.text
    assert drawn(outputs) == rig.cold(running) and drawn(later) == rig.cold(new)
    await asyncio.gather(rig.whole(), *map(gone, processes))
    assert rig.runtime.health().ready_replicas == 1 and not rig.replica.lost_devices


async def test_a_frozen_scheduler_is_replaced_and_does_no_harm_when_it_wakes(rig, monkeypatch):
    running, new = rig.make_request(prompt(2), 400), rig.make_request(prompt(3), 400)
    old, kill = rig.runtime.supervisor.scheduler, rig.runtime.supervisor.actors.kill
    monkeypatch.setattr(rig.runtime.supervisor.actors, "kill", lambda _: None)  # as when the signal is slow to arrive
    process = await process_of(old)
    async with asyncio.timeout(120), rig.runtime.generate([running]) as first:
        outputs = await take_tokens(first, 5)
        process.suspend()
        assert await trouble(rig) == "the scheduler does not answer"
        with pytest.raises(UnavailableError, match="does not answer"):
            await rig.runtime.slots()
        async with rig.runtime.generate([new]) as second:
            later = await take_tokens(second, 5)
            process.resume()  # and it places the new request, on a slot that is busy by now
            assert sum(status.is_processing for status in await old.statuses.remote()) == 2
            await old.take.remote([Release(running.id), Release(new.id)], False)
            later += [output async for output in second]
        outputs += [output async for output in first]
    assert drawn(outputs) == rig.cold(running) and drawn(later) == rig.cold(new)
    assert rig.runtime.health().ready_replicas == 1
    await kill(old)


async def test_a_replaced_slot_that_wakes_overwrites_no_file(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(rig.runtime.supervisor.actors, "kill", lambda _: None)
    await rig.run(rig.make_request(prompt(4), slot_id=0))
    await rig.settled_regions()
    (process := await process_of(rig.replica.slots[0])).suspend()
    with pytest.raises(GenerationError, match="slot 0 is frozen"):
        await rig.runtime.save_slot(0, b"", path := tmp_path / "slot")
    await rig.run(rig.make_request(prompt(5, 100), slot_id=0))
    await rig.runtime.save_slot(0, b"", path)
    saved = path.read_bytes()
    process.resume()
    await gone(process)
    assert path.read_bytes() == saved


async def test_busy_actors_are_not_replaced(rig):
    busy_s = rig.runtime.supervisor.actors.timeout_s + 3

    def work(_):
        until = time.monotonic() + busy_s
        while time.monotonic() < until:
            sum(range(10_000))
            time.sleep(0.001)

    actors = rig.runtime.supervisor.scheduler, rig.replica.slots[0]
    await asyncio.gather(*(actor.__ray_call__.remote(work) for actor in actors))
    assert (
        rig.runtime.supervisor.scheduler,
        rig.replica.slots[0],
    ) == actors and rig.runtime.health().ready_replicas == 1


async def test_prompts_are_computed_while_the_disk_hangs_and_restored_once_it_answers(rig):
    slot = rig.replica.slots[0]
    await rig.put_on_disk_alone(prompt(6, 300))
    await rig.put_on_disk_alone(prompt(7, 300))
    await rig.put_on_disk_alone(prompt(8, 300))
    await slot.__ray_call__.remote(lambda actor: setattr(actor, "_disk_timeout_s", 1))
    async with rig.intercepted("read", lambda _: "hang", slot_ids=[0]) as reads:
        assert [await rig.cached_tokens(prompt(seed, 300), slot_id=0) for seed in (6, 7)] == [0, 0]
        assert await reads() == 1
    await eventually(lambda: slot.__ray_call__.remote(lambda actor: actor._slot._restores), bool)
    assert await rig.cached_tokens(prompt(8, 300), slot_id=0) == 299


async def test_slot_actions_fail_while_the_disk_hangs_and_work_once_it_answers(rig, tmp_path):
    def hang(actor):
        def flush(_):
            actor.gate.wait()

        actor.gate, actor.fsync, os.fsync, actor._disk_timeout_s = threading.Event(), os.fsync, flush, 0.1

    def answer(actor):
        os.fsync, actor._disk_timeout_s = actor.fsync, 20
        actor.gate.set()

    slot, runtime, path = rig.replica.slots[0], rig.runtime, tmp_path / "slot"
    await rig.run(rig.make_request(prompt(9), slot_id=0))
    saved = await runtime.save_slot(0, b"", path)
    await slot.__ray_call__.remote(hang)
    async with asyncio.timeout(60):
        for action in (runtime.save_slot, runtime.restore_slot):
            with pytest.raises(UnavailableError, match="the disk has not answered"):
                await action(0, b"", path)
        assert drawn(await rig.run(request := rig.make_request(prompt(10), slot_id=0))) == rig.cold(request)
        await slot.__ray_call__.remote(answer)
        assert await runtime.restore_slot(0, b"", path) == saved


async def test_a_slot_file_that_cannot_be_opened_in_time_is_refused(rig, tmp_path, monkeypatch):
    gate = threading.Event()
    monkeypatch.setattr("warmslot.actors.supervision.runtime.SlotFile", lambda _: gate.wait(60))
    monkeypatch.setattr(rig.runtime, "settings", rig.runtime.settings.updated(device_timeout_s=1))
    with pytest.raises(UnavailableError, match="the disk has not answered for 1 s"):
        await rig.runtime.restore_slot(0, b"", tmp_path / "slot")
    gate.set()


async def test_a_dead_device_takes_its_frozen_child_along_and_the_server_goes_on(rig):
    def start_a_stage(_):
        import subprocess

        return subprocess.Popen(["sleep", "300"]).pid

    (stage := psutil.Process(await rig.replica.device.__ray_call__.remote(start_a_stage))).suspend()
    (await process_of(rig.replica.device)).kill()
    await gone(stage)
    assert drawn(await rig.run(request := rig.make_request(prompt(0)))) == rig.cold(request)
