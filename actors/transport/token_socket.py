"""The socket between a device and the front end. Each frame is a msgpack array of its `Frame` type and a payload."""

import asyncio
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import cast

import msgpack

from warmslot.engine.messages import ActionResult, RequestFailure
from warmslot.requests import EngineOutput

READ_BYTES = 65536
GATHER_S, GATHER_PER_REQUEST_S, MAX_GATHER_S = 0.02, 0.003, 0.06
"""Frames of quick steps are sent together: waking the front end and its client costs a tenth of such a step,
and more for each stream. A request's progress, first token and end are sent at once."""

GATHERED_TOKENS = 32

Receipt = tuple[int, int | None, int]
"""A request's id, the tokens that its reader has taken (None halts it), and how many of those it holds back."""


class Frame(IntEnum):
    OUTPUTS = 0  # to the front end: the EngineOutputs of one step
    FAILURE = 1  # to the front end: a RequestFailure
    RESULT = 2  # to the front end: an ActionResult
    PONG = 3  # to the front end: the answer to a ping, with no payload
    RECEIPTS = 4  # to the device: a list of Receipts
    PING = 5  # to the device: asks the step loop for a sign of life, with no payload
    BUSY = 6  # to the front end: for how many more seconds than usual the step loop may be silent, from now on


class DeviceEnd:
    """The device's side. It never waits to write: the backlog is bounded, as a request stalls if its reader lags."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setblocking(False)  # macOS ignores MSG_DONTWAIT when it sends
        self._backlog = bytearray()
        self._packer = msgpack.Packer(unicode_errors="backslashreplace")
        self._unpacker = msgpack.Unpacker(use_list=False)
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._wake_reader, select.POLLIN)
        self._poll.register(connection, select.POLLIN)
        self._awaits_room = False
        self._send_at, self._requests = 0.0, 0
        self._unsent_tokens = 0  # no request has more tokens than this in the backlog
        self.gathered_tokens = GATHERED_TOKENS  # caps `_unsent_tokens`, so receipts come before a request stalls

    def queue_outputs(self, outputs: list[EngineOutput]) -> None:
        self._backlog += self._packer.pack((Frame.OUTPUTS, outputs))
        self._requests = len({output.request_id for output in outputs})
        self._unsent_tokens += 1 + len(outputs) - self._requests
        if self._unsent_tokens >= self.gathered_tokens or any(each.finish or not each.predicted_ms for each in outputs):
            self._send_at = 0.0

    def queue_news(self, news: RequestFailure | ActionResult) -> None:
        self._backlog += self._packer.pack((Frame.FAILURE if isinstance(news, RequestFailure) else Frame.RESULT, news))
        self._send_at = 0.0

    def announce_long_step(self, seconds: int) -> None:
        """Says at once that the step loop may be silent for so much longer than usual, until it announces 0."""
        self._backlog += self._packer.pack((Frame.BUSY, seconds))
        with suppress(ConnectionError):  # the next `exchange` raises it
            self._flush()

    def wake(self) -> None:
        """Ends the wait in `exchange`, from any thread."""
        with suppress(BlockingIOError):
            self._wake_writer.send(b"!")

    def exchange(self, *, wait: bool) -> list[Receipt]:
        """Sends what fits and returns what has arrived. Raises ConnectionError once the front end has gone."""
        if self._backlog and (wait or self._awaits_room or time.monotonic() >= self._send_at):
            gather_s = min(GATHER_S + GATHER_PER_REQUEST_S * self._requests, MAX_GATHER_S)
            self._send_at, self._unsent_tokens = time.monotonic() + gather_s, 0
            self._flush()
        receipts: list[Receipt] = []
        for descriptor, events in self._poll.poll(None if wait else 0):
            if descriptor == self._wake_reader.fileno():
                self._wake_reader.recv(READ_BYTES)
            elif events != select.POLLOUT:
                receipts = self._read()
        return receipts

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            del self._backlog[: self._socket.send(self._backlog)]
        if self._awaits_room != bool(self._backlog):
            self._awaits_room = not self._awaits_room
            self._poll.modify(self._socket, select.POLLIN | (select.POLLOUT if self._awaits_room else 0))

    def _read(self) -> list[Receipt]:
        data = self._socket.recv(READ_BYTES)
        if not data:
            raise ConnectionResetError("the front end hung up")
        self._unpacker.feed(data)
        receipts: list[Receipt] = []
        for kind, payload in self._unpacker:
            if kind == Frame.RECEIPTS:
                receipts += payload
            elif kind == Frame.PING:
                self._backlog += self._packer.pack((Frame.PONG, None))
        return receipts


class FrontEnd(asyncio.BufferedProtocol):
    """The front end's side of the socket. It is buffered, as a plain Protocol would allocate 256 KiB for every read."""

    def __init__(self, deliver: Callable[[EngineOutput | RequestFailure | ActionResult], None]) -> None:
        self._deliver = deliver
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._unpacker = msgpack.Unpacker(use_list=False)
        self._transport: asyncio.Transport | None = None
        self.unanswered_pings = self._excused_pings = 0
        self._has_heard = False

    @property
    def overdue_pings(self) -> int:
        """The unanswered pings, one a second, that no long step explains."""
        return self.unanswered_pings - self._excused_pings

    def ping(self) -> None:
        """Sends a ping, unless the device has sent something since the last call."""
        if not self._has_heard:
            self.unanswered_pings += 1
            self._send(Frame.PING, None)
        self._has_heard = False

    def acknowledge(self, request_id: int, taken_tokens: int, held_tokens: int) -> None:
        self._send(Frame.RECEIPTS, [(request_id, taken_tokens, held_tokens)])

    def halt(self, request_ids: list[int]) -> None:
        self._send(Frame.RECEIPTS, [(request_id, None, 0) for request_id in request_ids])

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._has_heard, self.unanswered_pings = True, 0
        self._unpacker.feed(self._buffer[:nbytes])
        for kind, payload in self._unpacker:
            if kind == Frame.OUTPUTS:
                for fields in payload:
                    self._deliver(EngineOutput._make(fields))
            elif kind == Frame.FAILURE:
                self._deliver(RequestFailure._make(payload))
            elif kind == Frame.RESULT:
                self._deliver(ActionResult._make(payload))
            elif kind == Frame.BUSY:
                self._excused_pings = payload

    def _send(self, kind: Frame, payload: list[Receipt] | None) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(msgpack.packb((kind, payload)))
