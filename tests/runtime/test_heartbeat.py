"""When an actor counts as frozen. These actors answer when the test says so, and a tick is a few milliseconds."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from warmslot.actors.supervision import liveness
from warmslot.actors.supervision.liveness import Heartbeat, Starts
from warmslot.errors import GenerationError

TICK_S, TIMEOUT = 0.002, 15


class Actor:
    def __init__(self, starts=None, *, runs=True, timeout_s=TIMEOUT, is_reachable=lambda: True):
        self.runs = asyncio.Event()
        if runs:
            self.runs.set()
        self.pulse = SimpleNamespace(remote=self.runs.wait)
        self.watch = SimpleNamespace(remote=asyncio.Future)
        self.heartbeat = Heartbeat("the actor", self, starts or Starts())
        self.watching = asyncio.create_task(self.heartbeat.run(timeout_s, lambda: TICK_S, is_reachable))


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(liveness, "TICK_S", TICK_S)


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(TICK_S)


async def frozen_actor(**options):
    actor = Actor(**options)
    await ticks(3)
    assert actor.heartbeat.is_answering
    actor.runs.clear()
    return actor


async def test_silence_first_makes_an_actor_suspect_and_then_ends_its_calls():
    heartbeat = (await frozen_actor()).heartbeat
    while heartbeat.is_answering:
        await ticks(1)
    assert not heartbeat.is_stopped
    with pytest.raises(GenerationError, match="the actor is frozen: it has not answered for 15 s"):
        await heartbeat.answer(asyncio.Future(), GenerationError, "it died")


async def test_short_silences_do_not_add_up():
    actor = await frozen_actor()
    for _ in range(6):
        await ticks(TIMEOUT // 2)
        actor.runs.set()
        await ticks(2)
        assert actor.heartbeat.is_answering
        actor.runs.clear()


async def test_the_time_for_which_the_front_end_is_stopped_does_not_count():
    actor = await frozen_actor()
    await ticks(2)
    time.sleep(10 * TIMEOUT * TICK_S)  # noqa: ASYNC251
    await ticks(2)
    assert not actor.heartbeat.is_stopped


async def test_silence_counts_only_while_the_node_answers():
    node_answers = False
    actor = await frozen_actor(is_reachable=lambda: node_answers)
    await ticks(3 * TIMEOUT)
    assert not actor.heartbeat.is_stopped
    node_answers = True
    assert "frozen" in await actor.heartbeat.end()


async def test_an_actor_that_answers_other_calls_is_alive():
    heartbeat = (await frozen_actor()).heartbeat
    for _ in range(3 * TIMEOUT):
        await heartbeat.guard(ticks(1))
    assert heartbeat.is_answering


async def test_without_a_timeout_only_the_start_has_a_deadline():
    starts = Starts()
    started, unborn = await frozen_actor(timeout_s=0), Actor(starts, runs=False, timeout_s=0)
    assert await unborn.heartbeat.end() == "Ray did not start the actor within 60 s"
    assert starts.is_stalled and started.heartbeat.is_answering


async def test_an_actor_waits_for_its_turn_as_long_as_others_start():
    starts = Starts()
    last = Actor(starts, runs=False)
    for _ in range(6):
        await ticks(liveness.START_TIMEOUT_S // 2)
        Actor(starts)
    assert not last.heartbeat.is_stopped and not last.heartbeat.is_answering
