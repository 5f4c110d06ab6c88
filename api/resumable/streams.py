"""The streams that outlive their connection, by tenant and X-Conversation-Id, and the bounds on them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from warmslot.api.http.errors import ApiError
from warmslot.api.resumable.replay_buffer import ReplayBuffer

ID_HEADER = "X-Conversation-Id"
MAX_ID_CHARS = 256
MAX_STREAMS = 1024
MAX_FINISHED_BYTES = 256 * 2**20
RETENTION_S = 300.0
MAX_UNFOLLOWED_S = 3600.0
_CHECK_EVERY_S = 10.0


class StreamEndedError(ApiError):
    """A 410 rather than a 409, on which the official clients would retry and so replace the stream's successor."""

    def __init__(self, cause: str) -> None:
        super().__init__(410, f"this stream was {cause}")


class ReplacedError(StreamEndedError):
    def __init__(self) -> None:
        super().__init__(f"replaced by a newer request with the same {ID_HEADER}")


class StreamKey(NamedTuple):
    tenant: bytes
    id: str


def checked_id(text: str) -> str:
    if not 0 < len(text) <= MAX_ID_CHARS or not text.isprintable():
        raise ApiError(400, f"invalid conversation id: it must be 1 to {MAX_ID_CHARS} printable characters")
    return text


@dataclass
class _Stream:
    buffer: ReplayBuffer
    interrupt: Callable[[ApiError], None] | None  # None once it has finished
    timer: asyncio.TimerHandle
    number: int


class ResumableStreams:
    """Holds the streams of one front end. One of several has a subclass, which also finds those of the others."""

    def __init__(self, timeout_s: float, new_number: Callable[[], int] = int) -> None:
        """`new_number` orders the streams of all front ends by their age."""
        self._timeout_s, self._new_number = timeout_s, new_number
        self._streams: dict[StreamKey, _Stream] = {}  # the finished ones in the order in which they finished

    def find(self, key: StreamKey) -> ReplayBuffer | None:
        stream = self._streams.get(key)
        return stream.buffer if stream else None

    def number_of(self, key: StreamKey) -> int | None:
        stream = self._streams.get(key)
        return stream.number if stream else None

    def of_tenant(self, tenant: bytes) -> list[dict[str, Any]]:
        """Describes the tenant's streams, as /v1/streams/lookup does."""
        return [
            {
                "conversation_id": key.id,
                "is_done": bool(each.buffer.completed_at),
                "total_bytes": each.buffer.total_bytes,
                "started_at": each.buffer.started_at,
                "completed_at": each.buffer.completed_at,
            }
            for key, each in self._streams.items()
            if key.tenant == tenant
        ]

    async def of_tenant_elsewhere(self, tenant: bytes) -> list[dict[str, Any]]:
        return []

    async def end_elsewhere(self, key: StreamKey, error: ApiError) -> None:
        """Ends an older stream of that key on any other front end, and waits until it has finished."""

    def open(self, key: StreamKey, interrupt: Callable[[ApiError], None]) -> ReplayBuffer:
        """Opens a stream, whose key must be free. `interrupt` makes the stream's handler end and call `finish`."""
        if len(self._streams) >= MAX_STREAMS:
            if not (finished := self._finished()):
                raise ApiError(429, f"{MAX_STREAMS} streams with an {ID_HEADER} are open", {"Retry-After": "1"})
            self.forget(finished[0])
        stream = self._streams[key] = _Stream(ReplayBuffer(), interrupt, self._check_later(key), self._new_number())
        return stream.buffer

    def finish(self, key: StreamKey, buffer: ReplayBuffer) -> None:
        buffer.finish()
        if self.find(key) is not buffer:
            return
        number = self._streams[key].number
        self.forget(key)
        expiry = asyncio.get_running_loop().call_later(RETENTION_S, self.forget, key)
        self._streams[key] = _Stream(buffer, None, expiry, number)
        sizes = {each: self._streams[each].buffer.held_bytes for each in self._finished()}
        excess_bytes = sum(sizes.values()) - MAX_FINISHED_BYTES
        for oldest, size in sizes.items():
            if excess_bytes <= 0:
                break
            self.forget(oldest)
            excess_bytes -= size

    def end(self, key: StreamKey, error: ApiError) -> ReplayBuffer | None:
        """Forgets the stream. If it is running, it soon finishes with `error` for those who follow it."""
        if not (stream := self._streams.get(key)):
            return None
        self.forget(key)
        if stream.interrupt:
            stream.interrupt(error)
        return stream.buffer

    def forget(self, key: StreamKey) -> None:
        self._streams.pop(key).timer.cancel()

    def clear(self) -> None:
        for key in list(self._streams):
            self.forget(key)

    def _finished(self) -> list[StreamKey]:
        return [key for key, stream in self._streams.items() if not stream.interrupt]

    def _check_later(self, key: StreamKey) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(min(self._timeout_s, _CHECK_EVERY_S), self._check, key)

    def _check(self, key: StreamKey) -> None:
        """Ends a stream that nobody follows, as a reply may be endless. It does so sooner if unread bytes are lost."""
        stream = self._streams[key]
        stream.timer = self._check_later(key)
        limit_s = min(self._timeout_s, MAX_UNFOLLOWED_S) if stream.buffer.has_lost_unread_bytes else MAX_UNFOLLOWED_S
        if stream.interrupt and stream.buffer.unfollowed_s() >= limit_s:
            stream.interrupt(StreamEndedError(f"ended because nobody followed it for {limit_s:g} s"))
