"""One of a server's models: how it is opened, started, put to sleep, woken and closed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal

from warmslot.actors.supervision.host import RayHost
from warmslot.actors.supervision.runtime import Runtime
from warmslot.api.app_state import AppState, SharedState
from warmslot.api.pipeline.adapters import AdapterScales
from warmslot.api.pipeline.constraints import check_flags
from warmslot.api.pipeline.prompts import PromptEncoder
from warmslot.api.pipeline.sampling import check_sampling
from warmslot.api.router.start_log import log_start
from warmslot.collector import release_garbage
from warmslot.engine.messages import MemoryUse
from warmslot.errors import GenerationError, InvalidRequestError, NotEnoughMemoryError, StartupError, WarmslotError
from warmslot.kernels.interface import EngineLimits
from warmslot.loading.devices import choose_device
from warmslot.loading.model import Model, open_model
from warmslot.settings import Assignment, ModelListing, Settings
from warmslot.structured.vocabulary import Vocabulary

log = logging.getLogger("warmslot.serve")

Status = Literal["unloaded", "loading", "loaded", "sleeping"]


class ServedModel:
    """Changes of state take effect on the attributes at once, and on the actors one after another."""

    def __init__(self, listing: ModelListing, shared: SharedState, on_change: Callable[[], None]) -> None:
        self.listing = listing
        self.app: AppState | None = None  # it has one for as long as it has actors, also while they sleep
        self.is_awake = False
        self.loading: asyncio.Task[Exception | None] | None = None  # it waits for room, and then starts or wakes
        self.failure = ""  # why it last failed to load, or was lost
        self.active = self.waiting = 0  # the requests that it is serving, and those that wait for it
        self.evictors = 0  # the callers that are within `emptying`
        self.used_at_s = 0.0
        self.adapters: AdapterScales | None = None  # the scales that clients have set outlast the actors
        self._shared, self._on_change = shared, on_change
        self._is_swapped_out = False
        self._runtime: Runtime | None = None
        self._opening: tuple[Settings, asyncio.Task[tuple[Model, Vocabulary]]] | None = None
        self._turn = asyncio.Lock()
        self._sleeping: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.app.names[0] if self.app else self.listing.name

    @property
    def status(self) -> Status:
        """A model that made room for another counts as unloaded, as in llama-server, although it only sleeps."""
        if self.is_awake or self.loading:
            return "loaded" if self.is_awake else "loading"
        return "sleeping" if self.app and not self._is_swapped_out else "unloaded"

    @property
    def is_idle(self) -> bool:
        return not self.active and bool(self.evictors or not self.waiting)

    @property
    def is_opening(self) -> bool:
        return self._opening is not None and not self._opening[1].done()

    @contextmanager
    def emptying(self, unless: bool = False) -> Iterator[None]:
        """Makes new requests wait within the block, so that the model becomes idle."""
        self.evictors += not unless
        try:
            yield
        finally:
            self.evictors -= not unless
            self._on_change()

    async def open(self) -> tuple[Model, Vocabulary]:
        """Downloads the model if need be, reads its headers and checks its flags. That takes no room from others."""
        if self.listing.fault:
            raise StartupError(self.listing.fault)
        settings = self.listing.settings
        if not self._opening or self._opening[0] is not settings:
            self._opening = settings, asyncio.create_task(asyncio.to_thread(_open, settings))
        return await asyncio.shield(self._opening[1])

    def forget_files(self) -> None:
        """Has the next load open the files anew. A download that is under way goes on for it."""
        if not self.is_opening:
            self._opening = None

    async def check_fit(self, room: Assignment) -> None:
        """Raises NotEnoughMemoryError if a first start would. On a cluster, only a device can tell."""
        if not self.app:
            await self._choose_device(room)

    async def start(self, room: Assignment, host: RayHost | None) -> None:
        """Wakes the model, or starts its actors. If it cannot wake, as after its files have changed, it starts anew."""
        started_at_s = time.monotonic()
        async with self._turn:
            if self.app and await self._wake(self.app.runtime, room):
                log.info("%s woke in %.2f s", self.name, time.monotonic() - started_at_s)
            else:
                self.app = None
                await self._close_runtime()
                self.app = await self._start_actors(room, host)
            self.is_awake, self.failure, self.used_at_s = True, "", time.monotonic()

    def sleep(self, is_swapped_out: bool) -> Awaitable[None]:
        """The model must be idle, and takes no more requests. It falls asleep even if the caller is cancelled."""

        async def sleep() -> None:
            async with self._turn:
                if self.app and not self.is_awake:
                    with suppress(GenerationError):  # the manager hears of a lost runtime itself
                        await self.app.runtime.sleep()

        log.info("%s goes to sleep %s", self.name, "to make room" if is_swapped_out else "as it is idle")
        self.is_awake, self._is_swapped_out = False, is_swapped_out
        self._on_change()
        self._sleeping = asyncio.create_task(sleep())
        return asyncio.shield(self._sleeping)

    async def close(self, cause: str = "the server is shutting down") -> None:
        """Ends the actors, whose open requests fail with that cause."""
        self.app, self.is_awake = None, False
        self._on_change()
        async with self._turn:
            self.app, self.is_awake = None, False
            await self._close_runtime(cause)

    async def memory_use(self) -> MemoryUse:
        """Waits until a model that is going to sleep or closing has freed its memory."""
        async with self._turn:
            return await self._runtime.memory_use() if self._runtime else MemoryUse()

    async def _wake(self, runtime: Runtime, room: Assignment) -> bool:
        try:
            await runtime.wake(room.reserved_bytes, room.least_context_tokens)
        except NotEnoughMemoryError:
            raise
        except WarmslotError as error:
            log.warning("%s cannot wake, so it is loaded anew: %s", self.name, error)
            return False
        return True

    async def _choose_device(self, room: Assignment) -> tuple[Settings, EngineLimits | None]:
        model, _ = await self.open()
        settings = replace(self.listing.settings, assigned=room)
        if not settings.cluster.is_lone:
            return settings, None
        chosen, limits = await choose_device(model.weights, settings.for_device())
        return replace(settings, hardware=chosen.hardware, assigned=chosen.assigned), limits

    async def _start_actors(self, room: Assignment, host: RayHost | None) -> AppState:
        (model, vocabulary), (settings, limits) = await self.open(), await self._choose_device(room)
        runtime = self._runtime = await Runtime.start(model.weights, limits, settings, vocabulary, True, host)
        settings = replace(settings, hardware=runtime.settings.hardware)
        app = AppState(settings, model, runtime.limits, runtime, self._shared)
        if self.adapters and self.adapters.paths == app.adapters.paths:
            app.adapters.scales = self.adapters.scales
        self.adapters = app.adapters
        await log_start(app)
        release_garbage()
        return app

    async def _close_runtime(self, cause: str = "the model is being loaded anew") -> None:
        if self._runtime:
            await self._runtime.close(cause)
            self._runtime = None


def _open(settings: Settings) -> tuple[Model, Vocabulary]:
    model = open_model(settings)
    if model.pooling_under(settings) == "rank" and not model.weights.heads.classifier:
        raise StartupError(f"{model.name} cannot rerank: it has no classifier that gives one score")
    try:
        biases = check_sampling(settings.defaults.sampling).get("logit_bias", ())
        PromptEncoder(model, model.weights.spec.trained_context).token_biases(biases)
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None
    check_flags(settings.defaults, vocabulary := Vocabulary.of(model.tokenizer))
    return model, vocabulary
