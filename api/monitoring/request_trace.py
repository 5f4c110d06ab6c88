"""Follows one request, for its answer, the log, the trace, the metrics and the web page."""

import asyncio
import time
from array import array
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Self

from warmslot.api.monitoring.explaining import cache_fields, excerpts
from warmslot.api.pipeline.events import Choice, Event
from warmslot.api.pipeline.response_writer import ResponseWriter
from warmslot.cache.hashes import TOKEN_BYTES, pack
from warmslot.cache.misses import Earlier, Fate, find_miss
from warmslot.engine.reuse.boundaries import MIN_GAP_TOKENS
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import EngineOutput
from warmslot.scheduler.status import QueueFullError

REMEMBERED_CHOICES = 4
"""Of one prompt. Each takes the room of that prompt, which more would take from all other chats."""

_OUTCOMES: dict[str, tuple[type, ...]] = {
    "finished": (NoneType,),
    "cancelled": (asyncio.CancelledError, ConnectionError),
    "refused": (QueueFullError,),
}


@dataclass(slots=True)
class _Course:
    """Of one choice."""

    packed: bytes
    earlier: Earlier
    is_forgotten: bool
    reply: "array[int]" = field(default_factory=lambda: array("i"))  # up to a context shift
    seen: EngineOutput | None = None
    has_ended: bool = False


class RequestTrace:
    def __init__(self, reply: ResponseWriter, route: str, tenant: bytes, arrived_at: float) -> None:
        self._reply, self._app, self._tenant, self._arrived_at = reply, reply.app, tenant, arrived_at
        self._activity = self._app.activities.of(tenant)
        self._courses: list[_Course] = []
        self._read_prompts: set[int] = set()
        for prompt in reply.request.prompts:
            earlier = self._app.sequences.closest(tenant, packed := pack(prompt.tokens))
            self._courses += [
                _Course(packed, earlier, n >= REMEMBERED_CHOICES) for n in range(reply.request.choices_per_prompt)
            ]
        prompt_tokens = sum(len(prompt.tokens) for prompt in reply.request.prompts)
        facts = {"route": route, "prompt_tokens": prompt_tokens, "choices": len(self._courses)}
        self._trace("received", **facts, stream=reply.request.stream)
        self._row: dict[str, Any] = {"time": time.time(), "state": "queued", "generated_tokens": 0}
        self._row |= facts
        self._activity.requests.appendleft(self._row)

    def see(self, event: Event) -> None:
        choice, output = event.choice, event.choice.latest
        course, replica = self._courses[choice.index], self._replica(output)
        seen, course.seen = course.seen, output
        if seen is None or (seen.losses, seen.pauses) != (output.losses, output.pauses):
            self._trace_turn(choice, seen)
        computed_tokens = self._app.metrics.of(replica).count(seen, output)
        self._activity.count(computed_tokens, len(event.tokens))
        if output.token is not None:
            self._row["generated_tokens"] += 1
            if not output.is_truncated:
                course.reply.append(output.token)
        if not choice.cache_fields and (output.token is not None or output.finish):
            self._explain(choice, course, output)
        if event.finish:
            self._remember(course, output, is_finished=True)
            self._trace("reply", choice=choice.index, finish=event.finish, **choice.counts())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        outcome = next((name for name, kinds in _OUTCOMES.items() if isinstance(error, kinds)), "failed")
        for course in self._courses:
            if not course.has_ended and course.seen:
                self._remember(course, course.seen, is_finished=False)
        first = self._reply.choices[0]
        self._row["state"] = outcome
        if first.decoded_tokens > 1:
            self._row["tokens_per_second"] = first.reply_timings()["predicted_per_second"]
        self._app.metrics.count_request(self._row.get("replica"), outcome)
        self._trace("ended", outcome=outcome, elapsed_ms=self._elapsed_ms())

    def _trace_turn(self, choice: Choice, seen: EngineOutput | None) -> None:
        output = choice.latest
        place = {"slot": output.slot_id, "replica": self._replica(output)}
        if seen is None:
            waited_ms = max(0.0, round(self._elapsed_ms() - output.prompt_ms, 3))
            self._trace("started", choice=choice.index, **place, waited_ms=waited_ms)
            if self._row["state"] == "queued":
                self._row |= place | {"state": "reading"}
        if output.losses > (seen.losses if seen else 0):
            self._row |= place
            self._trace("resumed", choice=choice.index, **place, cause="lost", generated_tokens=choice.decoded_tokens)
        if output.pauses > (seen.pauses if seen else 0):
            self._trace("resumed", choice=choice.index, **place, cause="paused", generated_tokens=choice.decoded_tokens)

    def _explain(self, choice: Choice, course: _Course, read: EngineOutput) -> None:
        app, replica, elapsed_ms = self._app, self._replica(read), self._elapsed_ms()
        fate, slack_tokens = course.earlier.fate, MIN_GAP_TOKENS if app.limits.states else 0
        is_elsewhere = fate.replica != replica and fate.device == app.runtime.lost_devices(fate.replica)
        miss = find_miss(choice.request, read, course.earlier, is_elsewhere, slack_tokens)
        if self._reply.has_new_date and miss.reason in ("new", "differs", "no_checkpoint"):
            miss = miss._replace(reason="date_changed")
        fields = choice.cache_fields = cache_fields(read, miss, course.earlier, self._reply.place)
        app.metrics.of(replica).first_token.observe(elapsed_ms / 1000)
        if (prompt := choice.index // self._reply.request.choices_per_prompt) not in self._read_prompts:
            self._read_prompts.add(prompt)  # to its other choices, what this one has computed looks cached
            app.metrics.of(replica).count_prompt(read, miss.reason)
        facts = {"cached_tokens": read.cached_tokens, "first_token_ms": elapsed_ms} | fields
        if app.trace.is_on:
            texts = excerpts(choice.request.prompt, miss, course.earlier, app.model.tokenizer)
            self._trace("prompt_read", choice=choice.index, **facts, **texts)
        if self._row["state"] == "reading":
            self._row |= facts | {"state": "generating"}
        course.earlier = Earlier()

    def _remember(self, course: _Course, last: EngineOutput, *, is_finished: bool) -> None:
        """The last token of a reply was never computed."""
        course.has_ended, reply = True, course.reply[:-1]
        computed_tokens = last.read_tokens + len(reply)
        metrics = self._app.metrics
        metrics.longest_tokens = max(metrics.longest_tokens, computed_tokens)
        replica = self._replica(last)
        fate = Fate(replica, computed_tokens, device=self._app.runtime.lost_devices(replica))
        fate = fate._replace(prompt_tokens=len(course.packed) // TOKEN_BYTES, day=self._reply.day)
        if last.is_approximate:
            fate = fate._replace(kept_tokens=last.exact_tokens, beyond="shifted")
        elif not is_finished:
            fate = fate._replace(kept_tokens=computed_tokens - computed_tokens % PAGE_TOKENS, beyond="cancelled")
        if not course.is_forgotten:
            self._app.sequences.add(self._tenant, course.packed + reply.tobytes(), fate)

    def _replica(self, output: EngineOutput) -> int:
        return self._app.runtime.replica_of(output.slot_id)

    def _elapsed_ms(self) -> float:
        return round((time.perf_counter() - self._arrived_at) * 1000, 3)

    def _trace(self, event: str, **details: Any) -> None:
        self._app.trace.write(event, self._reply.id, **details)
