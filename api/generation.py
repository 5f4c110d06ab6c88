"""Runs a request of any dialect, and sends its events as they come or its answer at the end."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from warmslot.api.events import Choice, Event, Sampled, merge
from warmslot.api.exchange import WRITE_BYTES, Exchange
from warmslot.api.fields import GenerationFields
from warmslot.api.request import Prompt
from warmslot.api.service import Service
from warmslot.errors import InvalidRequestError

MAX_UNSTREAMED_LOGPROBS = 2**19
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class Reply(ABC):
    """A dialect's way of writing the events of one request."""

    def __init__(self, service: Service, body: GenerationFields, prompts: list[Prompt]) -> None:
        self.service = service
        self.request = service.request(body, prompts)
        self.choices: list[Choice] = []
        self.top_key = "top_probs" if self.request.post_sampling else "top_logprobs"

    @abstractmethod
    def chunks(self, event: Event) -> bytes:
        """The server-sent events for one event."""

    @abstractmethod
    def whole(self, results: list[Event]) -> object:
        """The unstreamed answer, given each choice's events merged into one."""

    def ending(self) -> bytes:
        """What follows the last chunk."""
        return b""

    def progress(self, event: Event) -> list[dict[str, int]]:
        """The values of `prompt_progress` to send ahead of the event."""
        return event.choice.take_progress() if self.request.reports_progress else []

    def usage(self) -> dict[str, Any]:
        """Each prompt counts once, however many choices it has."""
        readers = self._prompt_readers()
        prompt_tokens = sum(len(choice.job.prompt) for choice in readers)
        completion_tokens = sum(choice.decoded_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.latest.cached_tokens for choice in readers)},
        }

    def timings(self) -> dict[str, Any]:
        """Of the first prompt, and of the first choice's reply."""
        return self._prompt_readers()[0].prompt_timings() | self.choices[0].reply_timings()

    def _prompt_readers(self) -> list[Choice]:
        """For each prompt, the choice that computed it. That can be any, and to the others its work looks cached."""
        size = self.request.choices_per_prompt
        siblings = (self.choices[start : start + size] for start in range(0, len(self.choices), size))
        return [min(choices, key=lambda choice: choice.latest.cached_tokens) for choices in siblings]

    def probabilities(self, tokens: Sequence[Sampled]) -> list[dict[str, Any]]:
        return [
            self._entry(token, logprob) | {self.top_key: [self._entry(*alternative) for alternative in top]}
            for token, logprob, top, _ in tokens
            if logprob is not None
        ]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self.service.model.tokenizer.piece(token, special=False)
        entry = {"id": token, "token": piece.decode(errors="replace"), "bytes": tuple(piece)}
        entry["logprob"] = max(logprob, _LEAST_LOGPROB)
        if self.request.post_sampling:
            entry["prob"] = math.exp(logprob)
        return entry


class _Streamed:
    """Gathers the chunks that are ready, so that they go out in one write."""

    def __init__(self, reply: Reply, exchange: Exchange) -> None:
        self._reply = reply
        self._exchange = exchange
        self._unsent = b""

    async def add(self, event: Event, *, more_ready: bool) -> None:
        self._unsent += self._reply.chunks(event)
        if not more_ready or len(self._unsent) >= WRITE_BYTES:
            await self.flush()

    async def flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data:
            await self._exchange.send_events(data)

    async def finish(self) -> None:
        self._unsent += self._reply.ending()
        await self.flush()


class _Unstreamed:
    def __init__(self, reply: Reply, exchange: Exchange) -> None:
        self._reply = reply
        self._exchange = exchange
        self._events: list[list[Event]] = [[] for _ in reply.choices]
        self._logprobs = 0

    async def add(self, event: Event, *, more_ready: bool) -> None:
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
    jobs = await service.jobs(request, exchange.tenant(request.cache_salt))
    for index, job in enumerate(jobs):
        echo = request.prompts[index // request.choices_per_prompt].echo
        reply.choices.append(Choice(index, job, echo, request.stop_strings, service.model.tokenizer))
    choices = {choice.job.id: choice for choice in reply.choices}
    sink = _Streamed(reply, exchange) if request.stream else _Unstreamed(reply, exchange)

    async with service.runtime.generate(jobs) as stream:
        async for output in stream:
            event = choices[output.job_id].advance(output)
            if event.finish == "word":
                stream.stop(output.job_id)
            await sink.add(event, more_ready=stream.ready())

    usage = reply.usage()
    exchange.summary = (
        f"{usage['prompt_tokens']} prompt tokens ({usage['prompt_tokens_details']['cached_tokens']} cached), "
        f"{usage['completion_tokens']} generated"
    )
    await sink.finish()
