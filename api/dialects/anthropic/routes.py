"""/v1/messages and /v1/messages/count_tokens."""

from collections.abc import Awaitable, Callable

from warmslot.api.app_state import AppState
from warmslot.api.dialects.anthropic.body import MessagesBody, to_chat
from warmslot.api.dialects.anthropic.writer import MessagesWriter
from warmslot.api.http.context import RequestContext
from warmslot.api.pipeline.generation import Dialect

DIALECT = Dialect(MessagesBody, MessagesWriter, to_chat)


async def count_tokens(app: AppState, ctx: RequestContext) -> None:
    def counter(body: MessagesBody) -> Callable[[], Awaitable[int]]:
        return to_chat(app, ctx.tenant(body.cache_salt), body, only_counts=True).render().counter()

    count = await ctx.parse(MessagesBody, counter, may_block=True)
    await ctx.send_json({"input_tokens": await count()})
