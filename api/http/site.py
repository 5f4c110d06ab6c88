"""What every HTTP request goes through: host, origin, key, readiness, errors and the log."""

import asyncio
import logging
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from warmslot.api.http.acceptor import Acceptor, in_use
from warmslot.api.http.connection import Connection
from warmslot.api.http.context import RequestContext
from warmslot.api.http.cors import Cors, is_preflight
from warmslot.api.http.errors import ApiError
from warmslot.api.http.forwarding import ForwardedConnection, ForwardedRequest, Notes, Respond
from warmslot.api.http.hosts import HostGuard
from warmslot.api.http.listeners import Listeners, tls_context
from warmslot.api.http.routes import MARKDOWN, MODEL_EVENTS, PAGE, ROUTES, Route
from warmslot.api.http.tenants import accepted_key
from warmslot.api.http.workers import Workers
from warmslot.api.page.renderer import MarkdownRenderer
from warmslot.api.page.routes import send_markdown_tree, send_page_file
from warmslot.api.resumable.streams import ResumableStreams
from warmslot.api.router.dispatch import Handler
from warmslot.errors import GenerationError, InvalidRequestError, UnavailableError
from warmslot.scheduler.messages import QueueFullError
from warmslot.settings import Settings

log = logging.getLogger("warmslot.http")

_CLOSE_TIMEOUT_S = 1.0


class Site(ABC):
    """Serves HTTP in one process. A subclass says where a route's handler runs."""

    def __init__(self, settings: Settings, streams: ResumableStreams) -> None:
        self._tls, prefix = tls_context(settings.http), settings.http.api_prefix
        self._settings, self._status_settings = settings.http, settings.status
        self._host_guard = HostGuard(settings.http)
        self._cors = Cors(settings.http)
        self._streams = streams
        self._workers = Workers()
        self._markdown = MarkdownRenderer()
        self._contexts: dict[RequestContext, Route] = {}
        self._detachable: set[asyncio.Task[None]] = set()
        self._acceptor: Acceptor | None = None
        self._is_closing = False

        app = web.Application()
        for path, route in ROUTES.items():
            app.router.add_route("*", prefix + path, partial(self._handle, path, route))
        if prefix:
            app.router.add_route("*", prefix, _add_slash)
        app.router.add_route("*", "/{path:(?s:.*)}", partial(self._handle, "", Route({})))
        log.addFilter(_without_client_bytes)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_CLOSE_TIMEOUT_S)

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Until then, it answers 503."""

    @abstractmethod
    async def run(self, handler: Handler, ctx: RequestContext) -> None: ...

    async def drain(self) -> None:
        """Refuses new requests, and waits for the open ones."""
        self._is_closing = True
        if count := self._open_requests():
            log.info("waiting up to %d s for %d open requests", self._settings.drain_timeout_s, count)
        while self._open_requests():  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        """Ends the open requests with a 503, and stops listening."""
        self._is_closing = True
        for ctx in self._contexts:
            ctx.interrupt(_shutting_down())
        await self._stop_accepting()
        self._close_listeners()
        await self._runner.cleanup()
        await asyncio.gather(*self._detachable, return_exceptions=True)
        self._streams.clear()
        self._workers.close()
        await self._markdown.close()

    async def serve_forwarded(self, request: ForwardedRequest, respond: Respond) -> Notes:
        """Answers a request that another process has taken from its client, and has already checked."""
        route = ROUTES[request.route]
        ctx = RequestContext(ForwardedConnection(request, respond), self._streams, self._workers, request.route)
        ctx.api_key = request.api_key
        await self._answer(ctx, route, self.run(route.handlers[request.method.replace("HEAD", "GET")], ctx))
        await ctx.relayed()
        return Notes(ctx.model_name, ctx.summary)

    def _urls(self, listeners: Listeners) -> list[str]:
        return [url if url.startswith("unix:") else url + self._settings.api_prefix for url in listeners.urls]

    def _listen(self) -> Listeners:
        return Listeners(self._settings.hosts, self._settings.port, "https" if self._tls else "http")

    @abstractmethod
    def _close_listeners(self) -> None: ...

    async def _accept(self, sockets: Sequence[socket.socket]) -> None:
        await self._runner.setup()
        assert self._runner.server
        options = {"access_log": None, "logger": log, "keepalive_timeout": self._settings.timeout_s}
        self._acceptor = Acceptor(sockets, self._runner.server, self._tls, self._settings.has_front_ends, **options)

    async def _stop_accepting(self) -> None:
        if self._acceptor:
            await self._acceptor.close()

    def _open_requests(self) -> int:
        return sum(route is not MODEL_EVENTS for route in self._contexts.values())

    async def _handle(self, path: str, route: Route, request: web.Request) -> web.StreamResponse:
        ctx = RequestContext(Connection(request, self._settings.timeout_s), self._streams, self._workers, path)
        with in_use(request):
            await (self._serve_detachably if ctx.stream_id else self._serve)(ctx, route)
        return ctx.connection.response

    async def _serve_detachably(self, ctx: RequestContext, route: Route) -> None:
        """Serves the request in a task of its own, since aiohttp cancels this one when the connection is lost."""
        task = asyncio.create_task(self._serve(ctx, route))
        self._detachable.add(task)
        task.add_done_callback(self._detachable.discard)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            if not ctx.abandon():
                task.cancel()
            raise

    async def _serve(self, ctx: RequestContext, route: Route) -> None:
        outcome = "cancelled"
        self._contexts[ctx] = route
        try:
            code = await self._answer(ctx, route, self._dispatch(ctx, route))
            await ctx.relayed()
            outcome = str(code)
        except ConnectionError:
            pass  # aiohttp finds the connection closed when it finishes the response
        finally:
            del self._contexts[ctx]
            level = logging.DEBUG if route.is_polled and outcome != "401" else logging.INFO
            _log_request(level, ctx, outcome, time.perf_counter() - ctx.arrived_at)

    async def _answer(self, ctx: RequestContext, route: Route, answering: Awaitable[None]) -> int:
        try:
            await answering
        except ConnectionError:
            raise
        except Exception as error:
            failure = _as_api_error(error)
            error.__traceback__ = None  # a cycle through this frame would keep the body until a full collection
            await ctx.send_error(failure, route.error_form)
            return failure.status
        finally:
            ctx.finish()
        return ctx.connection.response.status

    async def _dispatch(self, ctx: RequestContext, route: Route) -> None:
        request = ctx.http_request
        ctx.connection.headers = self._cors.headers(request)
        self._host_guard.check(request)
        self._cors.check(request)
        if is_preflight(request):
            ctx.connection.send_no_content()
            return
        if not route.is_public:
            ctx.api_key = accepted_key(request.headers, self._settings.api_keys)
        handler = route.handlers.get(request.method.replace("HEAD", "GET"))
        if request.method in route.lacking:
            raise ApiError(501, f"Warmslot lacks llama-server's route {request.method} {request.path}")
        if not handler and (allowed := ", ".join(route.handlers)):
            raise ApiError(405, f"this route takes {allowed}, not {request.method}", {"Allow": allowed})
        if route is PAGE:
            await send_page_file(self._status_settings, ctx)
            return
        if route is MARKDOWN:
            await send_markdown_tree(self._status_settings, self._markdown, ctx)
            return
        if not self.is_ready and route is not MODEL_EVENTS:
            raise ApiError(503, "Loading model")
        if self._is_closing:
            raise _shutting_down()
        if not handler:
            hint = f"; all routes lie below {prefix}" if (prefix := self._settings.api_prefix) else ""
            raise ApiError(404, f"no such route: {request.rel_url.raw_path[:100]!a}{hint}")
        async with ctx.interruptible():
            await self.run(handler, ctx)


async def _add_slash(request: web.Request) -> web.Response:
    """Redirects a bare prefix, since the page finds its files relative to its own address."""
    raise web.HTTPFound(f"{request.rel_url.raw_name}/".replace(":", "%3A"))


def _log_request(level: int, ctx: RequestContext, outcome: str, elapsed_s: float) -> None:
    request = ctx.http_request
    path = ascii(request.rel_url.raw_path[:100])[1:-1]
    stream = ctx.stream_id and f"conversation {ctx.stream_id[:100]!a}"
    notes = [ctx.model_name, ctx.summary, stream, ctx.connection.drop_reason, str(ctx.interruption or "")]
    summary = f": {'; '.join(filter(None, notes))}" if any(notes) else ""
    log.log(level, "%s %s %s in %.3f s%s", request.method, path, outcome, elapsed_s, summary)


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidRequestError):
        return ApiError(400, str(error))
    if isinstance(error, RecursionError):  # what was just shallow enough to decode can be too deep to work on
        return ApiError(400, "the body's JSON is nested too deeply")
    if isinstance(error, QueueFullError):
        return ApiError(429, str(error), {"Retry-After": "1"})
    if isinstance(error, UnavailableError):
        return ApiError(503, str(error), {"Retry-After": "5"})
    if isinstance(error, GenerationError):
        return ApiError(500, str(error))
    log.error("a request failed unexpectedly", exc_info=error)
    return ApiError(500, f"internal error ({type(error).__name__}); the server's log has the details")


def _without_client_bytes(record: logging.LogRecord) -> bool:
    """Removes the traceback that aiohttp logs for malformed HTTP, which quotes the client's bytes."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args, record.exc_info = "malformed HTTP request", (), None
    return True
