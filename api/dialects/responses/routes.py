"""/v1/responses, and the routes below it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from warmslot.api.app_state import Service
from warmslot.api.dialects.responses.body import Input, ResponsesBody, Translation
from warmslot.api.dialects.responses.input_items import page
from warmslot.api.dialects.responses.stored import NotStoredError, StoredResponses
from warmslot.api.dialects.responses.truncation import truncated
from warmslot.api.dialects.responses.writer import ResponsesReply, error_form
from warmslot.api.http.context import Exchange
from warmslot.api.http.errors import ApiError, unsupported
from warmslot.api.pipeline.chats import send_reply
from warmslot.chat.replay import ReplyMemory, reply_id_in
from warmslot.chat.reply_file import NotErasedError

__all__ = ["create", "delete", "error_form", "input_items", "input_tokens", "retrieve"]

Result = TypeVar("Result")


async def create(service: Service, exchange: Exchange) -> None:
    await send_reply(exchange, await _translated(service, exchange, ResponsesReply))


async def input_tokens(service: Service, exchange: Exchange) -> None:
    count = await _translated(service, exchange, lambda translation: translation.chat.counter(), only_counts=True)
    await exchange.send_json({"object": "response.input_tokens", "input_tokens": await count()})


async def retrieve(service: Service, exchange: Exchange) -> None:
    if exchange.request.query.get("stream") == "true":
        raise unsupported("streaming a stored response")
    stored = StoredResponses(service.responses, exchange.tenant())
    await exchange.send_json(stored.response(exchange.request.match_info["id"]))


async def input_items(service: Service, exchange: Exchange) -> None:
    stored, response_id = StoredResponses(service.responses, exchange.tenant()), exchange.request.match_info["id"]
    query = exchange.request.query
    await exchange.send_json(await asyncio.to_thread(lambda: page(response_id, stored.input(response_id), query)))


async def delete(service: Service, exchange: Exchange) -> None:
    """Erases the reply on disk too, where it may be left from before a restart, even with --no-replay-replies."""
    response_id, tenant = exchange.request.match_info["id"], exchange.tenant()
    replies = service.replies or ReplyMemory(service.model.template.source, service.settings.disk.folder)
    if response_id != f"resp_{(reply_id := reply_id_in(response_id))}":
        raise NotStoredError(404, "Response", response_id)
    try:
        async with replies.deletions:
            was_on_disk = await asyncio.to_thread(replies.forget, tenant, reply_id)
    except NotErasedError as error:
        raise ApiError(503, f"the response is not deleted, as its reply cannot be erased on disk: {error}") from None
    if not StoredResponses(service.responses, tenant).delete(response_id) and not was_on_disk:
        raise NotStoredError(404, "Response", response_id)
    await exchange.send_json({"id": response_id, "object": "response.deleted", "deleted": True})


async def _translated(
    service: Service, exchange: Exchange, finish: Callable[[Translation], Result], *, only_counts: bool = False
) -> Result:
    """Reads the request, and calls `finish` in a thread. Truncation may wait for images, so it holds no thread."""

    def read(body: ResponsesBody) -> Input | Result:
        given = Input(service, exchange.tenant(body.cache_salt), body, only_counts=only_counts)
        return given if body.truncation == "auto" else finish(Translation(given))

    result = await exchange.parse(ResponsesBody, read, may_block=True)
    return await asyncio.to_thread(finish, await truncated(result)) if isinstance(result, Input) else result
