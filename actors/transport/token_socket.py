"""The sockets between a device and the front ends. Each frame is a msgpack array of its `Frame` type and a payload."""

import asyncio
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from itertools import chain
from operator import attrgetter
from typing import Any, cast

import msgpack

from warmslot.cache.messages import IndexChanges, IndexedCheckpoint
from warmslot.engine.messages import ActionResult, DeviceNews, RequestFailure, TokenRun
from warmslot.requests import EngineOutput
from warmslot.settings import MAX_FRONT_ENDS

READ_BYTES = 65536
GATHER_S, GATHER_PER_REQUEST_S, MAX_GATHER_S = 0.02, 0.003, 0.06
"""Frames of quick steps are sent together: waking the front end and its client costs a tenth of such a step,
and more for each stream. A request's progress, first token and end are sent at once."""

GATHERED_TOKENS = 32

FRONT_END_NUMBERS = MAX_FRONT_ENDS + 1
"""With several front ends, a request's id modulo this is the number of its own. The driver has the number 0."""

Receipt = tuple[int, int | None, int]
"""A request's id, the tokens that its reader has taken (None halts it), and how many of those it holds back."""

_alike_in_a_run = attrgetter("is_approximate", "is_truncated", "drafted_tokens", "accepted_tokens", "preemptions")


class Frame(IntEnum):
    OUTPUTS = 0  # to the front end: EngineOutputs and TokenRuns
    FAILURE = 1  # to the front end: a RequestFailure
    RESULT = 2  # to the front end: an ActionResult
    PONG = 3  # to the front end: the answer to a ping, with no payload
    RECEIPTS = 4  # to the device: a list of Receipts
    PING = 5  # to the device: asks the step loop for a sign of life, with no payload
    BUSY = 6  # to the front end: for how many more seconds than usual the step loop may be silent, from now on
    INDEX = 7  # to the driver, for its next call to the scheduler: the items of IndexChanges


class _Line:
    """The device's side of one socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.backlog, self.awaits_room = connection, bytearray(), False
        connection.setblocking(False)  # macOS ignores MSG_DONTWAIT when it sends
        self._urgent: list[Any] = []  # they follow the backlog
        self._held: dict[int, list[Any]] = {}  # by request id; a TokenRun is a list, since it still grows
        self._packer = msgpack.Packer(unicode_errors="backslashreplace")
        self._unpacker = msgpack.Unpacker(use_list=False)

    def add_urgent(self, output: EngineOutput) -> None:
        self._urgent += *self._held.pop(output.request_id, ()), output

    def hold(self, output: EngineOutput) -> None:
        held = self._held.get(output.request_id) or self._held.setdefault(output.request_id, [])
        if output.token is None or output.logprob is not None or output.time_parts_ms or output.scores:
            held.append(output)
        elif held and type(run := held[-1]) is list and _alike_in_a_run(run[0]) == _alike_in_a_run(output):
            run[0] = output
            run[1].append(output.token)
            run[2].append(output.predicted_ms)
        else:
            held.append([output, [output.token], [output.predicted_ms]])

    def add_frame(self, kind: Frame, payload: object, request_id: int | None = None) -> None:
        """The frame follows all outputs of that request."""
        self._urgent += () if request_id is None else self._held.pop(request_id, ())
        self._pack_urgent()
        self.backlog += self._packer.pack((kind, payload))

    def flush(self, is_due: bool) -> None:
        """While the socket is full the runs grow, so a front end that lags gets its tokens more cheaply."""
        if is_due and self._held and not self.awaits_room:
            self._urgent += chain.from_iterable(self._held.values())
            self._held = {}
        self._pack_urgent()
        if self.backlog:
            with suppress(BlockingIOError):
                del self.backlog[: self.socket.send(self.backlog)]

    def read(self) -> list[Receipt]:
        if not (data := self.socket.recv(READ_BYTES)):
            raise ConnectionResetError("the front end hung up")
        self._unpacker.feed(data)
        receipts: list[Receipt] = []
        for kind, payload in self._unpacker:
            if kind == Frame.RECEIPTS:
                receipts += payload
            elif kind == Frame.PING:
                self.add_frame(Frame.PONG, None)
        return receipts

    def _pack_urgent(self) -> None:
        if self._urgent:
            self.backlog += self._packer.pack((Frame.OUTPUTS, self._urgent))
            self._urgent = []


class DeviceEnd:
    """The device's side. It never waits to write: the backlog is bounded, as a request stalls if its reader lags."""

    def __init__(self, connection: socket.socket) -> None:
        """The connection is the driver's, which gets the news of all requests that have no other front end."""
        self._driver = _Line(connection)
        self._by_number: dict[int, _Line] = {}
        self._changing = threading.Lock()
        self._by_descriptor = {connection.fileno(): self._driver}
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._wake_reader, select.POLLIN)
        self._poll.register(connection, select.POLLIN)
        self._send_at, self._requests, self._long_step_s = 0.0, 0, 0
        self._unsent_tokens = 0  # no request has more tokens than this in the backlog
        self.gathered_tokens = GATHERED_TOKENS  # caps `_unsent_tokens`, so receipts come before a request stalls

    def add_front_end(self, number: int, connection: socket.socket) -> None:
        """Any thread may call it. The step thread closes the line of that number's last front end."""
        with self._changing:
            if earlier := self._by_number.get(number):
                with suppress(OSError):
                    earlier.socket.shutdown(socket.SHUT_RDWR)
            line = _Line(connection)
            if self._long_step_s:  # the step thread is in that step, so it cannot send this
                line.add_frame(Frame.BUSY, self._long_step_s)
                with suppress(OSError):  # the next `exchange` finds it too
                    line.flush(is_due=True)
            self._by_number[number] = self._by_descriptor[connection.fileno()] = line
            self._poll.register(connection, select.POLLIN)
        self.wake()

    def queue_outputs(self, outputs: list[EngineOutput]) -> None:
        line_of, driver = self._by_number.get, self._driver
        for output in outputs:
            line = line_of(output.request_id % FRONT_END_NUMBERS, driver)
            (line.add_urgent if output.finish or not output.predicted_ms else line.hold)(output)
        self._requests = len({output.request_id for output in outputs})
        self._unsent_tokens += 1 + len(outputs) - self._requests
        if self._unsent_tokens >= self.gathered_tokens:
            self._send_at = 0.0

    def queue_news(self, news: RequestFailure | ActionResult) -> None:
        line = self._by_number.get(news.request_id % FRONT_END_NUMBERS, self._driver)
        line.add_frame(Frame.FAILURE if isinstance(news, RequestFailure) else Frame.RESULT, news, news.request_id)

    def queue_index(self, changes: IndexChanges) -> None:
        self._driver.add_frame(Frame.INDEX, list(changes.items()))

    def announce_long_step(self, seconds: int) -> None:
        """Says at once that the step loop may be silent for so much longer than usual, until it announces 0."""
        with self._changing:
            self._long_step_s, lines = seconds, list(self._by_descriptor.values())
        for line in lines:
            line.add_frame(Frame.BUSY, seconds)
            with suppress(ConnectionError):  # the next `exchange` raises it
                self._flush(line, is_due=True)

    def wake(self) -> None:
        """Ends the wait in `exchange`, from any thread."""
        with suppress(BlockingIOError):
            self._wake_writer.send(b"!")

    def exchange(self, *, wait: bool) -> list[Receipt]:
        """Sends what fits and returns what has arrived. Raises ConnectionError once the driver has gone."""
        if is_due := wait or time.monotonic() >= self._send_at:
            gather_s = min(GATHER_S + GATHER_PER_REQUEST_S * self._requests, MAX_GATHER_S)
            self._send_at, self._unsent_tokens = 0.0 if wait else time.monotonic() + gather_s, 0
        for line in list(self._by_descriptor.values()):
            self._flush(line, is_due)
        receipts: list[Receipt] = []
        for descriptor, events in self._poll.poll(None if wait else 0):
            if descriptor == self._wake_reader.fileno():
                self._wake_reader.recv(READ_BYTES)
            elif events != select.POLLOUT:
                try:
                    receipts += self._by_descriptor[descriptor].read()
                except OSError as error:
                    self._lose(self._by_descriptor[descriptor], error)
        return receipts

    def _flush(self, line: _Line, is_due: bool) -> None:
        try:
            line.flush(is_due)
            if line.awaits_room and not line.backlog:  # what it held back meanwhile may be due
                line.awaits_room = False
                self._poll.modify(line.socket, select.POLLIN)
                line.flush(is_due)
        except OSError as error:
            self._lose(line, error)
            return
        if line.backlog and not line.awaits_room:
            line.awaits_room = True
            self._poll.modify(line.socket, select.POLLIN | select.POLLOUT)

    def _lose(self, line: _Line, error: OSError) -> None:
        """What is left of a lost front end's requests goes to the driver, which ignores it and cancels them."""
        if line is self._driver:
            raise error
        with self._changing:
            self._by_number = {number: each for number, each in self._by_number.items() if each is not line}
        del self._by_descriptor[line.socket.fileno()]
        self._poll.unregister(line.socket)
        line.socket.close()


class FrontEnd(asyncio.BufferedProtocol):
    """The front end's side of the socket. It is buffered, as a plain Protocol would allocate 256 KiB for every read."""

    def __init__(
        self,
        deliver: Callable[[DeviceNews, "FrontEnd"], None],
        first_slot: int = 0,
        update_index: Callable[[IndexChanges], None] = lambda changes: None,
    ) -> None:
        """`first_slot` is the id among all replicas of the device's slot 0."""
        self._deliver, self._first_slot, self._update_index = deliver, first_slot, update_index
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._unpacker = msgpack.Unpacker(use_list=False)
        self._transport: asyncio.Transport | None = None
        self.unanswered_pings = self._excused_pings = 0
        self._has_heard = self.is_lost = False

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

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._has_heard, self.unanswered_pings = True, 0
        self._unpacker.feed(self._buffer[:nbytes])
        for kind, payload in self._unpacker:
            if kind == Frame.OUTPUTS:
                self._deliver_outputs(payload)
            elif kind == Frame.FAILURE:
                self._deliver(RequestFailure._make(payload), self)
            elif kind == Frame.RESULT:
                self._deliver(ActionResult._make(payload), self)
            elif kind == Frame.BUSY:
                self._excused_pings = payload
            elif kind == Frame.INDEX:
                self._update_index(
                    {key if isinstance(key, bytes) else IndexedCheckpoint(*key): tier for key, tier in payload}
                )

    def _deliver_outputs(self, payload: tuple[Any, ...]) -> None:
        first_slot, run_fields = self._first_slot, len(TokenRun._fields)
        for item in payload:
            fields = item[0] if (is_run := len(item) == run_fields) else item
            output = EngineOutput._make((fields[0], first_slot + fields[1], *fields[2:]) if first_slot else fields)
            self._deliver(TokenRun(output, item[1], item[2]) if is_run else output, self)

    def _send(self, kind: Frame, payload: list[Receipt] | None) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(msgpack.packb((kind, payload)))
