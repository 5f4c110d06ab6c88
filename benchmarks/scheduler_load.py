"""Drives the scheduler actor through Ray until it saturates, in front of slot actors that only count their requests."""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

import psutil

from tests.tiny_models import write_tiny_model
from warmslot.actors.slot import SlotActor
from warmslot.actors.supervision.runtime import Runtime
from warmslot.loading.builder import plan_limits
from warmslot.loading.model import open_model
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.scheduler.messages import Release, make_queued_requests
from warmslot.settings import Settings

PROMPT_TOKENS, ROUND_REQUESTS = 1000, 4000


class CountingSlot(SlotActor):
    ended = 0

    def begin(self, *arguments):
        pass

    def end(self, release):
        self.ended += 1

    def count(self):
        return self.ended


async def _round(runtime, clients):
    """Returns once every slot has heard of the end of each of its requests."""
    supervisor, left = runtime.supervisor, iter(range(ROUND_REQUESTS))

    async def ended():
        return sum(await asyncio.gather(*(slot.count.remote() for slot in supervisor.replicas[0].slots)))

    async def client(seed):
        prompt = random.Random(seed).choices(range(300), k=PROMPT_TOKENS)
        (first,) = make_queued_requests([EngineRequest(0, prompt, SamplingParams(seed=0))], runtime.cache_info.identity)
        for _ in left:
            queued = first._replace(request=EngineRequest(runtime.new_request_id(), [], first.request.sampling))
            await supervisor.submit([queued])
            supervisor.release([Release(queued.id, PROMPT_TOKENS, [1])])

    wanted = await ended() + ROUND_REQUESTS
    await asyncio.gather(*map(client, range(clients)))
    while await ended() < wanted:  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def _measure(folder, slots, rounds):
    settings = Settings.of(model=str(folder), device="cpu", slots=slots)
    weights = open_model(settings).weights
    runtime = await Runtime.start(weights, plan_limits(weights, settings), settings)
    try:
        (scheduler,) = (each for each in psutil.Process().children(recursive=True) if "Scheduler" in each.name())
        for _ in range(rounds):
            began, used_s = time.perf_counter(), sum(scheduler.cpu_times()[:2])
            await _round(runtime, slots)
            elapsed_s, used_s = time.perf_counter() - began, sum(scheduler.cpu_times()[:2]) - used_s
            print(f"{ROUND_REQUESTS / elapsed_s:,.0f} requests a second, on {used_s / elapsed_s:.2f} of a core")
    finally:
        await runtime.close()


def main():
    from benchmarks import scheduler_load  # so that Ray finds the class under this name
    from warmslot.actors.supervision import replica

    parser = argparse.ArgumentParser("python -m benchmarks.scheduler_load", description=__doc__)
    parser.add_argument("--slots", type=int, default=32, help="each has a client (default: 32)")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    replica.SlotActor = scheduler_load.CountingSlot
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(_measure(write_tiny_model(Path(scratch)), options.slots, options.rounds))


if __name__ == "__main__":
    main()
