"""The streams that outlive their connection, by tenant and X-Conversation-Id, and the bounds on them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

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
    """Not a 409, on which the official clients would send the request again, and so replace its successor."""

    def __init__(self, cause: str) -> None:
        super().__init__(410, f"this stream was {cause}")


class ReplacedError(StreamEndedError):
    def __init__(self) -> None:
        super().__init__(f"replaced by a newer request with the same {ID_HEADER}")


class ResumableStream(NamedTuple):
    tenant: bytes
    id: str


def checked_id(text: str) -> str:
    if not 0 < len(text) <= MAX_ID_CHARS or not text.isprintable():
        raise ApiError(400, f"invalid conversation id: it must be 1 to {MAX_ID_CHARS} printable characters")
    return text


@dataclass
class _Stream:
    recording: ReplayBuffer
    interrupt: Callable[[ApiError], None] | None  # None once it has finished
    timer: asyncio.TimerHandle


class ResumableStreams:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._streams: dict[ResumableStream, _Stream] = {}  # the finished ones in the order in which they finished

    def find(self, conversation: ResumableStream) -> ReplayBuffer | None:
        stream = self._streams.get(conversation)
        return stream.recording if stream else None

    def of_tenant(self, tenant: bytes) -> dict[str, ReplayBuffer]:
        return {key.id: stream.recording for key, stream in self._streams.items() if key.tenant == tenant}

    def open(self, conversation: ResumableStream, interrupt: Callable[[ApiError], None]) -> ReplayBuffer:
        """Any earlier stream of the conversation must have been ended. `interrupt` makes its writer call `finish`."""
        if len(self._streams) >= MAX_STREAMS:
            if not (finished := self._finished()):
                raise ApiError(429, f"{MAX_STREAMS} streams with an {ID_HEADER} are open", {"Retry-After": "1"})
            self.forget(finished[0])
        stream = self._streams[conversation] = _Stream(ReplayBuffer(), interrupt, self._check_later(conversation))
        return stream.recording

    def finish(self, conversation: ResumableStream, recording: ReplayBuffer) -> None:
        recording.finish()
        if self.find(conversation) is not recording:
            return
        self.forget(conversation)
        expiry = asyncio.get_running_loop().call_later(RETENTION_S, self.forget, conversation)
        self._streams[conversation] = _Stream(recording, None, expiry)
        sizes = {key: self._streams[key].recording.held_bytes for key in self._finished()}
        excess_bytes = sum(sizes.values()) - MAX_FINISHED_BYTES
        for key, size in sizes.items():
            if excess_bytes <= 0:
                break
            self.forget(key)
            excess_bytes -= size

    def end(self, conversation: ResumableStream, error: ApiError) -> ReplayBuffer | None:
        """Forgets the stream. If it is running, it soon finishes with `error` for those who follow it."""
        if not (stream := self._streams.get(conversation)):
            return None
        self.forget(conversation)
        if stream.interrupt:
            stream.interrupt(error)
        return stream.recording

    def forget(self, conversation: ResumableStream) -> None:
        self._streams.pop(conversation).timer.cancel()

    def clear(self) -> None:
        for conversation in list(self._streams):
            self.forget(conversation)

    def _finished(self) -> list[ResumableStream]:
        return [key for key, stream in self._streams.items() if not stream.interrupt]

    def _check_later(self, conversation: ResumableStream) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(min(self._timeout_s, _CHECK_EVERY_S), self._check, conversation)

    def _check(self, conversation: ResumableStream) -> None:
        """A reply may be endless. It gets less time once nobody can have the whole of it."""
        stream = self._streams[conversation]
        stream.timer = self._check_later(conversation)
        limit_s = min(self._timeout_s, MAX_UNFOLLOWED_S) if stream.recording.has_lost_unread_bytes else MAX_UNFOLLOWED_S
        if stream.interrupt and stream.recording.unfollowed_s() >= limit_s:
            stream.interrupt(StreamEndedError(f"ended because nobody followed it for {limit_s:g} s"))
