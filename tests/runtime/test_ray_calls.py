"""Ray carries a fixed few calls for each request, and none for a token."""

import asyncio
import time
from collections import Counter

import pytest

from tests.runtime.harness import prompt
from warmslot.engine.commands import INDEX_INTERVAL_S

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]


def start_counting(_=None):
    """Counts the actor calls that this process makes."""
    from ray.actor import ActorMethod

    def counted(method, *arguments, **named):
        calls[method._method_name] += 1
        return original(method, *arguments, **named)

    original, calls = ActorMethod.remote, Counter()
    ActorMethod.remote, counted.original, counted.calls = counted, original, calls


def stop_counting(_=None):
    from ray.actor import ActorMethod

    counted = ActorMethod.remote
    ActorMethod.remote = counted.original
    return counted.calls


async def calls_of(rig, request):
    actors = [rig.runtime.supervisor.scheduler, rig.replica.device, *rig.replica.slots]
    await asyncio.gather(*(actor.__ray_call__.remote(start_counting) for actor in actors))
    start_counting()
    try:
        await rig.run(request)
        await rig.settled_regions()
    finally:
        calls = stop_counting() - Counter(ask=1)  # the question that settles the regions
        others = await asyncio.gather(*(actor.__ray_call__.remote(stop_counting) for actor in actors))
    return sum(others, calls)


@pytest.mark.parametrize("reply_tokens", [1, 300])
@pytest.mark.parametrize("cache_reuse", [0, 16])
async def test_a_request_takes_the_same_few_calls_however_long_its_reply(rig, reply_tokens, cache_reuse):
    await rig.run(rig.make_request(text := prompt(0, 300), slot_id=0))
    await rig.settled_regions()
    started_at = time.monotonic()
    edited = rig.make_request(text[:100] + text[150:], reply_tokens, slot_id=0, cache_reuse=cache_reuse)
    calls = await calls_of(rig, edited)
    assert 2 <= calls.pop("take") - 2 <= 3 + -(-(time.monotonic() - started_at) // INDEX_INTERVAL_S)  # 2 are the slot's
    del calls["pulse"], calls["__ray_call__"]  # the liveness probes, and this test's own
    assert calls == ({"ask": 1, "tell": 1} if cache_reuse else {"tell": 2})
