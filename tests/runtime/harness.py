"""A real runtime on a tiny model, and an engine without Ray to compare it with."""

import asyncio
import itertools
import os
import random
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil

from tests.server import poll_pause_s
from warmslot.actors.supervision.runtime import Runtime
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.engine.messages import Lease
from warmslot.errors import GenerationError
from warmslot.loading.builder import load_engine, plan_limits
from warmslot.loading.model import open_model
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.settings import DiskSettings, Settings
from warmslot.structured.manager import GrammarManager
from warmslot.structured.vocabulary import Vocabulary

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
    started_at = time.monotonic()
    async with asyncio.timeout(timeout_s):
        while True:
            if condition(answer := await ask()):
                return answer
            await asyncio.sleep(poll_pause_s(time.monotonic() - started_at))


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
        self.settings = Settings.of(model=str(model_folder), slots=slots, **settings)
        model = open_model(self.settings)
        self.weights, self.vocabulary = model.weights, Vocabulary.of(model.tokenizer)
        self.limits = plan_limits(self.weights, self.settings)
        self._engine = None
        self._leases = (Lease(0, 0, counter) for counter in itertools.count())

    async def __aenter__(self):
        limits = self.limits if self.settings.cluster.is_lone else None
        self.runtime = await Runtime.start(self.weights, limits, self.settings, self.vocabulary)
        self.replica = self.runtime.supervisor.replicas[0]
        return self

    async def __aexit__(self, *exception):
        await self.runtime.close()
        if self._engine:
            self._engine.close()
            self._engine = None

    def make_request(self, prompt, max_tokens=8, seed=1, top_logprobs=2, **fields):
        sampling = SamplingParams(seed=seed)
        return EngineRequest(
            self.runtime.new_request_id(), prompt, sampling, max_tokens, top_logprobs=top_logprobs, **fields
        )

    async def run(self, *requests):
        async with asyncio.timeout(120), self.runtime.generate(list(requests)) as stream:
            return [output async for output in stream]

    def cold(self, request):
        """What the request draws with no cache, no other request and no Ray."""
        if not self._engine:
            settings, grammars = (
                self.settings.updated(disk=DiskSettings()),
                GrammarManager(self.vocabulary, 1, lambda: None),
            )
            self._engine = load_engine(self.weights, self.limits, settings, grammars)
        self._engine.begin(next(self._leases), replace(request, cache_prompt=False))
        self._engine.acknowledge(request.id, self.limits.context_tokens)
        outputs = []
        while not (outputs and outputs[-1].finish):
            outputs += self._engine.step()
            assert not self._engine.take_failures()
        return drawn(outputs)

    async def whole(self):
        """Waits until every actor that has died has been replaced."""
        from ray.exceptions import RayError

        async def is_whole():
            supervisor = self.runtime.supervisor
            with suppress(RayError, GenerationError):
                if all(len(replica.open_slots) == self.settings.batch.slots for replica in supervisor.replicas):
                    await asyncio.gather(
                        *(process_of(slot) for replica in supervisor.replicas for slot in replica.slots)
                    )
                    await asyncio.gather(*(process_of(replica.device) for replica in supervisor.replicas))
                    return all(status.is_ready for status in await self.runtime.slots())
            return False

        await eventually(is_whole, bool, 120)

    async def regions(self):
        return await self.replica.device.ask.remote(Command(DeviceCommands.regions))

    async def settled_regions(self):
        """Once every command that has been sent has made its way through the scheduler and the slots."""

        def follow_the_commands(scheduler):  # calls from one actor to another keep their order
            import ray

            for slot in scheduler._slots.values():
                ray.get(slot.__ray_call__.remote(lambda actor: actor._link.flush()))

        self.runtime.supervisor.calls.flush()
        await self.runtime.supervisor.scheduler.__ray_call__.remote(follow_the_commands)
        return await self.regions()

    async def on_engine(self, question, replica=None):
        """Asks between two steps."""

        def ask(device):
            return device._loop.ask(Command(lambda commands: question(commands._engine))).result()

        return await (replica or self.replica).device.__ray_call__.remote(ask)

    async def saved(self):
        """Waits until no save is due or under way."""
        await self.settled_regions()
        await eventually(lambda: self.on_engine(lambda engine: len(engine.saves.unfinished)), lambda count: not count)

    async def clear_memory(self):
        """Empties the slots and the cache, after which every page must be free."""
        for slot_id in range(self.runtime.slot_count):
            async with asyncio.timeout(120), self.runtime.generate([self.make_request([1], slot_id=slot_id)]) as stream:
                await anext(stream)
        await self.saved()

        def evict_all(engine):
            while engine.cache.evict():
                pass
            return engine.pool.free_count

        for replica in self.runtime.supervisor.replicas:
            assert await self.on_engine(evict_all, replica) == self.limits.pages
        await self.saved()
