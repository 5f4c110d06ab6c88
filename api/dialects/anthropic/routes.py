"""/v1/messages and /v1/messages/count_tokens."""

from warmslot.api.app_state import Service
from warmslot.api.dialects.anthropic.body import MessagesBody, to_chat
from warmslot.api.dialects.anthropic.writer import MessagesReply, error_form
from warmslot.api.http.context import Exchange
from warmslot.api.pipeline.chats import Chat, answer, count_prompt

__all__ = ["count_tokens", "create", "error_form"]


async def create(service: Service, exchange: Exchange) -> None:
    def translate(body: MessagesBody) -> MessagesReply:
        return MessagesReply(to_chat(service, exchange.tenant(body.cache_salt), body), body)

    await answer(exchange, MessagesBody, translate)


async def count_tokens(service: Service, exchange: Exchange) -> None:
    def translate(body: MessagesBody) -> Chat:
        return to_chat(service, exchange.tenant(body.cache_salt), body, only_counts=True)

    await exchange.send_json({"input_tokens": await count_prompt(exchange, MessagesBody, translate)})
