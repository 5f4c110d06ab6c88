"""Kills actors at random beside chats, each of whose replies must equal a cold, lone run."""

import asyncio
import signal
from collections import Counter
from contextlib import suppress

import psutil
from ray.exceptions import RayError

from tests.runtime.harness import drawn, process_of, prompt, tokens

CHATS = 6


async def kill_under_load(rig, rng, count, signals=(signal.SIGKILL,)):
    """Returns the kills by kind, and the number of requests."""
    supervisor, kills, replies = rig.runtime.supervisor, Counter(), []

    async def chat(system):
        history = system
        while kills.total() < count:
            request = rig.make_request(
                history + prompt(rng.randrange(200), 30), rng.randrange(20, 200), rng.randrange(1 << 30)
            )
            outputs = []
            async with asyncio.timeout(120), rig.runtime.generate([request]) as stream:
                async for output in stream:
                    outputs.append(output)
                    await asyncio.sleep(0.005)  # so that most kills find it in mid-reply
            replies.append((request, drawn(outputs)))
            history = request.prompt + tokens(outputs) if len(history) < 900 else system

    async def kill():
        while kills.total() < count:
            await asyncio.sleep(rng.uniform(0.2, 2))
            if ready := [replica for replica in supervisor.replicas if replica.open_slots]:
                replica, kind = rng.choice(ready), rng.choice(("slot", "slot", "device", "scheduler"))
                slot = rng.choice(list(replica.open_slots.values()))
                with suppress(RayError, psutil.NoSuchProcess):
                    process = await process_of({"slot": slot, "device": replica.device}.get(kind, supervisor.scheduler))
                    process.send_signal(signals[kills.total() % len(signals)])
                    kills[kind] += 1

    async with asyncio.TaskGroup() as tasks:
        for number in range(CHATS):
            tasks.create_task(chat(prompt(number % 2, 150)))
        tasks.create_task(kill())
    await rig.whole()
    await rig.clear_memory()  # which finds every page free
    assert not rig.runtime._streams and not rig.runtime._attempts._by_request
    for request, found in replies:
        assert found == await asyncio.to_thread(rig.cold, request), request.id
    return kills, len(replies)
