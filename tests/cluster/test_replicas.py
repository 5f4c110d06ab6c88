"""Two replicas of a hybrid model on a private Ray: routing, moving KV, and losing parts in mid-stream."""

import asyncio
import random
from dataclasses import replace

import pytest
import pytest_asyncio

from tests.chaos.killing import kill_under_load
from tests.runtime.harness import Rig, drawn, eventually, process_of, prompt, take_tokens, tokens
from tests.tiny_models import write_tiny_model
from warmslot.errors import GenerationError, UnavailableError
from warmslot.requests import SOURCES, Grammar, ReasoningBudget, SamplingParams

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("replicas"), "qwen3_5")
    async with Rig(folder, slots=2, replicas=2, device="cpu", device_timeout_s=5, move_rate_mb=100_000) as rig:
        yield rig


@pytest_asyncio.fixture(loop_scope="module")
async def rig(shared_rig):
    await shared_rig.whole()
    return shared_rig


async def slow_prefill(rig):
    """As on a real model, where moving KV beats computing it."""

    def set_cost(actor):
        actor._scheduler.router.token_s, actor._scheduler.router.request_s = 0.01, 100
        actor._scheduler.router.learn = lambda _: None

    await rig.runtime.supervisor.scheduler.__ray_call__.remote(set_cost)


async def test_a_conversation_stays_with_its_cache_and_its_kv_follows_it_from_a_full_replica(rig):
    await slow_prefill(rig)
    history = prompt(1, 700)
    history += tokens(await rig.run(rig.make_request(history, slot_id=2)))
    outputs = await rig.run(rig.make_request(history := history + prompt(2, 20)))
    assert outputs[-1].slot_id == 2 and outputs[-1].cached_tokens >= 700
    history += tokens(outputs)

    async with rig.runtime.generate([rig.make_request(prompt(3), -1, slot_id=slot_id) for slot_id in (2, 3)]):
        outputs = await rig.run(request := rig.make_request(history + prompt(4, 20)))
    assert outputs[-1].slot_id < 2 and outputs[-1].cached_tokens >= len(history) - 8
    assert outputs[-1].sources[SOURCES.index("replica")] == outputs[-1].cached_tokens
    assert drawn(outputs) == rig.cold(request)


async def test_a_burst_spreads_out_and_its_prefix_is_computed_once(rig):
    await slow_prefill(rig)
    shared = prompt(5, 1500)
    outputs = await rig.run(*(requests := [rig.make_request(shared, 20, seed) for seed in range(4)]))
    lasts = [output for output in outputs if output.finish]
    assert {last.slot_id for last in lasts} == {0, 1, 2, 3}
    assert sum(1500 - last.cached_tokens for last in lasts) < 1600
    for request in requests:
        assert drawn(output for output in outputs if output.request_id == request.id) == rig.cold(request)


def hard_requests(rig):
    """Each has state beside its tokens."""
    budget = ReasoningBudget(60, "", "!", "enough!")
    return [
        replace(rig.make_request(prompt(6), 150), sampling=SamplingParams(seed=1, mirostat=2, mirostat_eta=0.5)),
        replace(
            rig.make_request(prompt(7), 150), sampling=SamplingParams(seed=2, dry_multiplier=2, repeat_penalty=1.3)
        ),
        rig.make_request(prompt(8), 150, grammar=Grammar('start: /[a-f]{70}/ "-" /[0-9]{200}/')),
        rig.make_request(prompt(9), 150, reasoning_budget=budget),
    ]


@pytest.mark.parametrize("target", ["slots", "device", "scheduler"])
async def test_streams_carry_on_unchanged_and_the_part_comes_back(rig, target):
    supervisor, requests = rig.runtime.supervisor, hard_requests(rig)
    actors = {"slots": [each.slots[0] for each in supervisor.replicas], "device": [rig.replica.device]}
    processes = [await process_of(actor) for actor in actors.get(target, [supervisor.scheduler])]
    async with asyncio.timeout(120), rig.runtime.generate(requests) as stream:
        outputs = await take_tokens(stream, 120)
        for process in processes:
            process.kill()
        outputs += [output async for output in stream]
    for request in requests:
        own = [output for output in outputs if output.request_id == request.id]
        assert drawn(own) == rig.cold(request) and own[-1].read_tokens == len(request.prompt)
    await rig.whole()
    slot_id = [output.slot_id for output in outputs if output.request_id == requests[0].id][-1]
    again = rig.make_request(
        requests[0].prompt + tokens(output for output in outputs if output.request_id == requests[0].id),
        slot_id=slot_id,
    )
    assert (await rig.run(again))[-1].cached_tokens > 150


async def test_a_frozen_device_is_noticed_and_replaced(rig):
    process, request = await process_of(rig.replica.device), rig.make_request(prompt(10), 200, slot_id=0)
    async with asyncio.timeout(120), rig.runtime.generate([request]) as stream:
        outputs = await take_tokens(stream, 20)
        process.suspend()
        health = await eventually(lambda: asyncio.sleep(0, rig.runtime.health()), lambda now: now.ready_replicas == 1)
        assert health.trouble == "replica 0: the device does not answer"
        outputs += [output async for output in stream]
    assert drawn(outputs) == rig.cold(request) and outputs[-1].slot_id >= 2
    await rig.whole()
    await eventually(lambda: asyncio.to_thread(process.is_running), lambda runs: not runs)


async def test_a_request_that_keeps_crashing_workers_is_failed_and_others_go_on(rig):
    poison, neighbour = rig.make_request(prompt(11), 1000), rig.make_request(prompt(12), 300)

    def arm(actor):
        import os

        begin = actor._slot.begin
        actor._slot.begin = lambda work, source_replica: (
            os._exit(1) if work.request.max_tokens == 1000 else begin(work, source_replica)
        )

    async def arm_and_add(slot_id, slot):
        await slot.__ray_call__.remote(arm)
        add_slot(slot_id, slot)

    supervisor, add_slot = rig.runtime.supervisor, rig.runtime.supervisor.add_slot
    supervisor.add_slot = lambda *arguments: supervisor.actors.supervise(arm_and_add(*arguments))
    await asyncio.gather(*(slot.__ray_call__.remote(arm) for each in supervisor.replicas for slot in each.slots))
    try:
        lost, outputs = await asyncio.gather(rig.run(poison), rig.run(neighbour), return_exceptions=True)
    finally:
        del rig.runtime.supervisor.add_slot
    assert isinstance(lost, GenerationError) and "died, and this request is given up" in str(lost)
    assert drawn(outputs) == rig.cold(neighbour)


async def test_with_nowhere_to_resume_a_request_ends_with_the_cause(rig, monkeypatch):
    supervisor = rig.runtime.supervisor
    monkeypatch.setattr(supervisor, "settings", supervisor.settings.updated(resume_timeout_s=1, model="/nowhere.gguf"))
    processes = [await process_of(replica.device) for replica in supervisor.replicas]
    async with asyncio.timeout(60), rig.runtime.generate([rig.make_request(prompt(13), -1)]) as stream:
        await take_tokens(stream, 5)
        for process in processes:
            process.kill()
        with pytest.raises(UnavailableError, match="within --resume-timeout: replica 0: "):
            await take_tokens(stream, 1000)
    assert rig.runtime.health().ready_replicas == 0
    with pytest.raises(UnavailableError):
        await rig.run(rig.make_request(prompt(13)))


async def test_a_few_kills_under_load_lose_no_request_and_leak_no_page(rig):
    kills, requests = await kill_under_load(rig, random.Random(0), 5)
    assert kills.total() == 5 and requests > 5
