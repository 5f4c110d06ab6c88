"""/v1/messages and /v1/messages/count_tokens."""

from warmslot.api.app_state import AppState
from warmslot.api.dialects.anthropic.body import MessagesBody, to_chat
from warmslot.api.dialects.anthropic.writer import MessagesWriter, error_form
from warmslot.api.http.context import RequestContext
from warmslot.api.pipeline.chats import Chat, answer, count_prompt

__all__ = ["count_tokens", "create", "error_form"]


async def create(app: AppState, ctx: RequestContext) -> None:
    def translate(body: MessagesBody) -> MessagesWriter:
        return MessagesWriter(to_chat(app, ctx.tenant(body.cache_salt), body), body)

    await answer(ctx, MessagesBody, translate)


async def count_tokens(app: AppState, ctx: RequestContext) -> None:
    def translate(body: MessagesBody) -> Chat:
        return to_chat(app, ctx.tenant(body.cache_salt), body, only_counts=True)

    await ctx.send_json({"input_tokens": await count_prompt(ctx, MessagesBody, translate)})
