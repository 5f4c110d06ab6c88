"""The front end's record of each open job, from which it goes on elsewhere when its slot, device or scheduler is lost.

Generation is exact, so a request that reads the prompt and the reply so far draws just what the lost one would have.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from warmslot.cache.hashes import TOKEN_BYTES, unpack
from warmslot.engine.messages import RequestFailure
from warmslot.requests import EngineOutput, EngineRequest
from warmslot.scheduler.messages import QueuedRequest, Release

CLEARING_TOKENS = 8
"""A request that gets this much further than it ever has is not what made its last worker crash."""

SUSPICIOUS_STRIKES, MAX_STRIKES = 2, 4
"""A strike is a crash that a request has not been cleared of. Suspects are tried one at a time, to tell them apart.
Whoever shares a crash with the one on trial is a suspect too: it may be the culprit, sent again."""

MAX_LOSSES = 16


class DeviceLine(Protocol):
    def acknowledge(self, request_id: int, taken_tokens: int, held_tokens: int) -> None: ...
    def halt(self, request_ids: list[int]) -> None: ...


@dataclass(eq=False, slots=True)
class _Record:
    first: QueuedRequest  # under the id that the request's reader knows
    queued: QueuedRequest  # of its newest attempt
    line: DeviceLine | None = None  # on which that has answered
    reply: list[int] = field(default_factory=list)  # as far as it has arrived
    latest: EngineOutput | None = None
    before: EngineOutput | None = None  # the last of earlier attempts
    embedded_bytes: int = 0
    repeated_bytes: int = 0  # of those, the ones that the newest attempt has yet to repeat
    cleared_at: int = 0
    strikes: int = 0
    losses: int = 0

    @property
    def reach(self) -> int:
        return (self.latest.read_tokens if self.latest else 0) + len(self.reply)


class RetryTracker:
    """Each attempt has an id of its own, so nothing that a lost one has sent can be taken for its successor's."""

    def __init__(
        self,
        new_id: Callable[[], int],
        issue: Callable[[EngineRequest], QueuedRequest],
        resubmit: Callable[[list[QueuedRequest]], None],
        deliver: Callable[[EngineOutput | RequestFailure], None],
        lines: Callable[[], Iterable[DeviceLine]],
        context_tokens: int,
    ) -> None:
        self._new_id, self._issue, self._resubmit, self._deliver, self._lines = new_id, issue, resubmit, deliver, lines
        self._context_tokens = context_tokens
        self._by_request: dict[int, _Record] = {}
        self._live: dict[int, _Record] = {}  # by the id of an attempt from which more is expected
        self._suspects: OrderedDict[_Record, None] = OrderedDict()  # the first is on trial, and the rest wait

    def open(self, queued_requests: Iterable[QueuedRequest]) -> None:
        for queued in queued_requests:
            self._by_request[queued.id] = self._live[queued.id] = _Record(queued, queued)

    def live_requests(self) -> list[QueuedRequest]:
        return [record.queued for record in self._live.values()]

    def receive(self, news: EngineOutput | RequestFailure, line: DeviceLine | None = None) -> None:
        if (record := self._live.get(news.request_id)) is None:
            return
        if isinstance(news, RequestFailure):
            self._fail(record, news)
            return
        record.line = line
        if record.losses:
            if record.reply and news.token is None:
                return
            news = self._as_if_unbroken(record, news)
        record.latest = news
        record.embedded_bytes += len(news.embedding)
        if news.token is not None:
            record.reply.append(news.token)
        if news.finish:
            del self._live[record.queued.id]
        if record.strikes and (news.finish or record.reach >= record.cleared_at):
            record.strikes = 0
            self._dismiss(record)
        self._deliver(news)

    def lose(self, attempt_ids: Iterable[int], cause: str, *, is_strike: bool = True, keeps_pin: bool = True) -> None:
        """Work that the scheduler has forgotten. It starts again, or fails."""
        records = [record for attempt_id in sorted(attempt_ids) if (record := self._live.pop(attempt_id, None))]
        on_trial, again = next(iter(self._suspects), None), []
        ends_trial = on_trial in records
        for record in records:
            self._suspects.pop(record, None)
            record.losses, record.strikes = record.losses + 1, record.strikes + is_strike
            record.cleared_at = max(record.cleared_at, record.reach + CLEARING_TOKENS)
            if hindrance := self._hindrance(record):
                self._deliver(RequestFailure(record.first.id, f"{cause}, and {hindrance}"))
                continue
            record.queued, record.line = self._next_request(record, keeps_pin), None
            record.before, record.repeated_bytes = record.latest, record.embedded_bytes
            if record.strikes >= SUSPICIOUS_STRIKES or (ends_trial and is_strike):
                self._suspects[record] = None
            else:
                again.append(record)
        if self._suspects and (on_trial is None or ends_trial):
            again.append(next(iter(self._suspects)))
        self._start(again)

    def acknowledge(self, request_id: int, taken_tokens: int, held_tokens: int) -> None:
        record = self._by_request[request_id]
        if record.line and (own_tokens := taken_tokens - record.queued.request.replied_tokens) > 0:
            record.line.acknowledge(record.queued.id, own_tokens, held_tokens)

    def halt(self, request_ids: list[int]) -> None:
        """Every device hears of one that has not answered yet."""
        by_line: dict[DeviceLine, list[int]] = {}
        for record in filter(None, map(self._by_request.get, request_ids)):
            for line in [record.line] if record.line else self._lines():
                by_line.setdefault(line, []).append(record.queued.id)
        for line, attempt_ids in by_line.items():
            line.halt(attempt_ids)

    def close(self, release: Release) -> Release:
        """Answers with the release as the scheduler knows the request."""
        if (record := self._by_request.pop(release.request_id, None)) is None:
            return release
        self._live.pop(record.queued.id, None)
        self._dismiss(record)
        if not record.losses:
            return release
        reply = release.reply[record.queued.request.replied_tokens :]
        return Release(record.queued.id, release.keep_tokens, reply, release.is_shifted)

    def _fail(self, record: _Record, loss: RequestFailure) -> None:
        del self._live[record.queued.id]
        self._dismiss(record)
        self._deliver(loss._replace(request_id=record.first.id))

    def _dismiss(self, record: _Record) -> None:
        if record in self._suspects:
            was_on_trial = record is next(iter(self._suspects))
            del self._suspects[record]
            if was_on_trial and self._suspects:
                self._start([next(iter(self._suspects))])

    def _start(self, records: list[_Record]) -> None:
        self._live.update((record.queued.id, record) for record in records)
        if records:
            self._resubmit([record.queued for record in records])

    def _hindrance(self, record: _Record) -> str:
        if record.strikes >= MAX_STRIKES or record.losses >= MAX_LOSSES:
            return f"this request is given up, as it was running in {record.losses} such failures"
        if len(record.first.prompt) // TOKEN_BYTES + len(record.reply) >= self._context_tokens:
            return "a reply that has shifted its context cannot be resumed"
        return ""

    def _next_request(self, record: _Record, keeps_pin: bool) -> QueuedRequest:
        first, reply = record.first, record.reply
        slot_id = record.queued.slot_id if keeps_pin or first.slot_file else None
        request = replace(first.request, id=self._new_id(), slot_id=slot_id)
        if not reply or not record.latest:
            return first._replace(request=request)
        return self._issue(
            replace(
                request,
                prompt=unpack(first.prompt) + reply,
                max_tokens=request.max_tokens - len(reply) if request.max_tokens > 0 else request.max_tokens,
                cache_reuse=0,
                replied_tokens=len(reply),
                sampler_state=record.latest.sampler_state,
            )
        )

    def _as_if_unbroken(self, record: _Record, output: EngineOutput) -> EngineOutput:
        repeated_bytes = min(record.repeated_bytes, len(output.embedding))
        record.repeated_bytes -= repeated_bytes
        output = output._replace(request_id=record.first.id, embedding=output.embedding[repeated_bytes:])
        output = output._replace(losses=record.losses)
        if not (before := record.before):
            return output
        output = output._replace(pauses=before.pauses + output.pauses)
        if not record.queued.request.replied_tokens:
            return output
        return output._replace(
            cached_tokens=before.cached_tokens,
            sources=before.sources,
            read_tokens=before.read_tokens,
            prompt_ms=before.prompt_ms,
            predicted_ms=before.predicted_ms + output.prompt_ms + output.predicted_ms,
            is_approximate=before.is_approximate or output.is_approximate,
            recompute_reason=before.recompute_reason,
            drafted_tokens=before.drafted_tokens + output.drafted_tokens,
            accepted_tokens=before.accepted_tokens + output.accepted_tokens,
        )
