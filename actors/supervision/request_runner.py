"""Submits a front end's requests to one model, and hands each its outputs."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol, TypeVar

from warmslot.actors.ray_host.driver import unless_lost
from warmslot.actors.supervision.output_stream import OutputStream
from warmslot.actors.supervision.retries import DeviceChannel, Resubmitter, RetryTracker
from warmslot.actors.transport.token_socket import FRONT_END_NUMBERS
from warmslot.cache.hashes import Identity
from warmslot.engine.messages import ActionResult, DeviceNews, RequestFailure, TokenRun
from warmslot.errors import GenerationError, WarmslotError
from warmslot.kernels.interface import EngineLimits
from warmslot.requests import EngineOutput, EngineRequest
from warmslot.scheduler.messages import QueuedRequest, Release, Work, make_queued_requests

T = TypeVar("T")

_TICKS_PER_S = 10**5
_IMPORTED_AT_S = time.monotonic()


class SharedIds:
    """Makes the ids of one of several front ends. A device takes the request with the lower id for the older one."""

    def __init__(self, number: int) -> None:
        self._number, self._origin_s, self._tick = number, _IMPORTED_AT_S, 0

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._origin_s

    def set_clock(self, elapsed_s: float) -> None:
        """A front end takes the driver's `elapsed_s` before it makes an id."""
        self._origin_s = time.monotonic() - elapsed_s

    def __call__(self) -> int:
        self._tick = max(self._tick + 1, int(self.elapsed_s * _TICKS_PER_S))
        return self._tick * FRONT_END_NUMBERS + self._number


class SchedulerClient(Resubmitter, Protocol):
    """Each method has passed its argument on, in order, by the time that it returns."""

    def submit(self, submission: Sequence[Work]) -> Awaitable[None]: ...
    def release(self, releases: list[Release]) -> None: ...


class RequestRunner(ABC):
    """The part of a model's runtime that every front end has."""

    limits: EngineLimits  # the limits of one replica

    def __init__(self, new_request_id: Callable[[], int]) -> None:
        self.new_request_id = new_request_id
        self._streams: dict[int, OutputStream] = {}  # by request id
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    @abstractmethod
    def replica_count(self) -> int: ...

    @abstractmethod
    def lost_devices(self, replica: int) -> int: ...

    @property
    def slot_count(self) -> int:
        return self.replica_count * self.limits.sequences

    def replica_of(self, slot_id: int) -> int:
        return slot_id // self.limits.sequences

    async def failure(self) -> str:
        """Waits until the runtime is lost for good or closed, and returns the cause."""
        return await asyncio.shield(self._failure)

    def generate(self, requests: list[EngineRequest]) -> AbstractAsyncContextManager[OutputStream]:
        """Queues all the requests, or none with QueueFullError. Leaving the block cancels those that are unfinished."""
        return self._run(self._queued(requests))

    def receive(self, news: DeviceNews, channel: DeviceChannel | None = None) -> None:
        if not isinstance(news, ActionResult):
            self._attempts.receive(news, channel)

    def _take_requests(
        self, scheduler: SchedulerClient, identity: Identity, channels: Callable[[], Iterable[DeviceChannel]]
    ) -> None:
        """Gets ready for requests, once `limits` are set."""
        self._scheduler, self._identity = scheduler, identity
        self._attempts = RetryTracker(
            self.new_request_id,
            lambda request: self._queued([request])[0],
            scheduler,
            self._deliver,
            channels,
            self.limits.context_tokens,
        )

    def _queued(self, requests: list[EngineRequest]) -> list[QueuedRequest]:
        return make_queued_requests(requests, self._identity, bool(self.limits.states))

    @asynccontextmanager
    async def _run(self, queued_requests: list[QueuedRequest]) -> AsyncIterator[OutputStream]:
        self._require_alive()
        accepted, request_ids = self._scheduler.submit(queued_requests), [queued.id for queued in queued_requests]
        stream = OutputStream(request_ids, self._attempts, self._release, bool(self.limits.states))
        self._streams.update(dict.fromkeys(request_ids, stream))
        self._attempts.open(queued_requests)
        try:
            await self._unless_lost(accepted)
            yield stream
        finally:
            stream.cancel()

    async def _unless_lost(self, call: Awaitable[T], error: type[WarmslotError] = GenerationError) -> T:
        """A Ray that has died or been closed answers no call, not even with an error."""
        return await unless_lost(call, self._failure, error)

    def _require_alive(self) -> None:
        if self._failure.done():
            raise GenerationError(self._failure.result())

    def _deliver(self, news: EngineOutput | TokenRun | RequestFailure) -> None:
        if stream := self._streams.get(news.request_id):
            stream.deliver(news)

    def _release(self, releases: list[Release]) -> None:
        for release in releases:
            self._streams.pop(release.request_id, None)
        releases = list(map(self._attempts.close, releases))
        if not self._failure.done():
            self._scheduler.release(releases)

    def _end_service(self, cause: str) -> None:
        if not self._failure.done():
            self._failure.set_result(cause)
            for request_id in list(self._streams):
                self._deliver(RequestFailure(request_id, cause))
