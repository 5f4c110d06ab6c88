"""Runs a request of any dialect, and sends its events as they come or its answer at the end."""

import asyncio

from warmslot.api.http.context import Exchange
from warmslot.api.http.pings import pinging
from warmslot.api.monitoring.request_trace import Report
from warmslot.api.pipeline.events import Event, merge
from warmslot.api.pipeline.response_writer import Reply
from warmslot.api.resumable.streams import ReplacedError
from warmslot.errors import InvalidRequestError

MAX_UNSTREAMED_LOGPROBS = 2**19


class _Streamed:
    def __init__(self, reply: Reply, exchange: Exchange) -> None:
        self._reply = reply
        self._exchange = exchange
        exchange.failure = reply.failure

    async def add(self, event: Event, *, more_ready: bool) -> None:
        await self._exchange.send_events(self._reply.chunks(event), more_ready=more_ready)

    async def finish(self) -> None:
        await self._exchange.send_events(self._reply.ending())


class _Unstreamed:
    def __init__(self, reply: Reply, exchange: Exchange) -> None:
        self._reply = reply
        self._exchange = exchange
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
        await self._exchange.send_json(await asyncio.to_thread(whole, results) if self._logprobs else whole(results))


async def generate(reply: Reply, exchange: Exchange) -> None:
    """Any exception, such as the cancellation that a lost connection causes, cancels all of the request's jobs."""
    service, request = reply.service, reply.request
    jobs = await service.jobs(request, tenant := exchange.tenant(request.cache_salt))
    reply.choices += [reply.new_choice(index, job) for index, job in enumerate(jobs)]
    sink = _Streamed(reply, exchange) if request.stream else _Unstreamed(reply, exchange)
    await exchange.take_conversation(streamed=request.stream)
    exchange.summary = f"id {reply.id}"
    with Report(reply, exchange.request.path, tenant, exchange.arrived_at) as report:
        await _run(reply, exchange, sink, report)
    await sink.finish()


async def _run(reply: Reply, exchange: Exchange, sink: _Streamed | _Unstreamed, report: Report) -> None:
    service, choices = reply.service, {choice.job.id: choice for choice in reply.choices}
    jobs = [choice.job for choice in reply.choices]
    ping_interval_s = service.settings.ping_interval_s if reply.request.stream else 0
    # A ping sends the headers, so they begin only once nothing can refuse the request.
    async with service.runtime.generate(jobs) as stream, pinging(exchange, reply.ping, ping_interval_s):
        try:
            async for output in stream:
                report.see(event := choices[output.job_id].advance(output))
                stream.hold_back(output.job_id, event.choice.text.held_pieces)
                if event.finish and not output.finish:
                    stream.stop(output.job_id)
                await sink.add(event, more_ready=stream.ready())
        finally:
            if isinstance(exchange.interruption, ReplacedError):
                for job in jobs:
                    stream.stop(job.id)  # unlike cancelling, it leaves the successor every token
            if all(hasattr(choice, "latest") for choice in reply.choices):
                exchange.summary = reply.summary()
