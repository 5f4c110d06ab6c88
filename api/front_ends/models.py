"""A front end's view of the driver's models: their tokenizers and templates, and the sockets of their devices."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from warmslot.actors.supervision.request_runner import RequestRunner
from warmslot.actors.supervision.retries import Loss
from warmslot.actors.transport.token_server import Credentials, TokenSocketServer
from warmslot.actors.transport.token_socket import FrontEnd
from warmslot.api.app_state import AppState
from warmslot.api.front_ends.calls import ModelFacts
from warmslot.api.front_ends.driver import DriverCalls
from warmslot.api.front_ends.link import Link
from warmslot.api.front_ends.shared import RemoteState
from warmslot.api.http.context import RequestContext
from warmslot.api.router.dispatch import ModelHandler, NamedModel, list_refusal, may_load, name_in, peeked
from warmslot.collector import release_garbage
from warmslot.errors import StartupError, UnavailableError
from warmslot.loading.model import Model, open_model
from warmslot.scheduler.messages import QueuedRequest, Release, Work
from warmslot.settings import Settings

DRIVERS_LEAD_S = 3
"""The driver has this long to notice a lost device by itself, since it knows the cause."""


class RemoteRunner(RequestRunner):
    """Sends requests through the driver, and takes their tokens straight from the devices."""

    def __init__(self, link: Link, key: int, facts: ModelFacts, new_request_id: Callable[[], int]) -> None:
        super().__init__(new_request_id)
        self._link, self._key, self.limits = link, key, facts.limits
        self.lost_by_replica: Sequence[int] = ()
        self._channels: dict[int, FrontEnd] = {}  # by replica
        self._watchers: dict[int, asyncio.Task[None]] = {}
        self._timeout_s = facts.settings.hardware.device_timeout_s
        self._take_requests(self, facts.identity, self._channels.values)

    @property
    def replica_count(self) -> int:
        return len(self.lost_by_replica)

    def lost_devices(self, replica: int) -> int:
        return self.lost_by_replica[replica] if replica < self.replica_count else 0

    def submit(self, submission: Sequence[Work]) -> Awaitable[None]:
        return self._link.ask(DriverCalls.submit, self._key, submission)

    def resubmit(self, queued_requests: list[QueuedRequest]) -> None:
        self._link.tell(DriverCalls.resubmit, self._key, queued_requests)

    def enter_quarantine(self, queued_requests: list[QueuedRequest]) -> None:
        self._link.tell(DriverCalls.enter_quarantine, self._key, queued_requests)

    def leave_quarantine(self, attempt_id: int) -> None:
        self._link.tell(DriverCalls.leave_quarantine, self._key, attempt_id)

    def release(self, releases: list[Release]) -> None:
        self._link.tell(DriverCalls.release, self._key, releases)

    def lose(self, request_ids: Sequence[int], loss: Loss) -> None:
        self._attempts.lose(request_ids, loss)

    def expect_device(self, replica: int, server: TokenSocketServer) -> Credentials:
        self._disconnect(replica)
        channel = self._channels[replica] = FrontEnd(self.receive, replica * self.limits.sequences)
        credentials, revoke = server.issue(channel)
        watcher = self._watchers[replica] = asyncio.create_task(self._watch(replica, channel))
        watcher.add_done_callback(lambda _: revoke())
        return credentials

    def close(self, cause: str) -> None:
        self._end_service(cause)
        for replica in list(self._channels):
            self._disconnect(replica)

    def _disconnect(self, replica: int) -> None:
        if channel := self._channels.pop(replica, None):
            channel.close()
            self._watchers.pop(replica).cancel()

    async def _watch(self, replica: int, channel: FrontEnd) -> None:
        lost_devices = self.lost_devices(replica)
        while not (channel.is_lost or 0 < self._timeout_s < channel.overdue_pings):
            await asyncio.sleep(1)
            channel.ping()
        await asyncio.sleep(DRIVERS_LEAD_S)
        if channel.is_lost or channel.overdue_pings > self._timeout_s:
            self._link.tell(DriverCalls.lose_device, self._key, replica, lost_devices)
        else:
            await self._watch(replica, channel)


class RemoteModels:
    """Opens each model when a request first needs it, and keeps it until the driver has closed it."""

    def __init__(self, link: Link, settings: Settings, new_request_id: Callable[[], int]) -> None:
        self._link, self._settings, self._new_request_id = link, settings, new_request_id
        self.apps: dict[int, AppState] = {}  # this and the others by the models' keys
        self.runners: dict[int, RemoteRunner] = {}
        self._openings: dict[int, asyncio.Task[AppState]] = {}
        self._holds = itertools.count()

    async def serve(self, handler: ModelHandler, ctx: RequestContext) -> None:
        """Does for a request what `Waking` does in the driver."""
        settings, link, hold = self._settings, self._link, next(self._holds)
        body = await peeked(ctx) if settings.router.is_router or ctx.stream_id else NamedModel()
        asked, asked_at = (hold, name_in(ctx, body), may_load(settings, ctx)), time.perf_counter()
        try:
            while not (lease := await link.ask(DriverCalls.use, *asked, not (body.stream and ctx.stream_id))):
                await ctx.claim_stream_id(streamed=True)  # so that its client can resume or cancel it during the wait
                body = NamedModel()
            app = self.apps.get(lease.key) or await self.opened(lease.key)
            ctx.model_name, app.adapters.scales = lease.name * settings.router.is_router, lease.adapter_scales
            ctx.on_error = lambda error: list_refusal(app, ctx, error)
            ctx.waking_s = time.perf_counter() - asked_at
            await handler(app, ctx)
        finally:
            link.tell(DriverCalls.finish, hold)

    async def opened(self, key: int) -> AppState:
        if key not in self._openings:
            self._openings[key] = task = asyncio.create_task(self._open(key))
            task.add_done_callback(lambda _: self._openings.pop(key))
        return await asyncio.shield(self._openings[key])

    def close(self, key: int, cause: str) -> None:
        self.apps.pop(key, None)
        if runner := self.runners.pop(key, None):
            runner.close(cause)
            asyncio.get_running_loop().call_later(1, release_garbage, True)  # once its requests have ended

    async def _open(self, key: int) -> AppState:
        facts = await self._link.ask(DriverCalls.describe, key)
        try:
            model = await asyncio.to_thread(_open_quietly, facts)
            runner = await self._connect(key, facts)
        except StartupError as error:
            raise UnavailableError(f"a front end cannot serve {facts.name}: {error}") from error
        app = AppState(facts.settings, model, facts.limits, runner, RemoteState(self._link, key, self._settings))
        if key in self.runners:  # unless it has been closed meanwhile
            self.apps[key] = app
        release_garbage()
        return app

    async def _connect(self, key: int, facts: ModelFacts) -> RemoteRunner:
        runner = self.runners[key] = RemoteRunner(self._link, key, facts, self._new_request_id)
        try:
            runner.lost_by_replica = await self._link.ask(DriverCalls.connect_devices, key)
        except Exception as error:  # its watchers would report the devices that never connected as lost
            self.close(key, str(error))
            raise
        return runner


def _open_quietly(facts: ModelFacts) -> Model:
    """The driver has already logged what there is to say about the files."""
    (log := logging.getLogger("warmslot.models")).setLevel(logging.ERROR)
    model = open_model(facts.settings)
    log.setLevel(logging.NOTSET)
    if (model.weights.spec, model.template.source) != (facts.spec, facts.template_source):
        raise StartupError("its files are not those that the driver has opened")
    return replace(model, name=facts.name)
