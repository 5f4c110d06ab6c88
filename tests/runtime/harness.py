"""A real runtime on a tiny model, and an engine without Ray to compare it with."""

import asyncio
import itertools
import os
import random
from contextlib import contextmanager
from dataclasses import replace

import psutil

from warmslot.actors.runtime import Runtime
from warmslot.engine.leases import Lease
from warmslot.engine.loading import load_engine, plan_capacity
from warmslot.jobs import Job, Sampling
from warmslot.models.model import open_model
from warmslot.settings import DiskSettings, Settings

SLOTS = 3
ENDLESS = -1


def prompt(seed, length=40):
    """Prompts of different seeds differ from their first token."""
    return [10 + seed, *random.Random(seed).choices(range(3, 300), k=length - 1)]


def drawn(outputs):
    return [(output.token, output.logprob, output.top) for output in outputs if output.token is not None]


def tokens(outputs):
    return [token for token, _, _ in drawn(outputs)]


async def take_tokens(stream, count):
    outputs = []
    while len(tokens(outputs)) < count:
        outputs.append(await anext(stream))
    return outputs


async def eventually(ask, condition, timeout_s=60):
    """Polls until the answer of `ask` meets the condition, and returns it."""
    async with asyncio.timeout(timeout_s):
        while True:
            if condition(answer := await ask()):
                return answer
            await asyncio.sleep(0.005)


async def process_of(actor):
    return psutil.Process(await actor.__ray_call__.remote(lambda _: os.getpid()))


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        if process.is_running():
            process.resume()


class Rig:
    def __init__(self, model_folder, slots=SLOTS, **settings):
        settings = {"context_tokens": 8192, "batch_tokens": 16, "threads": 1, "cache_ram_mb": 0} | settings
        self.settings = Settings(model=str(model_folder), slots=slots, **settings)
        self.weights = open_model(self.settings).weights
        self.capacity = plan_capacity(self.weights, self.settings)
        self._engine = None
        self._leases = (Lease(0, 0, counter) for counter in itertools.count())

    async def __aenter__(self):
        self.runtime = await Runtime.start(self.weights, self.capacity, self.settings)
        self.replica = self.runtime.replica
        return self

    async def __aexit__(self, *exception):
        await self.runtime.close()
        if self._engine:
            self._engine.close()
            self._engine = None

    def job(self, prompt, max_tokens=8, seed=1, top_logprobs=2, **fields):
        sampling = Sampling(seed=seed)
        return Job(self.runtime.new_job_id(), prompt, sampling, max_tokens, top_logprobs=top_logprobs, **fields)

    async def run(self, *jobs):
        async with asyncio.timeout(120), self.runtime.generate(list(jobs)) as stream:
            return [output async for output in stream]

    def cold(self, job):
        """What the job draws with no cache, no other job and no Ray."""
        self._engine = self._engine or load_engine(
            self.weights, self.capacity, replace(self.settings, disk=DiskSettings())
        )
        self._engine.begin(next(self._leases), replace(job, cache_prompt=False))
        self._engine.acknowledge(job.id, self.capacity.context_tokens)
        return drawn(output for outputs in iter(self._engine.step, []) for output in outputs)

    async def regions(self):
        return await self.replica.device.regions.remote()

    async def settled_regions(self):
        """Once every command that has been sent has made its way through the scheduler and the slots."""

        def follow_the_commands(scheduler):  # calls from one actor to another keep their order
            import ray

            for slot in scheduler._slots.values():
                ray.get(slot.__ray_call__.remote(lambda actor: actor._link.flush()))

        await self.replica.scheduler.__ray_call__.remote(follow_the_commands)
        return await self.regions()

    async def on_engine(self, question):
        """Asks between two steps."""

        def ask(device):
            return device._loop._ask(lambda: question(device._loop._engine)).result()

        return await self.replica.device.__ray_call__.remote(ask)

    async def saved(self):
        """Waits until no save is due or under way."""
        await self.settled_regions()

        def is_saving(device):
            desk = device._loop._desk
            return device._loop._ask(lambda: desk._collect_saves() or desk.is_saving).result()

        await eventually(lambda: self.replica.device.__ray_call__.remote(is_saving), lambda answer: not answer)

    async def clear_memory(self):
        """Empties the slots and the cache, after which every page must be free."""
        for slot_id in range(self.settings.slots):
            async with asyncio.timeout(120), self.runtime.generate([self.job([1], slot_id=slot_id)]) as stream:
                await anext(stream)
        await self.saved()

        def evict_all(engine):
            while engine.cache.evict():
                pass
            return engine.pool.free_count

        assert await self.on_engine(evict_all) == self.capacity.pages
        await self.saved()
