"""Turns the handler of one model into that of a route, which first finds the model that the request names."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.http.tenants import Salt
from warmslot.api.router.manager import ModelManager
from warmslot.api.router.served_model import ServedModel
from warmslot.errors import InvalidRequestError
from warmslot.settings import Settings

Handler = Callable[[ModelManager, RequestContext], Awaitable[None]]
ModelHandler = Callable[[AppState, RequestContext], Awaitable[None]]


class NamedModel(msgspec.Struct):
    model: str | None = None
    stream: bool | None = None
    cache_salt: Salt | None = None


@dataclass(frozen=True)
class Waking:
    """A handler whose model is loaded or woken for the request, and stays awake until it ends."""

    handler: ModelHandler
    needs_driver: bool

    async def __call__(self, models: ModelManager, ctx: RequestContext) -> None:
        needs_body = models.is_router or (ctx.stream_id and not models.models[0].is_awake)
        served = _named(models, ctx, body := await peeked(ctx) if needs_body else NamedModel())
        ctx.on_error = lambda error: list_refusal(served.app, ctx, error)
        if body.stream and not served.is_awake:  # so that its client can resume or cancel it during the wait
            await ctx.claim_stream_id(streamed=True)
        asked_at = time.perf_counter()
        async with models.using(served, may_load(models.settings, ctx)) as app:
            ctx.waking_s = time.perf_counter() - asked_at
            await self.handler(app, ctx)


def waking(handler: ModelHandler, needs_driver: bool = False) -> Handler:
    """Unless the handler `needs_driver`, any front end can run it."""
    return Waking(handler, needs_driver)


def watching(handler: ModelHandler, loads: bool = False) -> Handler:
    """The request neither wakes a sleeping model nor keeps one awake. A router loads one for it only with `loads`."""

    async def handle(models: ModelManager, ctx: RequestContext) -> None:
        served = _named(models, ctx, await peeked(ctx) if models.is_router else NamedModel())
        if not (app := served.app):
            async with models.using(served, may_load(models.settings, ctx) and (loads or not models.is_router)) as app:
                pass
        await handler(app, ctx)

    return handle


def is_set(ctx: RequestContext, name: str, default: bool = False) -> bool:
    """Reads a switch in the query."""
    text = ctx.http_request.query.get(name)
    return default if text is None else text.lower() not in ("", "0", "false")


def list_refusal(app: AppState | None, ctx: RequestContext, error: ApiError) -> None:
    with contextlib.suppress(ApiError, InvalidRequestError):  # a request with a bad salt has no tenant
        if app and ctx.has_read_salt:
            app.activity_of(ctx.tenant()).add_refusal(ctx.http_request.path[:100], error)


async def peeked(ctx: RequestContext) -> NamedModel:
    """Some routes take a list, which names nothing."""
    body = await ctx.peek(NamedModel | list[Any]) if ctx.http_request.method == "POST" else None
    return body if isinstance(body, NamedModel) else NamedModel()


def _named(models: ModelManager, ctx: RequestContext, body: NamedModel) -> ServedModel:
    """Without a router, any name stands for the only model."""
    if not models.is_router:
        return models.models[0]
    served = models.find(name_in(ctx, body))
    ctx.model_name = served.name
    return served


def name_in(ctx: RequestContext, body: NamedModel) -> str:
    return ctx.http_request.query.get("model") or body.model or ""


def may_load(settings: Settings, ctx: RequestContext) -> bool:
    return not settings.router.is_router or is_set(ctx, "autoload", settings.router.autoloads)
