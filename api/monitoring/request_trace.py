"""Follows one request, for its response, the log, the trace file, the metrics and the web page."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, Self

from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.monitoring.activity import without_text
from warmslot.api.monitoring.explaining import cache_fields, excerpts
from warmslot.api.monitoring.first_token import time_to_first_token
from warmslot.api.pipeline.chats import ChatRequest
from warmslot.api.pipeline.events import Choice, Event
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.cache.hashes import TOKEN_BYTES, common_prefix_length, pack
from warmslot.cache.misses import ClosestSequence, Outcome, find_miss
from warmslot.chat.token_origin import TokenOrigin, find_token_origin
from warmslot.engine.reuse.boundaries import MIN_GAP_TOKENS
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import EngineOutput
from warmslot.scheduler.messages import QueueFullError

REMEMBERED_CHOICES = 4
"""Only this many choices of a prompt are remembered. Each takes the prompt's room, at other chats' expense."""

_NO_SEQUENCE = ClosestSequence()
_OUTCOMES: dict[str, tuple[type, ...]] = {
    "finished": (NoneType,),
    "cancelled": (asyncio.CancelledError, ConnectionError),
    "refused": (QueueFullError,),
}


@dataclass(slots=True)
class _ChoiceRecord:
    packed: bytes  # the prompt
    earlier: ClosestSequence = _NO_SEQUENCE  # the remembered sequence that is closest to the prompt
    seen: EngineOutput | None = None  # the last output that was recorded
    has_ended: bool = False


class RequestTrace:
    """Reports one request's progress, and explains its use of the cache. It is a context manager around generation."""

    def __init__(self, request: GenerationRequest, choices: list[Choice], ctx: RequestContext) -> None:
        app = self._app = request.app
        chat = self._chat = request if isinstance(request, ChatRequest) else None
        self._request, self._choices, self._arrived_at = request, choices, ctx.arrived_at
        # Sequences of other adapters are no near miss.
        self._scope = request.tenant + choices[0].request.adapters.digest
        self._activity = app.activity_of(request.tenant)
        self._day = chat.conversation.day if chat and app.model.template.shows_date else None
        self._has_new_date = False
        self._records: list[_ChoiceRecord] = []
        self._counted_prompts: set[int] = set()
        prompts = [choice.request.prompt for choice in choices[:: request.body.choices_per_prompt]]
        for packed in map(pack, prompts):
            self._records += [_ChoiceRecord(packed) for _ in range(request.body.choices_per_prompt)]
        for kind, names in chat.notes.by_kind.items() if chat else ():
            self._trace(kind, names=list(names))
        details = {"route": ctx.http_request.path, "prompt_tokens": sum(map(len, prompts)), "choices": len(choices)}
        self._trace("received", **details, stream=bool(request.body.stream))
        self._row: dict[str, Any] = {"time": time.time(), "state": "queued", "generated_tokens": 0} | details
        self._activity.requests.appendleft(self._row)
        self._submitted_ms, self._waking_ms = 0.0, ctx.waking_s * 1000
        ctx.on_error = self._note_error

    def note_submission(self) -> None:
        self._submitted_ms = self._elapsed_ms()

    async def find_earlier(self) -> None:
        """Finds the remembered sequences that a miss will be explained by."""
        size = self._request.body.choices_per_prompt
        found = await self._app.sequences.closest(self._scope, [record.packed for record in self._records[::size]])
        for index, record in enumerate(self._records):
            record.earlier = found[index // size]
        await self._check_date()

    async def _check_date(self) -> None:
        """Finds out whether less of the prompt would be new if the template had written an earlier day's date.

        Where it parts from the closest earlier prompt does not tell, as that is often another chat of today.
        """
        if not (self._day and (chat := self._chat)):
            return
        sequences, filled, earlier = self._app.sequences, self._choices[0].request.prompt, self._records[0].earlier
        unfilled = chat.prompts[0].tokens  # before the images were expanded
        for day in await sequences.days_to_try(earlier, self._day):
            then = await asyncio.to_thread(chat.tokens_on, day)
            same_end = common_prefix_length(then[::-1], unfilled[::-1])
            if min(head := then[: len(then) - same_end], default=-1) < 0:  # no date, or one that follows an image
                continue
            then = head + filled[len(unfilled) - same_end :]
            (closest,) = await sequences.closest(self._scope, [pack(then)])
            if len(then) - closest.shared_tokens < len(filled) - earlier.shared_tokens:
                self._has_new_date = True
                return

    def record(self, event: Event, times_ms: Sequence[float] = ()) -> None:
        """`times_ms` are those of the tokens of the run that the event ends, if it ends one."""
        choice, output = event.choice, event.choice.latest
        record, replica = self._records[choice.index], self._replica(output)
        seen, record.seen = record.seen, output
        if seen is None or seen.losses != output.losses or seen.preemptions != output.preemptions:
            self._trace_start_or_resumption(choice, seen)
        computed_tokens = self._app.metrics.of(replica).count(seen, output, times_ms)
        self._activity.count(computed_tokens, tokens := len(times_ms or event.tokens))
        self._row["generated_tokens"] += tokens
        if not choice.cache_fields and (output.token is not None or output.finish):
            self._explain(choice, record, output)
        if event.finish:
            self._remember(choice, record, output, is_finished=True)
            self._trace("reply", choice=choice.index, finish=event.finish, **choice.counts())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        outcome = next((name for name, kinds in _OUTCOMES.items() if isinstance(error, kinds)), "failed")
        for choice, record in zip(self._choices, self._records, strict=True):
            if not record.has_ended and record.seen:
                self._remember(choice, record, record.seen, is_finished=False)
        first = self._choices[0]
        self._row["state"] = outcome
        if first.decoded_tokens > 1:
            self._row["tokens_per_second"] = first.reply_timings()["predicted_per_second"]
        self._app.metrics.count_request(self._row.get("replica"), outcome)
        self._trace("ended", outcome=outcome, elapsed_ms=self._elapsed_ms())

    def _note_error(self, error: ApiError) -> None:
        if self._row["state"] != "cancelled":
            self._row["error"] = without_text(error)

    def _trace_start_or_resumption(self, choice: Choice, seen: EngineOutput | None) -> None:
        output = choice.latest
        where = {"slot": output.slot_id, "replica": self._replica(output)}
        if seen is None:
            waited_ms = max(0.0, round(self._elapsed_ms() - output.prompt_ms, 3))
            self._trace("started", choice=choice.index, **where, waited_ms=waited_ms)
            if self._row["state"] == "queued":
                self._row |= where | {"state": "reading"}
        if output.losses > (seen.losses if seen else 0):
            self._row |= where
            self._trace("resumed", choice=choice.index, **where, cause="lost", generated_tokens=choice.decoded_tokens)
        if output.preemptions > (seen.preemptions if seen else 0):
            self._trace("resumed", choice=choice.index, **where, cause="paused", generated_tokens=choice.decoded_tokens)

    def _explain(self, choice: Choice, record: _ChoiceRecord, read: EngineOutput) -> None:
        app, replica, elapsed_ms = self._app, self._replica(read), self._elapsed_ms()
        outcome, slack_tokens = record.earlier.outcome, MIN_GAP_TOKENS if app.limits.states else 0
        is_elsewhere = outcome.replica != replica and outcome.device == app.requests.lost_devices(outcome.replica)
        miss = find_miss(choice.request, read, record.earlier, is_elsewhere, slack_tokens)
        if self._has_new_date and miss.reason in ("new", "differs", "no_checkpoint"):
            miss = miss._replace(reason="date_changed")
        fields = choice.cache_fields = cache_fields(read, miss, record.earlier, self._origin_of)
        split = time_to_first_token(elapsed_ms, self._submitted_ms, self._waking_ms, read.time_parts_ms)
        fields["time_to_first_token"] = split
        app.metrics.of(replica).count_first_token(elapsed_ms / 1000)
        if (prompt := choice.index // self._request.body.choices_per_prompt) not in self._counted_prompts:
            self._counted_prompts.add(prompt)  # to its other choices, what this one has computed looks cached
            app.metrics.of(replica).count_prompt(read, miss.reason)
        details = {"cached_tokens": read.cached_tokens, "first_token_ms": elapsed_ms} | fields
        if app.trace.is_on:
            texts = excerpts(choice.request.prompt, miss, record.earlier, app.model.tokenizer)
            self._trace("prompt_read", choice=choice.index, **details, **texts)
        if self._row["state"] == "reading":
            self._row |= details | {"state": "generating"}
        record.earlier = _NO_SEQUENCE

    def _remember(self, choice: Choice, record: _ChoiceRecord, last: EngineOutput, *, is_finished: bool) -> None:
        """Remembers the sequence for later explanations, without the reply's last token, which was never computed."""
        record.has_ended, reply = True, choice.token_ids[:-1]
        computed_tokens = last.read_tokens + len(reply)
        metrics = self._app.metrics
        metrics.longest_tokens = max(metrics.longest_tokens, computed_tokens)
        replica = self._replica(last)
        outcome = Outcome(replica, computed_tokens, device=self._app.requests.lost_devices(replica))
        outcome = outcome._replace(prompt_tokens=len(record.packed) // TOKEN_BYTES, day=self._day)
        if last.is_approximate:
            outcome = outcome._replace(kept_tokens=last.exact_tokens, beyond="shifted")
        elif not is_finished:
            outcome = outcome._replace(kept_tokens=computed_tokens - computed_tokens % PAGE_TOKENS, beyond="cancelled")
        if choice.index % self._request.body.choices_per_prompt < REMEMBERED_CHOICES:
            self._app.sequences.add(self._scope, record.packed + reply.tobytes(), outcome)

    def _origin_of(self, token: int) -> TokenOrigin | None:
        """Finds the chat message that a token of the prompt comes from."""
        if not (chat := self._chat):
            return None
        model, prompt = self._app.model, self._choices[0].request.prompt
        texts = [model.template.split_at_images(turn.content) for turn in chat.conversation.turns]
        return find_token_origin(chat.conversation, texts, prompt, token, model.tokenizer)

    def _replica(self, output: EngineOutput) -> int:
        return self._app.requests.replica_of(output.slot_id)

    def _elapsed_ms(self) -> float:
        return round((time.perf_counter() - self._arrived_at) * 1000, 3)

    def _trace(self, event: str, **details: Any) -> None:
        self._app.trace.write(event, self._request.id, **details)
