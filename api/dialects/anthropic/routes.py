"""/v1/messages and /v1/messages/count_tokens."""

from functools import partial

from warmslot.api.app_state import AppState
from warmslot.api.dialects.anthropic.body import MessagesBody, to_request
from warmslot.api.dialects.anthropic.writer import MessagesWriter
from warmslot.api.http.context import RequestContext
from warmslot.api.pipeline.generation import Dialect, count_prompt

DIALECT = Dialect(MessagesBody, to_request, MessagesWriter)
_COUNTING = Dialect(MessagesBody, partial(to_request, only_counts=True), MessagesWriter)


async def count_tokens(app: AppState, ctx: RequestContext) -> None:
    await ctx.send_json({"input_tokens": await count_prompt(_COUNTING, app, ctx)})
