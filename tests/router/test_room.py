"""Which models make room for which, on a machine of 100 bytes whose models have no actors."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from warmslot.api.http.errors import ApiError
from warmslot.api.router import manager, room
from warmslot.api.router.manager import ModelManager
from warmslot.api.router.served_model import ServedModel
from warmslot.engine.messages import MemoryUse
from warmslot.errors import NotEnoughMemoryError
from warmslot.settings import ModelListing, Settings

CACHE_BYTES = 10


class Machine:
    sleep_s = 0.001

    def __init__(self, sizes):
        self.sizes, self.runtimes, self.starts = sizes, [], []

    def require(self, name):
        used = sum(each.use.host_bytes + each.use.cache_bytes for each in self.runtimes if each.name != name)
        if (missing := used + self.sizes[name] - 100) > 0:
            raise NotEnoughMemoryError("too large", missing)

    def status(self):
        states = {each.name: "loaded" if each.is_awake else "asleep" for each in self.models.models if each.app}
        return " ".join(f"{name}:{state}" for name, state in states.items())

    def using(self, name):
        return self.models.using(self.models.find(name), may_load=True)

    async def use(self, *names):
        for name in names:
            async with self.using(name):
                pass


class StandInRuntime:
    def __init__(self, machine, name):
        self.machine, self.name, self.lost = machine, name, asyncio.Future()
        self.use = MemoryUse(host_bytes=machine.sizes[name])

    async def sleep(self):
        await asyncio.sleep(self.machine.sleep_s)
        self.use = MemoryUse(cache_bytes=CACHE_BYTES)

    async def wake(self, *room):
        assert self.use.cache_bytes, "it is not asleep yet"
        self.machine.require(self.name)
        self.use = MemoryUse(host_bytes=self.machine.sizes[self.name])

    async def memory_use(self):
        return self.use

    async def failure(self):
        return await self.lost

    async def close(self, cause):
        self.machine.runtimes.remove(self)


@pytest.fixture
async def machine(monkeypatch):
    @asynccontextmanager
    async def running(most, **sizes):
        machine, settings = Machine(sizes), Settings.of(models_dir="models", models_max=most)

        async def choose_device(served, room):
            machine.require(served.name)

        async def start_actors(served, room, host):
            machine.require(served.name)
            machine.starts.append(served.name)
            machine.runtimes.append(runtime := StandInRuntime(machine, served.name))
            served._runtime = runtime
            return SimpleNamespace(runtime=runtime, names=[served.name])

        monkeypatch.setattr(ServedModel, "open", lambda served: asyncio.sleep(0))
        monkeypatch.setattr(ServedModel, "_choose_device", choose_device)
        monkeypatch.setattr(ServedModel, "_start_actors", start_actors)
        monkeypatch.setattr(manager, "release_garbage", lambda is_unloading: None)
        machine.models = ModelManager(settings, lambda: [ModelListing(name, settings) for name in sizes])
        async with asyncio.timeout(10):
            yield machine
            await machine.models.close()
        assert not machine.runtimes

    async with AsyncExitStack() as stack:
        yield lambda most, **sizes: stack.enter_async_context(running(most, **sizes))


def pause():
    return asyncio.sleep(0.03)


async def test_the_least_recently_used_idle_model_makes_room_by_count(machine):
    it = await machine(2, a=1, b=1, c=1)
    await it.use("a", "b", "a", "c")
    assert it.status() == "a:loaded b:asleep c:loaded"
    async with it.using("a"):
        await it.use("c", "b")
    assert it.status() == "a:loaded b:loaded c:asleep" and it.starts == ["a", "b", "c"]


async def test_memory_is_freed_by_sleep_first_and_then_by_closing(machine):
    it = await machine(0, a=40, b=40, c=40, large=85)
    await it.use("a", "b", "c")
    assert it.status() == "a:asleep b:loaded c:loaded"
    await it.use("large")
    assert it.status() == "c:asleep large:loaded"


@pytest.mark.parametrize("most", [0, 1])
async def test_a_model_that_can_never_fit_costs_the_others_nothing(machine, most):
    it = await machine(most, a=40, huge=101)
    await it.use("a")
    with pytest.raises(ApiError, match="model huge failed to load: too large"):
        await it.use("huge")
    assert it.status() == "a:loaded" and it.models.find("huge").status == "unloaded"


@pytest.mark.parametrize("most", [0, 1])
async def test_requests_wait_for_a_busy_model_in_order_and_share_a_load(machine, most):
    it = await machine(most, a=60, b=60, c=60)
    async with it.using("a"):
        waiting = [asyncio.create_task(it.use(name)) for name in "bcbb"]
        await pause()
        assert it.status() == "a:loaded" and it.models.find("b").status == "loading"
    await asyncio.gather(*waiting)
    assert it.starts == ["a", "b", "c"] and it.status() == "a:asleep b:asleep c:loaded"


async def test_a_client_that_leaves_the_queue_evicts_nobody(machine):
    it = await machine(1, a=1, b=1)
    async with it.using("a"):
        waiting = asyncio.create_task(it.use("b"))
        await pause()
        waiting.cancel()
        await pause()
    await pause()
    assert it.status() == "a:loaded" and it.models.find("b").status == "unloaded"


async def test_a_model_that_is_never_idle_cannot_keep_another_out(machine, monkeypatch):
    monkeypatch.setattr(room, "PATIENCE_S", 0.01)
    it = await machine(1, a=1, b=1)
    async with it.using("a"):
        waiting = [asyncio.create_task(it.use("b"))]
        await pause()
        waiting.append(asyncio.create_task(it.use("a")))
        await pause()
        assert not any(each.done() for each in waiting) and it.status() == "a:loaded"
    await asyncio.gather(*waiting)
    assert it.status() == "a:loaded b:asleep"


async def test_only_so_many_models_sleep(machine, monkeypatch):
    monkeypatch.setattr(room, "MAX_SLEEPING", 2)
    it = await machine(1, a=1, b=1, c=1, d=1)
    await it.use(*"abcd")
    assert it.status() == "b:asleep c:asleep d:loaded"


async def test_unloading_waits_for_open_requests_and_fails_those_that_wait_for_a_load(machine):
    it = await machine(1, a=1, b=1)
    async with it.using("a"):
        waiting = asyncio.create_task(it.use("b"))
        await pause()
        await it.models.unload(it.models.find("b"))
        with pytest.raises(ApiError, match="was unloaded while it was loading"):
            await waiting
        unloading = asyncio.create_task(it.models.unload(it.models.find("a")))
        await pause()
        assert it.status() == "a:loaded"
    await unloading
    assert not it.runtimes


async def test_a_model_falls_asleep_before_it_wakes_although_the_load_that_asked_is_cancelled(machine):
    it = await machine(1, a=1, b=1)
    await it.use("a")
    it.sleep_s = 0.1
    it.models.load(it.models.find("b"))
    await pause()
    await it.models.unload(it.models.find("b"))
    await it.use("a")
    assert it.status() == "a:loaded" and it.starts == ["a"]


async def test_a_lost_model_is_loaded_anew_by_the_next_request(machine):
    it = await machine(0, a=1, b=1)
    await it.use("a", "b")
    it.runtimes[0].lost.set_result("it crashed")
    await pause()
    assert it.status() == "b:loaded" and it.models.find("a").failure == "it crashed"
    await it.use("a")
    assert it.starts == ["a", "b", "a"] and not it.models.find("a").failure
