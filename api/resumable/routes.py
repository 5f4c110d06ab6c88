"""The routes of streams that outlive their connection."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta

from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.http.tenants import Salt
from warmslot.api.resumable.streams import MAX_STREAMS, StreamEndedError, StreamKey, checked_id


class _LookupBody(msgspec.Struct):
    conversation_ids: Annotated[list[str], Meta(max_length=4 * MAX_STREAMS)] | None = None
    cache_salt: Salt | None = None


async def follow(models: object, ctx: RequestContext) -> None:
    key = stream_key(ctx)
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


async def cancel(models: object, ctx: RequestContext) -> None:
    key, error = stream_key(ctx), StreamEndedError("cancelled")
    if buffer := ctx.streams.end(key, error):
        await buffer.finished()
    await ctx.streams.end_elsewhere(key, error)
    ctx.connection.send_no_content()


async def lookup(models: object, ctx: RequestContext) -> None:
    wanted = await ctx.parse(_LookupBody, lambda body: set(body.conversation_ids or ()) - {""})
    streams = ctx.streams.of_tenant(ctx.tenant()) + await ctx.streams.of_tenant_elsewhere(ctx.tenant())
    await ctx.send_json([each for each in streams if not wanted.isdisjoint(_stems(each["conversation_id"]))])


def stream_key(ctx: RequestContext) -> StreamKey:
    request = ctx.http_request
    return StreamKey(ctx.tenant(), checked_id(request.match_info.get("id") or request.query.get("conv_id", "")))


def _stems(name: str) -> list[str]:
    """Returns the ids that match a stream. llama-server's page streams under `id::model`, and looks up `id`."""
    return [name, *(name[: separator.start()] for separator in re.finditer("(?=::)", name))]
