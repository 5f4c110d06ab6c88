"""Runs one front end. The process ends with its link to the driver, or when its parent closes its stdin."""

import asyncio
import itertools
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from warmslot.actors.supervision.request_runner import SharedIds
from warmslot.actors.supervision.retries import Loss
from warmslot.actors.transport.token_server import Credentials, TokenSocketServer, listen_for_devices
from warmslot.api.front_ends.calls import Start, Welcome
from warmslot.api.front_ends.driver import DriverCalls
from warmslot.api.front_ends.link import Link
from warmslot.api.front_ends.models import RemoteModels
from warmslot.api.front_ends.shared import LogToDriver, SharedStreams
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.http.forwarding import Action, ForwardedConnection, ForwardedRequest, Notes, act
from warmslot.api.http.listeners import Listeners
from warmslot.api.http.site import Site
from warmslot.api.http.workers import favour_the_event_loop
from warmslot.api.monitoring.activity import Overview
from warmslot.api.resumable import routes as streams
from warmslot.api.resumable.streams import StreamKey
from warmslot.api.router.dispatch import Handler, Waking
from warmslot.engine.messages import RequestFailure
from warmslot.errors import StartupError
from warmslot.logs import start_logging
from warmslot.settings import Settings


class FrontEndSite(Site):
    """Runs the handlers that take a model's time or belong to its own streams, and forwards the rest to the driver."""

    is_ready = True

    def __init__(self, settings: Settings, link: Link, models: RemoteModels, own_streams: SharedStreams) -> None:
        super().__init__(settings, own_streams)
        self._link, self._models = link, models
        self._listeners: Listeners | None = None
        self._exchanges = itertools.count()
        self._forwarded: dict[int, RequestContext] = {}

    async def open(self, descriptors: Sequence[int]) -> list[str]:
        if descriptors:
            await self._accept([socket.socket(fileno=each) for each in descriptors])
            return []
        self._listeners = self._listen()
        await self._accept(self._listeners.sockets)
        return self._urls(self._listeners)

    async def run(self, handler: Handler, ctx: RequestContext) -> None:
        if isinstance(handler, Waking) and not handler.needs_driver:
            await self._models.serve(handler.handler, ctx)
        elif handler is streams.follow:
            await self._follow(ctx)
        elif handler is streams.cancel or handler is streams.lookup:
            await (streams.cancel if handler is streams.cancel else streams.lookup)(None, ctx)
        else:
            await self._forward(ctx, lambda request, number: self._link.ask(DriverCalls.serve, request, number))

    def respond(self, exchange: int, action: Action, arguments: tuple[Any, ...]) -> Awaitable[None]:
        if exchange not in self._forwarded:
            raise ConnectionResetError
        return act(self._forwarded[exchange].connection, action, arguments)

    def _close_listeners(self) -> None:
        if self._listeners:
            self._listeners.close()

    async def _follow(self, ctx: RequestContext) -> None:
        key = streams.stream_key(ctx)
        is_here = ctx.streams.find(key) or isinstance(ctx.connection, ForwardedConnection)

        def ask(request: ForwardedRequest, exchange: int) -> Awaitable[Notes | None]:
            return self._link.ask(DriverCalls.follow, key, request, exchange)

        if is_here or not await self._forward(ctx, ask):
            await streams.follow(None, ctx)

    async def _forward(
        self, ctx: RequestContext, ask: Callable[[ForwardedRequest, int], Awaitable[Notes | None]]
    ) -> bool:
        """Returns whether another process has answered."""
        request, exchange = await ForwardedRequest.of(ctx), next(self._exchanges)
        self._forwarded[exchange] = ctx
        try:
            if notes := await ask(request, exchange):
                ctx.model_name, ctx.summary = notes
        finally:
            del self._forwarded[exchange]
        return notes is not None


class FrontEndService:
    """Carries out the `FrontEndCalls`."""

    def __init__(self, listeners: Sequence[int]) -> None:
        self.link, self._listeners = Link(self), listeners
        self.timeout_s = 0  # for the driver's silence

    def start(self, welcome: Welcome) -> Awaitable[list[str]]:
        settings, link = welcome.settings, self.link
        logging.root.addHandler(LogToDriver(link))
        start_logging(settings.verbose)
        ids = SharedIds(welcome.number)
        self._models, self._streams = (
            RemoteModels(link, settings, ids),
            SharedStreams(link, settings.http.timeout_s, ids),
        )
        self._site = FrontEndSite(settings, link, self._models, self._streams)
        port = settings.cluster.token_port and settings.cluster.token_port + welcome.number
        self._token_server = TokenSocketServer(listen_for_devices(welcome.token_host, port))
        self.timeout_s = 0 if self._listeners else settings.hardware.device_timeout_s
        return self._open(ids)

    async def drain(self) -> None:
        await self._site.drain()

    async def close(self) -> None:
        await self._site.close()

    async def report_metrics(self) -> None:
        for key, app in self._models.apps.items():
            if (counts := app.metrics.take()).totals:
                self.link.tell(DriverCalls.add_metrics, key, counts)

    async def overview(self, key: int, tenant: bytes) -> Overview | None:
        app = self._models.apps.get(key)
        return app.activity_of(tenant).overview() if app else None

    async def expect_device(self, key: int, replica: int, lost_devices: Sequence[int]) -> Credentials:
        if not (runner := self._models.runners.get(key)):
            raise ConnectionResetError
        runner.lost_by_replica = lost_devices
        return runner.expect_device(replica, self._token_server)

    def fail_requests(self, key: int, failures: Sequence[RequestFailure]) -> None:
        for failure in failures:
            self._models.runners[key].receive(failure)

    def close_model(self, key: int, cause: str) -> None:
        self._models.close(key, cause)

    def lose(self, key: int, request_ids: Sequence[int], loss: Loss, lost_devices: Sequence[int]) -> None:
        if runner := self._models.runners.get(key):
            runner.lost_by_replica = lost_devices
            runner.lose(request_ids, loss)

    async def has_stream(self, key: StreamKey) -> bool:
        return bool(self._streams.find(key))

    async def streams_of(self, tenant: bytes) -> list[dict[str, Any]]:
        return self._streams.of_tenant(tenant)

    async def end_stream(self, key: StreamKey, error: ApiError, before: int) -> None:
        if (self._streams.number_of(key) or before) < before and (buffer := self._streams.end(key, error)):
            await buffer.finished()

    async def serve(self, request: ForwardedRequest, exchange: int) -> Notes:
        def respond(action: Action, arguments: tuple[Any, ...]) -> Awaitable[None]:
            return self.link.ask(DriverCalls.respond, exchange, action, arguments)

        return await self._site.serve_forwarded(request, respond)

    def respond(self, exchange: int, action: Action, arguments: tuple[Any, ...]) -> Awaitable[None]:
        return self._site.respond(exchange, action, arguments)

    async def _open(self, ids: SharedIds) -> list[str]:
        ids.set_clock(await self.link.ask(DriverCalls.elapsed_s))
        if (key := await self.link.ask(DriverCalls.only_model)) is not None:
            await self._models.opened(key)
        favour_the_event_loop()
        return await self._site.open(self._listeners)


async def _run(start: Start) -> None:
    """A front end on another node also ends when the driver falls silent, so that its successor gets the port."""
    connection = socket.socket(fileno=start.link) if isinstance(start.link, int) else start.link.connect()[0]
    service, silent_s = FrontEndService(start.listeners), 0
    await asyncio.get_running_loop().connect_accepted_socket(lambda: service.link, connection)
    while not (await asyncio.wait([service.link.lost], timeout=1))[0] and not 0 < service.timeout_s < silent_s:
        silent_s, service.link.has_heard = 0 if service.link.has_heard else silent_s + 1, False
    os._exit(1)  # and its clients see their connections break, as they would if it had died


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all processes, and the driver stops this one
    start = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        asyncio.run(_run(start))
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
