"""The front end's record of each open request, from which it resumes when its slot, device or scheduler is lost.

Generation is exact, so a request that reads the prompt and the reply so far draws just what the lost one would have.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from warmslot.cache.hashes import unpack
from warmslot.engine.messages import RequestFailure, TokenRun
from warmslot.requests import EngineOutput, EngineRequest
from warmslot.scheduler.messages import QueuedRequest, Release

CLEARING_TOKENS = 8
"""A request that gets this much further than it ever has is not what made its last worker crash."""

QUARANTINE_CRASHES, MAX_CRASHES = 2, 4
"""A request's crash count is reset when it gets that much further. Requests in quarantine run one at a time, which
finds the one at fault. Any that shares a crash with that one is quarantined too: it may be the same one, sent again."""

MAX_LOSSES = 16


class DeviceChannel(Protocol):
    """The front end's side of a token socket."""

    def acknowledge(self, request_id: int, taken_tokens: int, held_tokens: int) -> None: ...
    def halt(self, request_ids: list[int]) -> None: ...


class Resubmitter(Protocol):
    """Passes new attempts to the scheduler, at once or through the model's `Quarantine`."""

    def resubmit(self, queued_requests: list[QueuedRequest]) -> None: ...
    def enter_quarantine(self, queued_requests: list[QueuedRequest]) -> None: ...
    def leave_quarantine(self, attempt_id: int) -> None: ...


class Loss(NamedTuple):
    """Why the scheduler has forgotten some attempts."""

    cause: str
    is_crash: bool = True  # of a slot or a device, which a request may have caused
    keeps_pins: bool = True
    has_suspect: bool = False  # the attempt that the quarantine was running is lost too, on whichever front end


@dataclass(eq=False, slots=True)
class _Record:
    first: QueuedRequest  # under the id that the request's reader knows
    queued: QueuedRequest  # its newest attempt
    channel: DeviceChannel | None = None  # the channel on which that attempt has answered
    reply: list[int] = field(default_factory=list)  # as far as it has arrived
    latest: EngineOutput | None = None
    before: EngineOutput | None = None  # the last output of earlier attempts
    embedded_bytes: int = 0
    repeated_bytes: int = 0  # the embedded bytes that the newest attempt has yet to repeat
    cleared_at: int = 0  # the `reach` at which its crash count is reset
    crashes: int = 0
    losses: int = 0  # its lost attempts, including those lost with a scheduler
    is_quarantined: bool = False

    @property
    def reach(self) -> int:
        return (self.latest.read_tokens if self.latest else 0) + len(self.reply)


@dataclass(eq=False)
class RetryTracker:
    """Each attempt has an id of its own, so nothing that a lost one has sent can be taken for its successor's."""

    _new_id: Callable[[], int]
    _to_queued: Callable[[EngineRequest], QueuedRequest]
    _scheduler: Resubmitter
    _deliver: Callable[[EngineOutput | TokenRun | RequestFailure], None]
    _channels: Callable[[], Iterable[DeviceChannel]]
    _context_tokens: int
    _by_request: dict[int, _Record] = field(default_factory=dict)
    _live: dict[int, _Record] = field(default_factory=dict)  # by the id of an attempt from which more is expected

    def open(self, queued_requests: Iterable[QueuedRequest]) -> None:
        for queued in queued_requests:
            self._by_request[queued.id] = self._live[queued.id] = _Record(queued, queued)

    def live_requests(self) -> list[QueuedRequest]:
        return [record.queued for record in self._live.values()]

    def receive(self, news: EngineOutput | TokenRun | RequestFailure, channel: DeviceChannel | None = None) -> None:
        if (record := self._live.get(news.request_id)) is None:
            return
        if isinstance(news, TokenRun):
            if record.losses:
                for output in news.outputs():
                    self.receive(output, channel)
            else:
                record.latest = news.last
                record.reply += news.tokens
                self._deliver(news)
            return
        if isinstance(news, RequestFailure):
            del self._live[record.queued.id]
            self._leave_quarantine(record)
            self._deliver(news._replace(request_id=record.first.id))
            return
        record.channel = channel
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
        if record.crashes and (news.finish or record.reach >= record.cleared_at):
            record.crashes = 0
            self._leave_quarantine(record)
        self._deliver(news)

    def lose(self, attempt_ids: Iterable[int], loss: Loss) -> None:
        """Retries or fails the attempts that the scheduler has forgotten."""
        records = [record for attempt_id in sorted(attempt_ids) if (record := self._live.pop(attempt_id, None))]
        again, suspects = list[QueuedRequest](), list[QueuedRequest]()
        for record in records:
            record.losses, record.crashes = record.losses + 1, record.crashes + loss.is_crash
            record.cleared_at = max(record.cleared_at, record.reach + CLEARING_TOKENS)
            if hindrance := self._hindrance(record):
                self._deliver(RequestFailure(record.first.id, f"{loss.cause}, and {hindrance}"))
                continue
            record.queued, record.channel = self._next_request(record, loss.keeps_pins), None
            record.before, record.repeated_bytes = record.latest, record.embedded_bytes
            record.is_quarantined |= record.crashes >= QUARANTINE_CRASHES or (loss.has_suspect and loss.is_crash)
            self._live[record.queued.id] = record
            (suspects if record.is_quarantined else again).append(record.queued)
        if again:
            self._scheduler.resubmit(again)
        if suspects:
            self._scheduler.enter_quarantine(suspects)

    def acknowledge(self, request_id: int, taken_tokens: int, held_tokens: int) -> None:
        record = self._by_request[request_id]
        if record.channel and (own_tokens := taken_tokens - record.queued.request.replied_tokens) > 0:
            record.channel.acknowledge(record.queued.id, own_tokens, held_tokens)

    def halt(self, request_ids: list[int]) -> None:
        """Halts requests on their devices. Every device is told of a request that has not answered yet."""
        by_channel: dict[DeviceChannel, list[int]] = {}
        for record in filter(None, map(self._by_request.get, request_ids)):
            for channel in [record.channel] if record.channel else self._channels():
                by_channel.setdefault(channel, []).append(record.queued.id)
        for channel, attempt_ids in by_channel.items():
            channel.halt(attempt_ids)

    def close(self, release: Release) -> Release:
        """Forgets a request, and returns its release in terms of the attempt that the scheduler knows."""
        if (record := self._by_request.pop(release.request_id, None)) is None:
            return release
        self._live.pop(record.queued.id, None)
        if not record.losses:
            return release
        reply = release.reply[record.queued.request.replied_tokens :]
        return Release(record.queued.id, release.keep_tokens, reply, release.is_shifted)

    def _leave_quarantine(self, record: _Record) -> None:
        if record.is_quarantined:
            record.is_quarantined = False
            self._scheduler.leave_quarantine(record.queued.id)

    def _hindrance(self, record: _Record) -> str:
        if record.crashes >= MAX_CRASHES or record.losses >= MAX_LOSSES:
            return f"this request is given up, as it was running in {record.losses} such failures"
        if len(record.first.prompt) + len(record.reply) >= self._context_tokens:
            return "a reply that has shifted its context cannot be resumed"
        return ""

    def _next_request(self, record: _Record, keeps_pin: bool) -> QueuedRequest:
        first, reply = record.first, record.reply
        slot_id = record.queued.slot_id if keeps_pin or first.slot_file else None
        request = replace(first.request, id=self._new_id(), slot_id=slot_id)
        if not reply or not record.latest:
            return first._replace(request=request)
        prompt, sampler_state = unpack(first.prompt.packed) + reply, record.latest.sampler_state
        max_tokens = request.max_tokens - len(reply) if request.max_tokens > 0 else request.max_tokens
        request = replace(request, prompt=prompt, max_tokens=max_tokens, cache_reuse=0, prompt_logprobs=None)
        return self._to_queued(replace(request, replied_tokens=len(reply), sampler_state=sampler_state))

    def _as_if_unbroken(self, record: _Record, output: EngineOutput) -> EngineOutput:
        repeated_bytes = min(record.repeated_bytes, len(output.embedding))
        record.repeated_bytes -= repeated_bytes
        output = output._replace(request_id=record.first.id, embedding=output.embedding[repeated_bytes:])
        output = output._replace(losses=record.losses)
        if not (before := record.before):
            return output
        output = output._replace(preemptions=before.preemptions + output.preemptions)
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
