"""The path that a generation request of every dialect takes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from warmslot.actors.supervision.output_stream import OutputStream
from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.monitoring.request_trace import RequestTrace
from warmslot.api.pipeline.events import Choice, Event
from warmslot.api.pipeline.fields import GenerationFields
from warmslot.api.pipeline.prompts import TextCompletionFields
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.api.pipeline.response_writer import ResponseWriter
from warmslot.api.resumable.streams import ReplacedError
from warmslot.engine.messages import TokenRun
from warmslot.errors import InvalidRequestError

MAX_UNSTREAMED_LOGPROBS = 2**19
_INLINE_TOKENS = 256  # a longer unstreamed response is built off the event loop

Request = TypeVar("Request", bound=GenerationRequest)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Deferred(Generic[Request]):
    """A request that has to wait for something before it is fully parsed, and must not hold a thread meanwhile."""

    finish: Callable[[], Awaitable[Request]]


@dataclass(frozen=True)
class Dialect(Generic[Request]):
    """Says how one API's request is parsed and how its response is written."""

    body_type: type[GenerationFields]
    to_request: Callable[[AppState, bytes, Any], Request | Deferred[Request]]
    writer_type: Callable[[Request], ResponseWriter]

    async def parse(self, app: AppState, ctx: RequestContext, then: Callable[[Request], Result]) -> Result:
        """Parses the body and calls `then` on the request. Both share one trip to a worker thread, if they need one."""

        def work(body: GenerationFields) -> Result | Deferred[Request]:
            request = self.to_request(app, ctx.tenant(body.cache_salt), body)
            return request if isinstance(request, Deferred) else then(request)

        is_chat = not issubclass(self.body_type, TextCompletionFields)  # even a short chat can name stored history
        result = await ctx.parse(self.body_type, work, may_block=is_chat)
        return await asyncio.to_thread(then, await result.finish()) if isinstance(result, Deferred) else result


async def generate(dialect: Dialect[Request], app: AppState, ctx: RequestContext) -> None:
    """Parses, renders, tokenises, submits and streams. Any exception, or a lost connection, cancels every choice."""
    if app.model.weights.spec.encoder:
        raise ApiError(501, f"{app.names[0]} is an encoder, which generates no text: use /v1/embeddings or /v1/rerank")
    writer = await dialect.parse(app, ctx, then=lambda parsed: dialect.writer_type(parsed.render().tokenise()))
    requests = await writer.request.engine_requests()
    writer.add_choices(requests)
    if is_streamed := bool(writer.body.stream):
        ctx.failure = writer.failure
    await ctx.claim_stream_id(streamed=is_streamed)
    ctx.summary = f"id {writer.request.id}"
    ping_interval_s = app.settings.http.ping_interval_s if is_streamed else 0
    with RequestTrace(writer.request, writer.choices, ctx) as trace:
        await trace.find_earlier()
        trace.note_submission()
        # A ping sends the headers, so pings begin only once the scheduler has accepted the requests.
        async with app.requests.generate(requests) as outputs, ctx.pinging(writer.ping, ping_interval_s):
            await _stream(outputs, writer, ctx, trace)
    await _finish(writer, ctx)


async def count_tokens(dialect: Dialect[Any], fields: dict[str, str], app: AppState, ctx: RequestContext) -> None:
    """Answers with the length of a chat's prompt, beside the fixed `fields` of the dialect's response."""
    count = await dialect.parse(app, ctx, then=lambda parsed: parsed.render().counter())
    await ctx.send_json(fields | {"input_tokens": await count()})


async def _stream(outputs: OutputStream, writer: ResponseWriter, ctx: RequestContext, trace: RequestTrace) -> None:
    """Turns each output into an event of its choice, which is sent at once or kept for an unstreamed response."""
    choices, logprobs, is_streamed = {choice.request.id: choice for choice in writer.choices}, 0, writer.body.stream
    takes_runs = writer.choices[0].takes_runs and not writer.body.timings_per_token

    def take_at_once(run: TokenRun) -> bool:
        if is_free := not is_streamed or ctx.is_free:
            data, _ = _take_run(outputs, run, choices[run.last.request_id], writer, trace)
            if data:
                ctx.send_at_once(data)
        return is_free

    outputs.take_at_once = take_at_once if takes_runs and not writer.choices[0].may_end_itself else None
    try:
        while await outputs.wait():
            if takes_runs and (run := outputs.next_run()):
                data, event = _take_run(outputs, run, choices[run.last.request_id], writer, trace)
            else:
                output = outputs.take()
                trace.record(event := choices[output.request_id].advance(output))
                outputs.hold_back(output.request_id, event.choice.text.held_pieces)
                if event.finish and not output.finish:
                    outputs.stop(output.request_id)
                if not is_streamed and (logprobs := logprobs + len(output.top)) > MAX_UNSTREAMED_LOGPROBS:
                    limit = f"{MAX_UNSTREAMED_LOGPROBS} top logprobs"
                    raise InvalidRequestError(f"the answer would hold over {limit}: ask for fewer, or set stream")
                data = await asyncio.to_thread(writer.take, event) if event.scores else writer.take(event)
            if is_streamed:
                if event.finish:
                    await writer.app.shared.settle()
                await ctx.send_events(data, more_ready=outputs.ready())
    finally:
        outputs.take_at_once = None  # it refers to the stream
        if isinstance(ctx.interruption, ReplacedError):
            for request_id in choices:
                outputs.stop(request_id)  # unlike cancelling, this leaves every token in the cache for the successor
        if all(hasattr(choice, "latest") for choice in writer.choices):
            ctx.summary = writer.summary()


def _take_run(
    outputs: OutputStream, run: TokenRun, choice: Choice, writer: ResponseWriter, trace: RequestTrace
) -> tuple[bytes, Event]:
    """Gives each token its own event, as if it had come alone, and does all else once. Returns the last event too."""
    choice.latest, data = run.last, b""
    for count, token in enumerate(run.tokens, 1):
        if (event := choice.add(token)).finish:
            run = run.first(count)
            choice.latest = run.last
            break
        data += writer.take(event)
    outputs.take_run(run, choice.text.held_pieces)
    trace.record(event, run.times_ms)
    if event.finish:
        outputs.stop(run.request_id)
        data += writer.take(event)
    return data, event


async def _finish(writer: ResponseWriter, ctx: RequestContext) -> None:
    has_many_logprobs = writer.body.top_logprobs_wanted() or writer.scores_prompt
    if writer.body.stream:
        await ctx.send_events(writer.ending())
        return
    is_long = has_many_logprobs or writer.usage()["completion_tokens"] > _INLINE_TOKENS
    answer = await asyncio.to_thread(writer.whole) if is_long else writer.whole()
    await writer.app.shared.settle()
    await ctx.send_json(answer)
