"""Turns the handler of one model into that of a route, which first finds the model that the request names."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.router.manager import ModelManager
from warmslot.api.router.served_model import ServedModel

Handler = Callable[[ModelManager, RequestContext], Awaitable[None]]
ModelHandler = Callable[[AppState, RequestContext], Awaitable[None]]


class NamedModel(msgspec.Struct):
    model: str | None = None


def waking(handler: ModelHandler) -> Handler:
    """The model is loaded or woken for the request, and stays awake until it ends."""

    async def handle(models: ModelManager, ctx: RequestContext) -> None:
        async with models.using(await _named(models, ctx), _may_load(models, ctx)) as app:
            await handler(app, ctx)

    return handle


def watching(handler: ModelHandler) -> Handler:
    """The request neither wakes a sleeping model nor keeps one awake, so that monitoring lets it sleep."""

    async def handle(models: ModelManager, ctx: RequestContext) -> None:
        served = await _named(models, ctx)
        if not (app := served.app):
            async with models.using(served, _may_load(models, ctx)) as app:
                pass
        await handler(app, ctx)

    return handle


def is_set(ctx: RequestContext, name: str, default: bool = False) -> bool:
    """Reads a switch in the query."""
    text = ctx.http_request.query.get(name)
    return default if text is None else text.lower() not in ("", "0", "false")


async def _named(models: ModelManager, ctx: RequestContext) -> ServedModel:
    """Without a router, any name stands for the only model."""
    if not models.is_router:
        return models.models[0]
    name, body_type = ctx.http_request.query.get("model", ""), NamedModel | list[Any]
    if not name and ctx.http_request.method == "POST":
        name = getattr(await ctx.peek(body_type), "model", None) or ""
    served = models.find(name)
    ctx.model_name = served.name
    return served


def _may_load(models: ModelManager, ctx: RequestContext) -> bool:
    return not models.is_router or is_set(ctx, "autoload", models.settings.router.autoloads)
