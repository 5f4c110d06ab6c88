"""The HTTP server, and what every request goes through: host, origin, key, readiness, errors and the log."""

import asyncio
import logging
import time
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from warmslot.actors.supervision.runtime import Runtime
from warmslot.api.app_state import AppState
from warmslot.api.http.acceptor import Acceptor, in_use
from warmslot.api.http.connection import Connection
from warmslot.api.http.context import RequestContext
from warmslot.api.http.cors import Cors, is_preflight
from warmslot.api.http.errors import ApiError
from warmslot.api.http.hosts import HostGuard
from warmslot.api.http.listeners import Listeners
from warmslot.api.http.routes import PAGE, ROUTES, Route
from warmslot.api.http.tenants import accepted_key
from warmslot.api.http.workers import Workers, favour_the_event_loop
from warmslot.api.monitoring.routes import send_page_file
from warmslot.api.monitoring.trace_file import TraceFile
from warmslot.api.pipeline.prompts import PromptEncoder
from warmslot.api.pipeline.sampling import check_sampling
from warmslot.api.resumable.streams import ResumableStreams
from warmslot.errors import GenerationError, InvalidRequestError, StartupError, UnavailableError
from warmslot.kernels.interface import EngineLimits
from warmslot.loading.model import Model
from warmslot.scheduler.messages import QueueFullError
from warmslot.settings import Settings

log = logging.getLogger("warmslot.http")

_CLOSE_TIMEOUT_S = 1.0


class HttpServer:
    """Answers 503 from `bind` until `ready`."""

    _acceptor: Acceptor
    _trace: TraceFile

    def __init__(self, settings: Settings) -> None:
        self._listeners = Listeners(settings.http.hosts, settings.http.port)
        self.urls = self._listeners.urls
        self.url = self.urls[0]
        self._settings, self._status_settings = settings.http, settings.status
        self._app: AppState | None = None
        self._host_guard = HostGuard(settings.http)
        self._cors = Cors(settings.http)
        self._streams = ResumableStreams(settings.http.timeout_s)
        self._workers = Workers()
        self._contexts: set[RequestContext] = set()
        self._detachable: set[asyncio.Task[None]] = set()
        self._is_closing = False

        app = web.Application()
        for path, route in ROUTES.items():
            app.router.add_route("*", path, partial(self._handle, route))
        app.router.add_route("*", "/{path:(?s:.*)}", partial(self._handle, Route({})))
        log.addFilter(_without_client_bytes)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_CLOSE_TIMEOUT_S)

    @classmethod
    async def bind(cls, settings: Settings) -> "HttpServer":
        server = cls(settings)
        await server._runner.setup()
        assert server._runner.server
        options = {"access_log": None, "logger": log, "keepalive_timeout": settings.http.timeout_s}
        server._acceptor = Acceptor(server._listeners.sockets, server._runner.server, **options)
        return server

    def prepare(self, settings: Settings, model: Model) -> None:
        """Checks the flags that `ready` will use, so that a wrong one is reported before any actor starts."""
        self._trace = TraceFile(settings.status.trace_path)
        if model.pooling_under(settings) == "rank" and not model.weights.heads.classifier:
            raise StartupError(f"{model.name} cannot rerank: it has no classifier that gives one score")
        try:
            biases = check_sampling(settings.defaults.sampling).get("logit_bias", ())
            PromptEncoder(model, model.weights.spec.trained_context).token_biases(biases)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None

    def ready(self, settings: Settings, model: Model, limits: EngineLimits, runtime: Runtime) -> None:
        """Starts to serve the model. `settings` are those of `bind`, with the device chosen."""
        self._app = AppState(settings, model, limits, runtime, self._trace)
        favour_the_event_loop()

    async def drain(self) -> None:
        """Refuses new requests, and waits for the open ones."""
        self._is_closing = True
        if self._contexts:
            log.info("waiting up to %d s for %d open requests", self._settings.drain_timeout_s, len(self._contexts))
        while self._contexts:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        """Ends the open requests with a 503, and stops listening."""
        self._is_closing = True
        for ctx in self._contexts:
            ctx.interrupt(_shutting_down())
        await self._acceptor.close()
        self._listeners.close()
        await self._runner.cleanup()
        await asyncio.gather(*self._detachable, return_exceptions=True)
        self._streams.clear()
        self._workers.close()

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        ctx = RequestContext(Connection(request, self._settings.timeout_s), self._streams, self._workers)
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
        self._contexts.add(ctx)
        try:
            code = await self._answer(ctx, route)
            await ctx.relayed()
            outcome = str(code)
        except ConnectionError:
            pass  # aiohttp finds the connection closed when it finishes the response
        finally:
            self._contexts.discard(ctx)
            level = logging.DEBUG if route.is_polled and outcome != "401" else logging.INFO
            _log_request(level, ctx, outcome, time.perf_counter() - ctx.arrived_at)

    async def _answer(self, ctx: RequestContext, route: Route) -> int:
        try:
            await self._dispatch(ctx, route)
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
        if not handler and (allowed := ", ".join(route.handlers)):
            raise ApiError(405, f"this route takes {allowed}, not {request.method}", {"Allow": allowed})
        if route is PAGE:
            await send_page_file(self._status_settings, ctx)
            return
        if self._app is None:
            raise ApiError(503, "Loading model")
        if self._is_closing:
            raise _shutting_down()
        if not handler:
            raise ApiError(404, f"no such route: {request.rel_url.raw_path[:100]!a}")
        async with ctx.interruptible():
            await handler(self._app, ctx)


def _log_request(level: int, ctx: RequestContext, outcome: str, elapsed_s: float) -> None:
    request = ctx.http_request
    path = ascii(request.rel_url.raw_path[:100])[1:-1]
    stream = ctx.stream_id and f"conversation {ctx.stream_id[:100]!a}"
    notes = [ctx.summary, stream, ctx.connection.drop_reason, str(ctx.interruption or "")]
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
