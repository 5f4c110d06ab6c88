"""/v1/responses, and the routes below it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from warmslot.api.app_state import AppState
from warmslot.api.dialects.responses.body import Input, ResponsesBody, ResponsesChat, to_chat
from warmslot.api.dialects.responses.input_items import page
from warmslot.api.dialects.responses.stored import NotStoredError, StoredResponses
from warmslot.api.dialects.responses.truncation import truncated
from warmslot.api.dialects.responses.writer import ResponsesWriter
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError, unsupported
from warmslot.api.pipeline.generation import Dialect
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.chat.replay import ReplyStore, reply_id_in
from warmslot.chat.reply_file import NotErasedError

Result = TypeVar("Result")


class _ResponsesDialect(Dialect):
    async def parse(self, app: AppState, ctx: RequestContext, then: Callable[[GenerationRequest], Result]) -> Result:
        return await _parse(app, ctx, lambda chat: then(GenerationRequest.of(app, chat.tenant, chat.given.body, chat)))


DIALECT = _ResponsesDialect(ResponsesBody, ResponsesWriter)


async def input_tokens(app: AppState, ctx: RequestContext) -> None:
    count = await _parse(app, ctx, lambda chat: chat.render().counter(), only_counts=True)
    await ctx.send_json({"object": "response.input_tokens", "input_tokens": await count()})


async def retrieve(app: AppState, ctx: RequestContext) -> None:
    if ctx.http_request.query.get("stream") == "true":
        raise unsupported("streaming a stored response")
    stored = StoredResponses(app.responses, ctx.tenant())
    await ctx.send_json(stored.response(ctx.http_request.match_info["id"]))


async def input_items(app: AppState, ctx: RequestContext) -> None:
    stored, response_id = StoredResponses(app.responses, ctx.tenant()), ctx.http_request.match_info["id"]
    query = ctx.http_request.query
    await ctx.send_json(await asyncio.to_thread(lambda: page(response_id, stored.input(response_id), query)))


async def delete(app: AppState, ctx: RequestContext) -> None:
    """Erases the reply on disk too, where it may be left from before a restart, even with --no-replay-replies."""
    response_id, tenant = ctx.http_request.match_info["id"], ctx.tenant()
    replies = app.replies or ReplyStore(app.model.template.source, app.settings.disk.folder)
    if response_id != f"resp_{(reply_id := reply_id_in(response_id))}":
        raise NotStoredError(404, "Response", response_id)
    try:
        async with replies.deletions:
            was_on_disk = await asyncio.to_thread(replies.delete, tenant, reply_id)
    except NotErasedError as error:
        raise ApiError(503, f"the response is not deleted, as its reply cannot be erased on disk: {error}") from None
    if not StoredResponses(app.responses, tenant).delete(response_id) and not was_on_disk:
        raise NotStoredError(404, "Response", response_id)
    await ctx.send_json({"id": response_id, "object": "response.deleted", "deleted": True})


async def _parse(
    app: AppState, ctx: RequestContext, then: Callable[[ResponsesChat], Result], *, only_counts: bool = False
) -> Result:
    """Parses the body, and calls `then` in a thread. Truncation may wait for images, so it holds no thread."""

    def read(body: ResponsesBody) -> Input | Result:
        given = Input(app, ctx.tenant(body.cache_salt), body, only_counts=only_counts)
        return given if body.truncation == "auto" else then(to_chat(given))

    result = await ctx.parse(ResponsesBody, read, may_block=True)
    return await asyncio.to_thread(then, await truncated(result)) if isinstance(result, Input) else result
