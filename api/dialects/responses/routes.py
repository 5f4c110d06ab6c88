"""/v1/responses, and the routes below it."""

import asyncio
from functools import partial

from warmslot.api.app_state import AppState
from warmslot.api.dialects.responses.body import Input, ResponsesBody, ResponsesRequest, to_request
from warmslot.api.dialects.responses.input_items import page
from warmslot.api.dialects.responses.stored import NotStoredError, StoredResponses
from warmslot.api.dialects.responses.truncation import truncated
from warmslot.api.dialects.responses.writer import ResponsesWriter
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError, unsupported
from warmslot.api.pipeline.generation import Deferred, Dialect
from warmslot.api.router.manager import ModelManager
from warmslot.chat.replay import ReplyStore, reply_id_in
from warmslot.chat.reply_file import NotErasedError

_Parsed = ResponsesRequest | Deferred[ResponsesRequest]


def _parse(app: AppState, tenant: bytes, body: ResponsesBody, only_counts: bool = False) -> _Parsed:
    given = Input(app, tenant, body, only_counts=only_counts)
    return Deferred(partial(truncated, given)) if body.truncation == "auto" else to_request(given)


DIALECT = Dialect(ResponsesBody, _parse, ResponsesWriter)
COUNTING = Dialect(ResponsesBody, partial(_parse, only_counts=True), ResponsesWriter)


async def retrieve(models: ModelManager, ctx: RequestContext) -> None:
    if ctx.http_request.query.get("stream") == "true":
        raise unsupported("streaming a stored response")
    stored = StoredResponses(models.shared.responses, ctx.tenant())
    await ctx.send_json(stored.response(ctx.http_request.match_info["id"]))


async def input_items(models: ModelManager, ctx: RequestContext) -> None:
    stored, response_id = StoredResponses(models.shared.responses, ctx.tenant()), ctx.http_request.match_info["id"]
    query = ctx.http_request.query
    await ctx.send_json(await asyncio.to_thread(lambda: page(response_id, stored.input(response_id), query)))


async def delete(models: ModelManager, ctx: RequestContext) -> None:
    """Erases the reply on disk too, where it may be left from before a restart, even with --no-replay-replies."""
    response_id, tenant = ctx.http_request.match_info["id"], ctx.tenant()
    was_on_disk = False
    if response_id != f"resp_{(reply_id := reply_id_in(response_id))}":
        raise NotStoredError(404, "Response", response_id)
    try:
        for replies in _reply_stores(models):
            async with replies.deletions:
                was_on_disk |= await asyncio.to_thread(replies.delete, tenant, reply_id)
    except NotErasedError as error:
        raise ApiError(503, f"the response is not deleted, as its reply cannot be erased on disk: {error}") from None
    if not StoredResponses(models.shared.responses, tenant).delete(response_id) and not was_on_disk:
        raise NotStoredError(404, "Response", response_id)
    await ctx.send_json({"id": response_id, "object": "response.deleted", "deleted": True})


def _reply_stores(models: ModelManager) -> list[ReplyStore]:
    """Includes the folders of the models that are not loaded."""
    folders = {each.listing.settings.disk.folder for each in models.models}
    stores = [app.replies or ReplyStore(app.model.template.source, app.settings.disk.folder) for app in models.apps]
    return stores + [
        ReplyStore("", each) for each in folders - {"", *(app.settings.disk.folder for app in models.apps)}
    ]
