"""/v1/responses, and the routes below it."""

from warmslot.api.chats import Chat, answer, count_prompt
from warmslot.api.dialects.responses.body import ResponsesBody, Translation
from warmslot.api.dialects.responses.reply import ResponsesReply, error_form
from warmslot.api.dialects.responses.stored import StoredResponses
from warmslot.api.exchange import Exchange
from warmslot.api.service import Service

__all__ = ["create", "delete", "error_form", "input_tokens", "retrieve"]


async def create(service: Service, exchange: Exchange) -> None:
    def translate(body: ResponsesBody) -> ResponsesReply:
        return ResponsesReply(Translation(service, exchange.tenant(body.cache_salt), body), body)

    await answer(exchange, ResponsesBody, translate)


async def input_tokens(service: Service, exchange: Exchange) -> None:
    def translate(body: ResponsesBody) -> Chat:
        return Translation(service, exchange.tenant(body.cache_salt), body, only_counts=True).chat

    tokens = await count_prompt(exchange, ResponsesBody, translate)
    await exchange.send_json({"object": "response.input_tokens", "input_tokens": tokens})


async def retrieve(service: Service, exchange: Exchange) -> None:
    stored = StoredResponses(service.responses, exchange.tenant())
    await exchange.send_json(stored.response(exchange.request.match_info["id"]))


async def delete(service: Service, exchange: Exchange) -> None:
    response_id = exchange.request.match_info["id"]
    StoredResponses(service.responses, exchange.tenant()).delete(response_id)
    await exchange.send_json({"id": response_id, "object": "response.deleted", "deleted": True})
