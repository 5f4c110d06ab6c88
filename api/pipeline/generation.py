"""Runs a request of any dialect, and sends its events as they come or its answer at the end."""

import asyncio

from warmslot.api.http.context import RequestContext
from warmslot.api.http.pings import pinging
from warmslot.api.monitoring.request_trace import RequestTrace
from warmslot.api.pipeline.events import Event, merge
from warmslot.api.pipeline.response_writer import ResponseWriter
from warmslot.api.resumable.streams import ReplacedError
from warmslot.errors import InvalidRequestError

MAX_UNSTREAMED_LOGPROBS = 2**19


class _Streamed:
    def __init__(self, reply: ResponseWriter, ctx: RequestContext) -> None:
        self._reply = reply
        self._ctx = ctx
        ctx.failure = reply.failure

    async def add(self, event: Event, *, more_ready: bool) -> None:
        await self._ctx.send_events(self._reply.chunks(event), more_ready=more_ready)

    async def finish(self) -> None:
        await self._ctx.send_events(self._reply.ending())


class _Unstreamed:
    def __init__(self, reply: ResponseWriter, ctx: RequestContext) -> None:
        self._reply = reply
        self._ctx = ctx
        self._events: list[list[Event]] = [[] for _ in reply.choices]
        self._logprobs = 0

    async def add(self, event: Event, *, more_ready: bool) -> None:
        self._reply.absorb(event)
        self._events[event.choice.index].append(event)
        self._logprobs += len(event.choice.latest.top)
        if self._logprobs > MAX_UNSTREAMED_LOGPROBS:
            raise InvalidRequestError(
                f"the answer would hold over {MAX_UNSTREAMED_LOGPROBS} top logprobs: ask for fewer, or set stream"
            )

    async def finish(self) -> None:
        results = [merge(events) for events in self._events]
        whole = self._reply.whole
        await self._ctx.send_json(await asyncio.to_thread(whole, results) if self._logprobs else whole(results))


async def generate(reply: ResponseWriter, ctx: RequestContext) -> None:
    """Any exception, such as the cancellation that a lost connection causes, cancels all of the request's requests."""
    app, request = reply.app, reply.request
    requests = await app.requests(request, tenant := ctx.tenant(request.cache_salt))
    reply.choices += [reply.new_choice(index, engine_request) for index, engine_request in enumerate(requests)]
    sink = _Streamed(reply, ctx) if request.stream else _Unstreamed(reply, ctx)
    await ctx.take_conversation(streamed=request.stream)
    ctx.summary = f"id {reply.id}"
    with RequestTrace(reply, ctx.request.path, tenant, ctx.arrived_at) as report:
        await _run(reply, ctx, sink, report)
    await sink.finish()


async def _run(reply: ResponseWriter, ctx: RequestContext, sink: _Streamed | _Unstreamed, report: RequestTrace) -> None:
    app, choices = reply.app, {choice.request.id: choice for choice in reply.choices}
    requests = [choice.request for choice in reply.choices]
    ping_interval_s = app.settings.http.ping_interval_s if reply.request.stream else 0
    # A ping sends the headers, so they begin only once nothing can refuse the request.
    async with app.runtime.generate(requests) as stream, pinging(ctx, reply.ping, ping_interval_s):
        try:
            async for output in stream:
                report.see(event := choices[output.request_id].advance(output))
                stream.hold_back(output.request_id, event.choice.text.held_pieces)
                if event.finish and not output.finish:
                    stream.stop(output.request_id)
                await sink.add(event, more_ready=stream.ready())
        finally:
            if isinstance(ctx.interruption, ReplacedError):
                for request in requests:
                    stream.stop(request.id)  # unlike cancelling, it leaves the successor every token
            if all(hasattr(choice, "latest") for choice in reply.choices):
                ctx.summary = reply.summary()
