"""Queueing, reuse, cancellation and back-pressure, through real actors."""

import asyncio
import logging
import time

import psutil
import pytest

from tests.runtime.harness import ENDLESS, SLOTS, drawn, eventually, process_of, prompt, suspended, take_tokens, tokens
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.engine.sequence import MAX_LEAD_TOKENS
from warmslot.scheduler.messages import QueueFullError, SlotStatus
from warmslot.scheduler.placement import Placement
from warmslot.scheduler.plan import ReusePlan
from warmslot.scheduler.queue import Queue

pytestmark = pytest.mark.asyncio(loop_scope="module")

CLEARED = [SlotStatus(slot_id, is_processing=False, cached_tokens=0) for slot_id in range(SLOTS)]


async def assert_cleared_and_usable(rig):
    assert await rig.runtime.slots() == CLEARED
    assert [tuple(region) for region in await rig.settled_regions()] == [(0, (), 0)] * SLOTS
    request = rig.make_request(prompt(0))
    outputs = await rig.run(request)
    assert drawn(outputs) == rig.cold(request)


async def test_a_request_reports_its_prefill_and_then_its_tokens(rig):
    request = rig.make_request(prompt(0, 40), 3 * MAX_LEAD_TOKENS)
    outputs = await rig.run(request)
    assert [(output.read_tokens, output.token) for output in outputs[:2]] == [(16, None), (32, None)]
    assert drawn(outputs) == rig.cold(request)
    assert [output.finish for output in outputs] == [None] * (len(outputs) - 1) + ["limit"]


async def test_requests_beyond_the_slots_queue_in_order_and_equal_lone_runs(rig):
    requests = [rig.make_request(prompt(seed % 4, 20 + 9 * seed), 30, seed) for seed in range(4 * SLOTS)]
    outputs = await rig.run(*requests)
    for request in requests:
        assert drawn(output for output in outputs if output.request_id == request.id) == rig.cold(request)
    started, finished = set(), 0
    for output in outputs:
        assert output.request_id - requests[0].id < SLOTS + finished
        started.add(output.slot_id)
        finished += bool(output.finish)
    assert started == set(range(SLOTS))


@pytest.mark.parametrize("ending", ["finish", "stop"])
async def test_a_turn_sent_at_once_finds_its_slot_and_its_cache(rig, ending):
    history = prompt(0)
    history += tokens(await rig.run(rig.make_request(history, slot_id=1)))
    turns = []
    for turn in range(25):
        request = rig.make_request(history + prompt(turn, 3), 4 if ending == "finish" else ENDLESS)
        async with rig.runtime.generate([request]) as stream:
            outputs = await take_tokens(stream, 4)
            stream.stop(request.id)
            assert [output async for output in stream] == []
        assert (outputs[-1].slot_id, outputs[-1].cached_tokens) == (1, len(history) - 1)
        history = request.prompt + tokens(outputs)
        turns.append(drawn(outputs))
    assert turns[-1] == rig.cold(rig.make_request(request.prompt, 4))
    assert (await rig.settled_regions())[1].cached_tokens == len(history) - 1


async def test_any_slot_reuses_any_prefix_of_its_own_tenant(rig):
    async def place(tokens, **fields):
        outputs = await rig.run(request := rig.make_request(tokens, **fields))
        assert drawn(outputs) == rig.cold(request)
        return outputs[-1].slot_id, outputs[-1].cached_tokens

    assert [await place(prompt(seed, length)) for seed, length in enumerate((200, 90, 150))] == [(0, 0), (1, 0), (2, 0)]
    assert await place(prompt(0, 200)[:170] + prompt(9)) == (0, 170)
    assert await place(prompt(7)) == (1, 0)
    assert await place(prompt(1, 90), slot_id=0) == (0, 89)
    assert await place(prompt(2, 150), cache_prompt=False) == (2, 0)
    assert await place(prompt(2, 150), tenant=b"other") == (1, 0)
    assert [status.tenant for status in await rig.runtime.slots()] == [b"", b"other", b""]


async def test_the_scheduler_s_index_follows_the_device(rig, caplog):
    def indexed_pages():
        return rig.runtime.supervisor.scheduler.__ray_call__.remote(
            lambda actor: len(actor._scheduler.replicas[0].index)
        )

    await rig.run(rig.make_request(prompt(0, 200), slot_id=0))
    await eventually(indexed_pages, lambda pages: pages == 3)
    with caplog.at_level(logging.DEBUG, "warmslot.runtime"):
        await rig.run(request := rig.make_request(prompt(0, 200), slot_id=1))
    assert caplog.messages == [str(Placement(request.id, 1, "pinned", ReusePlan(cached_tokens=192, tier="device")))]
    await rig.runtime.erase_slot(1, b"")
    await eventually(indexed_pages, lambda pages: pages == 0)


async def test_choices_share_one_prefill(rig):
    shared = prompt(0, 300)
    requests = [rig.make_request(shared, seed=seed) for seed in range(2 * SLOTS)]
    outputs = await rig.run(*requests)
    assert sum(300 - output.cached_tokens for output in outputs if output.finish) < 300 + len(requests)
    for request in requests:
        assert drawn(output for output in outputs if output.request_id == request.id) == rig.cold(request)


async def test_a_pinned_request_waits_for_its_slot(rig):
    holder, pinned = rig.make_request(prompt(0), ENDLESS, slot_id=2), rig.make_request(prompt(0), slot_id=2)
    async with rig.runtime.generate([holder]) as holding, rig.runtime.generate([pinned]) as waiting:
        await take_tokens(holding, 1)
        assert (await rig.run(rig.make_request(prompt(1))))[-1].slot_id == 0
        assert not waiting.ready()
        holding.stop(holder.id)
        outputs = [output async for output in waiting]
    assert (outputs[-1].slot_id, outputs[-1].cached_tokens) == (2, 39) and drawn(outputs) == rig.cold(pinned)


async def test_reading_a_prompt_without_a_reply_caches_all_of_it(rig):
    assert tokens(await rig.run(rig.make_request(prompt(0), 0))) == []
    assert (await rig.run(rig.make_request([*prompt(0), 5, 6])))[-1].cached_tokens == 40


async def test_stopping_one_request_leaves_the_others_running(rig):
    stopped, other = rig.make_request(prompt(0), ENDLESS), rig.make_request(prompt(1), 200)
    outputs = []
    async with rig.runtime.generate([stopped, other]) as stream:
        async for output in stream:
            outputs.append(output)
            if output.request_id == stopped.id and output.token is not None:
                stream.stop(stopped.id)
    assert len(tokens(output for output in outputs if output.request_id == stopped.id)) == 1
    assert drawn(output for output in outputs if output.request_id == other.id) == rig.cold(other)


async def test_a_request_waits_for_its_reader_and_holds_up_no_other(rig):
    unread = rig.make_request(prompt(0), 2 * MAX_LEAD_TOKENS)
    async with rig.runtime.generate([unread]) as stream:
        await eventually(rig.runtime.slots, lambda slots: slots[0].decoded_tokens == MAX_LEAD_TOKENS)
        await rig.run(rig.make_request(prompt(1), 50))
        assert (await rig.runtime.slots())[0] == SlotStatus(
            0, True, 40 + MAX_LEAD_TOKENS - 1, unread.id, unread.sampling, unread.max_tokens, MAX_LEAD_TOKENS
        )
        assert drawn([output async for output in stream]) == rig.cold(unread)


async def test_the_device_steps_on_while_the_front_end_reads_nothing(rig):
    def block_the_event_loop_until_all_pause():
        deadline = time.monotonic() + 60
        ask, regions = rig.replica.device.ask.remote, Command(DeviceCommands.regions)
        while any(r.decoded_tokens < MAX_LEAD_TOKENS for r in ask(regions).future().result(60)):
            assert time.monotonic() < deadline

    # Over a megabyte of frames, which is more than the socket holds.
    requests = [rig.make_request(prompt(seed), MAX_LEAD_TOKENS + 1, top_logprobs=320) for seed in range(SLOTS)]
    async with rig.runtime.generate(requests) as stream:
        block_the_event_loop_until_all_pause()
        outputs = [output async for output in stream]
    assert drawn(output for output in outputs if output.request_id == requests[0].id) == rig.cold(requests[0])


async def test_a_full_queue_refuses_and_a_long_one_can_be_cancelled(rig):
    shared = prompt(0)
    async with rig.runtime.generate([rig.make_request(shared, ENDLESS) for _ in range(Queue.max_requests)]):
        with pytest.raises(QueueFullError, match=r"^the queue is full"):
            await rig.run(*[rig.make_request(shared) for _ in range(SLOTS + 1)])
    await assert_cleared_and_usable(rig)


async def test_a_refusal_reaches_only_its_own_request_in_a_batch(rig):
    calls, requests = rig.runtime.supervisor.calls, [rig.make_request(prompt(seed)) for seed in range(4)]
    too_many = [rig.make_request(prompt(9)) for _ in range(Queue.max_requests + SLOTS + 1)]
    with suspended(await process_of(rig.runtime.supervisor.scheduler)):
        submissions = [[requests[0]], [requests[1]], too_many, [requests[2]], [requests[3]]]
        runs = asyncio.gather(*(rig.run(*each) for each in submissions), return_exceptions=True)
        await asyncio.sleep(0)
        assert len(calls._batch) >= 4
    answers = await runs
    assert isinstance(answers.pop(2), QueueFullError)
    assert list(map(drawn, answers)) == list(map(rig.cold, requests))
    await rig.clear_memory()


async def test_cancelling_before_the_scheduler_has_heard(rig):
    with suspended(await process_of(rig.runtime.supervisor.scheduler)), pytest.raises(TimeoutError):
        await asyncio.wait_for(rig.run(rig.make_request(prompt(0), ENDLESS)), 0.05)
    await assert_cleared_and_usable(rig)


async def test_cancelling_in_the_queue_leaves_the_running_request_alone(rig):
    running = rig.make_request(prompt(0), 2 * MAX_LEAD_TOKENS, slot_id=0)
    async with rig.runtime.generate([running]) as stream:
        async with rig.runtime.generate([rig.make_request(prompt(1), slot_id=0)]):
            pass
        assert drawn([output async for output in stream]) == rig.cold(running)
    assert (await rig.settled_regions())[0].cached_tokens == 40 + running.max_tokens - 1


async def test_cancelling_when_placed_but_not_begun(rig):
    await rig.run(rig.make_request(prompt(0)))
    with suspended(await process_of(rig.replica.slots[0])):
        async with rig.runtime.generate([rig.make_request(prompt(0), ENDLESS)]):
            assert (await rig.runtime.slots())[0].is_processing
    await assert_cleared_and_usable(rig)


async def test_cancelling_in_prefill_lets_a_retry_resume(rig):
    async with rig.runtime.generate([rig.make_request(prompt(0, 2000))]) as stream:
        while (await anext(stream)).read_tokens < 200:
            pass
    await assert_cleared_and_usable(rig)
    retry = rig.make_request(prompt(0, 2000), slot_id=2)
    outputs = await rig.run(retry)
    assert outputs[-1].cached_tokens >= 192 and drawn(outputs) == rig.cold(retry)


async def test_cancelling_while_decoding_clears_running_and_queued_choices(rig):
    async with rig.runtime.generate(
        [rig.make_request(prompt(0), ENDLESS, seed) for seed in range(2 * SLOTS)]
    ) as stream:
        await take_tokens(stream, 50)
    await assert_cleared_and_usable(rig)


async def test_cancelling_when_finished_but_unread(rig):
    async with rig.runtime.generate([rig.make_request(prompt(0), 8)]):
        await eventually(rig.regions, lambda regions: regions[0].cached_tokens == 40 + 7)
    await assert_cleared_and_usable(rig)


async def test_work_stops_without_waiting_for_ray(rig):
    scheduler = await process_of(rig.runtime.supervisor.scheduler)
    request = rig.make_request(prompt(0), ENDLESS)
    async with rig.runtime.generate([request]) as stream:
        await take_tokens(stream, 1)
        with suspended(scheduler):
            stream.cancel()
            regions = await eventually(rig.regions, lambda regions: not regions[0].decoded_tokens)
            assert regions[0].pages  # halted, but only its slot may clear it
    await assert_cleared_and_usable(rig)


async def test_cancellations_at_any_moment_cost_the_others_nothing(rig):
    async def impatient(seed):
        for attempt in range(15):
            with pytest.raises(TimeoutError):
                async with (
                    asyncio.timeout(attempt / 1000),
                    rig.runtime.generate([rig.make_request(prompt(seed), ENDLESS)]),
                ):
                    await asyncio.Future()

    async def patient(request):
        assert drawn(await rig.run(request)) == expected[request.id]

    requests = [rig.make_request(prompt(seed % 3), 40, seed) for seed in range(8)]
    expected = {request.id: rig.cold(request) for request in requests}
    await asyncio.gather(*map(impatient, range(4)), *map(patient, requests))


@pytest.mark.slow
async def test_nothing_grows_over_many_requests(rig):
    async def measure_after(requests):
        for first in range(0, requests, 10):
            await asyncio.gather(
                *[rig.run(rig.make_request(prompt(n % 200, 100), 2)) for n in range(first, first + 10)]
            )
        await rig.clear_memory()
        files = [path for path in rig.runtime.host.driver.folder.rglob("*") if path.is_file()]
        return sum(process.memory_info().rss for process in processes), sum(path.stat().st_size for path in files)

    processes = psutil.Process().children(recursive=True)
    memory, disk = await measure_after(200)
    later_memory, later_disk = await measure_after(1000)
    assert later_memory - memory < 3_000_000 and later_disk - disk < 10_000
