"""Loads the models that requests need, and puts idle ones to sleep. A server without a router has just one."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from warmslot.actors.supervision.host import RAY_DIED, RayHost
from warmslot.api.app_state import AppState, SharedState
from warmslot.api.http.errors import ApiError
from warmslot.api.monitoring.trace_file import TraceFile
from warmslot.api.router.room import RoomMaker
from warmslot.api.router.served_model import ServedModel
from warmslot.collector import release_garbage
from warmslot.errors import NotEnoughMemoryError, StartupError, WarmslotError
from warmslot.settings import ModelListing, Settings

log = logging.getLogger("warmslot.serve")

T = TypeVar("T")

ReadListings = Callable[[], Sequence[ModelListing]]
"""This reads a router's folder and presets. It blocks, and raises StartupError."""

MAX_WAITING_REQUESTS = 1024
_LISTED_NAMES = 100
_IDLE_CHECK_S = 0.25


class ModelManager:
    def __init__(
        self, settings: Settings, read_listings: ReadListings | None = None, shared: SharedState | None = None
    ) -> None:
        self.settings, self.is_router = settings, settings.router.is_router
        self.shared = shared or SharedState(TraceFile(settings.status.trace_path))
        self.is_ready = False  # a router's Ray has started, or the only model has loaded
        self.reloads = 0
        self.models: list[ServedModel] = []
        self._read_listings = read_listings or (
            lambda: [ModelListing((*settings.status.aliases, settings.source.given_name)[0], settings)]
        )
        self.host: RayHost | None = None  # if a router or front ends on nodes need a Ray that outlasts each model
        self._room = RoomMaker(lambda: list(self.models), settings.router.models_max, self.until)
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ordered: set[ServedModel] = set()  # these load even if no request waits for them
        self._reloading = asyncio.Lock()
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        for listing in self._read_listings():
            self._add(listing)

    @property
    def apps(self) -> list[AppState]:
        return [each.app for each in self.models if each.app]

    async def start(self) -> None:
        """Loads the only model, or starts a router's Ray and begins to load the models that its presets ask for."""
        if self.is_router or not isinstance(self.settings.http.front_ends, int):
            host = self.host = RayHost(self.settings, is_shared=self.is_router)
            await host.start()
            assert host.loss
            host.loss.add_done_callback(lambda _: self._fail(RAY_DIED))
        if self.is_router:
            log.info("routing among %d models: %s", len(self.models), self._names())
            for served in self.models:
                if served.listing.loads_on_startup:
                    self.load(served)
        elif error := await asyncio.shield(self.load(self.models[0])):
            raise error
        if self.is_router or self.settings.router.sleep_idle_s > 0:
            self._spawn(self._sleep_idle_models())
        self.is_ready = True

    async def failure(self) -> str:
        """Waits until the server cannot go on, and returns the cause."""
        return await asyncio.shield(self._failure)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        try:
            await asyncio.gather(*(served.close() for served in self.models))
        finally:
            if self.host:
                await self.host.close()

    def find(self, name: str) -> ServedModel:
        """Finds a model by its name or an alias."""
        if not name:
            raise ApiError(400, f"model name is missing from the request: this server has {self._names()}")
        by_name = [each for each in self.models if name == each.name]
        if found := by_name or [each for each in self.models if name in each.listing.settings.status.aliases]:
            return found[0]
        raise ApiError(404, f"model {name[:200]!r} not found: this server has {self._names()}")

    @asynccontextmanager
    async def using(self, served: ServedModel, may_load: bool) -> AsyncIterator[AppState]:
        """Waits until the model is awake, and keeps it so. A sleeping model wakes even without `may_load`."""
        if not served.is_awake or served.evictors:
            await self._wait_for(served, may_load)
        assert served.app
        served.active += 1
        try:
            yield served.app
        finally:
            served.active, served.used_at_s = served.active - 1, time.monotonic()
            self._note_change()

    def load(self, served: ServedModel) -> "asyncio.Task[Exception | None]":
        self._ordered.add(served)
        return self._begin_loading(served)

    async def unload(self, served: ServedModel) -> None:
        """Gives the model's requests its `stop_timeout_s` to finish, and frees all that it has."""
        await asyncio.shield(self._spawn(self._unload(served)))

    async def reload(self) -> None:
        """Reads the folder and the presets again, and unloads the models that have changed or gone."""
        await asyncio.shield(self._spawn(self._reload()))

    async def until(self, condition: Callable[[], object]) -> None:
        """Checks the condition whenever a model's state has changed, or a request has ended."""
        while not condition():
            await self._changed.wait()

    def _names(self) -> str:
        names = [each.name for each in self.models]
        more = [f"and {len(names) - _LISTED_NAMES} more"] if len(names) > _LISTED_NAMES else []
        return ", ".join([*names[:_LISTED_NAMES], *more]) or "no model"

    def _add(self, listing: ModelListing) -> None:
        self.models.append(ServedModel(listing, self.shared, self._note_change))

    async def _wait_for(self, served: ServedModel, may_load: bool) -> None:
        if sum(each.waiting for each in self.models) >= MAX_WAITING_REQUESTS:
            raise ApiError(429, f"{MAX_WAITING_REQUESTS} requests are waiting for a model", {"Retry-After": "5"})
        served.waiting += 1
        try:
            while not served.is_awake or served.evictors:
                if served.evictors:
                    await self.until(lambda: not served.evictors)
                    continue
                if served.status == "unloaded" and not may_load:
                    raise ApiError(400, f"model {served.name} is not loaded: POST /models/load loads it")
                await asyncio.wait([loading := self._begin_loading(served)])
                if loading.cancelled():
                    raise ApiError(503, f"model {served.name} was unloaded while it was loading")
                if error := loading.result():
                    status = 503 if isinstance(error, NotEnoughMemoryError) else 500
                    raise ApiError(status, f"model {served.name} failed to load: {served.failure}")
        finally:
            served.waiting -= 1
            self._note_change()

    def _begin_loading(self, served: ServedModel) -> "asyncio.Task[Exception | None]":
        def end(_: object) -> None:
            served.loading = None
            served.forget_files()
            self._ordered.discard(served)
            self._note_change()

        if not served.loading:
            served.loading = self._spawn(self._load(served))
            served.loading.add_done_callback(end)
            self._note_change()
        return served.loading

    async def _load(self, served: ServedModel) -> Exception | None:
        """Returns its error, since nobody may be waiting for it."""
        had = served.app
        try:
            if not had:
                if self.is_router:
                    log.info("loading %s", served.name)
                await served.open()
            await self._room.start(served, self.host, lambda: bool(served.waiting) or served in self._ordered)
        except Exception as error:
            served.failure = str(error) if isinstance(error, WarmslotError) else f"internal error: {error!r}"
            if self.is_router or self.is_ready:
                unexpected = None if isinstance(error, WarmslotError) else error
                log.error("%s failed to load: %s", served.name, served.failure, exc_info=unexpected)
            return error
        finally:
            if served.app and served.app is not had:
                self._spawn(self._watch(served, served.app))
        return None

    async def _watch(self, served: ServedModel, app: AppState) -> None:
        """A router, or a server whose model was asleep, survives the loss. The next request loads the model anew."""
        cause = await app.runtime.failure()
        if served.app is app and served.is_awake and not self.is_router:
            self._fail(cause)
        elif served.app is app and not served.loading:
            log.error("%s is lost: %s", served.name, cause)
            served.failure = cause
            await served.close(cause)
        if not self._failure.done():
            del app
            await served.memory_use()  # it waits until the actors have gone
            release_garbage(is_unloading=True)

    async def _unload(self, served: ServedModel) -> None:
        with served.emptying():
            if served.loading:
                served.loading.cancel()
                await asyncio.wait([served.loading])
            with suppress(TimeoutError):
                async with asyncio.timeout(served.listing.stop_timeout_s):
                    await self.until(lambda: not served.active)
            if served.app:
                log.info("unloading %s", served.name)
            served.adapters = None
            await served.close("the model was unloaded")

    async def _reload(self) -> None:
        async with self._reloading:
            try:
                listings = {each.name: each for each in await asyncio.to_thread(self._read_listings)}
            except StartupError as error:
                raise ApiError(500, f"the list of models is unchanged: {error}") from None
            outdated, gone = list[ServedModel](), list[ServedModel]()
            for served in list(self.models):
                if not (listing := listings.pop(served.name, None)):
                    listing = served.listing._replace(fault="it is no longer listed")
                    gone.append(served)
                if (listing.settings, listing.fault) != (served.listing.settings, served.listing.fault):
                    outdated.append(served)
                    served.failure = ""
                served.listing = listing
            for listing in listings.values():
                self._add(listing)
            await asyncio.gather(*map(self._unload, outdated))
            self.models = [each for each in self.models if each not in gone]
            self.reloads += 1
            self._note_change()

    async def _sleep_idle_models(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_CHECK_S)
            for served in self.models:
                idle_s = time.monotonic() - served.used_at_s
                if served.is_awake and served.is_idle and 0 < served.listing.settings.router.sleep_idle_s <= idle_s:
                    served.sleep(is_swapped_out=False)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _note_change(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _fail(self, cause: str) -> None:
        if not self._failure.done():
            self._failure.set_result(cause)
