"""What a fault costs, and whom."""

import asyncio

import pytest

from tests.runtime.harness import drawn, eventually, process_of, prompt, suspended
from warmslot.engine.commands import Begin, Command, DeviceCommands
from warmslot.engine.messages import Lease
from warmslot.engine.sequence import MAX_LEAD_TOKENS
from warmslot.engine.start import SequenceStart
from warmslot.errors import GenerationError
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.scheduler.messages import make_queued_requests

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]


async def lease_of(slot):
    return await slot.__ray_call__.remote(lambda actor: actor._slot._lease)


async def pages_in_use(rig):
    """By slots: the others are free, or cached and free to take."""
    return await rig.on_engine(lambda e: e.pool.size - e.pool.free_count - e.cache.device_pages + e.cache.held_pages)


async def assert_powerless(rig, lease):
    before = await rig.settled_regions()
    (queued,) = make_queued_requests([rig.make_request(prompt(8))], rig.replica.cache_info.identity)
    for command in (
        Begin(lease, SequenceStart.of(queued.request, queued.prompt, rig.settings.disk, has_state=False)),
        Command(DeviceCommands.end, lease, 0),
        Command(DeviceCommands.erase, lease, b"", b""),
    ):
        await rig.replica.device.tell.remote(command)
    assert await rig.regions() == before


async def test_an_old_lease_can_neither_write_nor_clear(rig):
    await rig.run(rig.make_request(prompt(0), slot_id=0))
    ended = await lease_of(rig.replica.slots[0])
    await assert_powerless(rig, ended)

    request = rig.make_request(prompt(0), 2 * MAX_LEAD_TOKENS, slot_id=0)
    async with rig.runtime.generate([request]) as stream:
        await eventually(rig.regions, lambda regions: regions[0].decoded_tokens == MAX_LEAD_TOKENS)
        await assert_powerless(rig, ended)
        assert drawn([output async for output in stream]) == rig.cold(request)


async def test_killing_a_busy_slot_frees_its_pages_and_its_request_goes_on_in_its_successor(rig):
    await rig.run(rig.make_request(prompt(2, 100), slot_id=2))
    doomed, bystander = rig.make_request(prompt(0, 200), 400, slot_id=0), rig.make_request(prompt(1), 300, slot_id=1)
    queued = rig.make_request(prompt(0, 200), 2 * MAX_LEAD_TOKENS, slot_id=0)
    async with rig.runtime.generate([doomed]) as lost, rig.runtime.generate([bystander]) as unharmed:
        before = await eventually(rig.regions, lambda r: r[0].decoded_tokens == r[1].decoded_tokens == MAX_LEAD_TOKENS)
        old_lease, used_before = await lease_of(rig.replica.slots[0]), await pages_in_use(rig)

        (await process_of(rig.replica.slots[0])).kill()
        after = await eventually(rig.regions, lambda regions: not regions[0].pages)
        assert after[1:] == before[1:] and await pages_in_use(rig) == used_before - len(before[0].pages)
        assert drawn([output async for output in lost]) == rig.cold(doomed)
        assert drawn([output async for output in unharmed]) == rig.cold(bystander)

    outputs = await rig.run(queued)
    assert drawn(outputs) == rig.cold(queued) and outputs[-1].cached_tokens >= 192  # its full pages stay cached
    assert (await lease_of(rig.replica.slots[0])).incarnation == old_lease.incarnation + 1
    await assert_powerless(rig, Lease(0, old_lease.incarnation, 10**6))


async def test_killing_an_idle_slot_empties_it_each_time_and_loses_no_cache(rig):
    await rig.run(rig.make_request(prompt(2), slot_id=2))
    for cached_tokens in (0, 39):
        assert (await rig.run(rig.make_request(prompt(1), slot_id=1)))[-1].cached_tokens == cached_tokens
        before = await rig.settled_regions()
        (await process_of(rig.replica.slots[1])).kill()
        after = await eventually(rig.regions, lambda regions: not regions[1].cached_tokens)
        assert after[2] == before[2] and after[2].cached_tokens
    await rig.run(rig.make_request(prompt(1), slot_id=1))


async def test_a_request_that_a_dying_slot_never_began_runs_elsewhere(rig):
    slot, request = await process_of(rig.replica.slots[0]), rig.make_request(prompt(0))
    with suspended(slot):
        async with rig.runtime.generate([request]) as stream:
            assert (await rig.runtime.slots())[0].request_id == request.id
            slot.kill()
            outputs = [output async for output in stream]
    assert outputs[-1].slot_id == 1 and drawn(outputs) == rig.cold(request)


async def test_a_failing_step_fails_its_requests_and_the_device_goes_on(rig):
    def break_one_step(actor):
        runner = actor._loop._engine.cache.runner

        def fail(batch):
            del runner.compute
            raise MemoryError("no room")

        runner.compute = fail

    await rig.replica.device.__ray_call__.remote(break_one_step)
    with pytest.raises(GenerationError, match="no room"):
        await rig.run(rig.make_request(prompt(0)))
    request = rig.make_request(prompt(0))
    assert drawn(await rig.run(request)) == rig.cold(request)


async def test_a_request_that_cannot_begin_fails_alone(rig):
    running = rig.make_request(prompt(1), 300, slot_id=1)
    unusable = EngineRequest(
        rig.runtime.new_request_id(), prompt(0), SamplingParams(samplers=("unheard_of",)), slot_id=0
    )
    async with rig.runtime.generate([running]) as stream:
        with pytest.raises(GenerationError, match="unheard_of"):
            await rig.run(unusable)
        assert drawn([output async for output in stream]) == rig.cold(running)
    request = rig.make_request(prompt(0), slot_id=0)
    assert drawn(await rig.run(request)) == rig.cold(request)


async def test_slots_and_scheduler_import_nothing_heavy(rig):
    for actor in (rig.runtime.supervisor.scheduler, *rig.replica.slots):
        libraries = " ".join(region.path for region in (await process_of(actor)).memory_maps())
        assert "_raylet" in libraries
        assert not [name for name in ("/torch/", "/numba/", "/numpy/") if name in libraries]


async def test_an_idle_actor_seldom_wakes(rig):
    slot = await process_of(rig.replica.slots[2])
    before, started_at = slot.num_ctx_switches().voluntary, asyncio.get_running_loop().time()
    await asyncio.sleep(1)
    wakes_per_s = (slot.num_ctx_switches().voluntary - before) / (asyncio.get_running_loop().time() - started_at)
    assert wakes_per_s < 20  # of the main thread, which Ray would wake 100 times a second
