"""The routes of streams that outlive their connection."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta

from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.http.tenants import Salt
from warmslot.api.resumable.streams import MAX_STREAMS, StreamEndedError, StreamKey, checked_id
from warmslot.api.router.manager import ModelManager


class _LookupBody(msgspec.Struct):
    conversation_ids: Annotated[list[str], Meta(max_length=4 * MAX_STREAMS)] | None = None
    cache_salt: Salt | None = None


async def follow(models: ModelManager, ctx: RequestContext) -> None:
    key = _stream_key(ctx)
    if not re.fullmatch("[0-9]{0,19}", given := ctx.http_request.query.get("from", "")):
        raise ApiError(400, "invalid from: it must be a count of bytes")
    offset = int(given or 0)
    if not (buffer := ctx.streams.find(key)):
        raise ApiError(404, "no such stream: it may have expired or been cancelled")
    if offset < buffer.first_offset:
        raise ApiError(400, f"invalid from: the bytes before {buffer.first_offset} are no longer held")
    if offset > buffer.total_bytes:
        raise ApiError(400, f"invalid from: the stream has only {buffer.total_bytes} bytes")
    ctx.summary = f"from byte {offset}"
    await ctx.connection.begin_events()
    if ctx.http_request.method != "HEAD":
        ctx.follow(buffer, offset)


async def cancel(models: ModelManager, ctx: RequestContext) -> None:
    if buffer := ctx.streams.end(_stream_key(ctx), StreamEndedError("cancelled")):
        await buffer.finished()
    ctx.connection.send_no_content()


async def lookup(models: ModelManager, ctx: RequestContext) -> None:
    wanted = await ctx.parse(_LookupBody, lambda body: set(body.conversation_ids or ()) - {""})
    found = [
        {
            "conversation_id": name,
            "is_done": bool(buffer.completed_at),
            "total_bytes": buffer.total_bytes,
            "started_at": buffer.started_at,
            "completed_at": buffer.completed_at,
        }
        for name, buffer in ctx.streams.of_tenant(ctx.tenant()).items()
        if not wanted.isdisjoint(_stems(name))
    ]
    await ctx.send_json(found)


def _stream_key(ctx: RequestContext) -> StreamKey:
    request = ctx.http_request
    return StreamKey(ctx.tenant(), checked_id(request.match_info.get("id") or request.query.get("conv_id", "")))


def _stems(name: str) -> list[str]:
    """Returns the ids that match a stream. llama-server's page streams under `id::model`, and looks up `id`."""
    return [name, *(name[: separator.start()] for separator in re.finditer("(?=::)", name))]
