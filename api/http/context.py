"""One HTTP request as its handler sees it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import msgspec

from warmslot.api.http.bodies import Body, decode_body, encode_in_slices, has_long_field
from warmslot.api.http.connection import WRITE_BYTES, Connection
from warmslot.api.http.errors import ApiError, ErrorForm
from warmslot.api.http.tenants import Salt, only_salt, tenant_of
from warmslot.api.http.workers import Workers
from warmslot.api.resumable.replay_buffer import ReplayBuffer
from warmslot.api.resumable.streams import ID_HEADER, ReplacedError, ResumableStreams, StreamKey, checked_id
from warmslot.errors import InvalidRequestError

MAX_BODY_BYTES = 64 * 2**20

Result = TypeVar("Result")

encode_json = msgspec.json.Encoder().encode


def sse(data: object) -> bytes:
    return b"data: %b\n\n" % encode_json(data)


def named_sse(event: dict[str, Any]) -> bytes:
    """Encodes a server-sent event that is named after its type, as in the Responses and Messages APIs."""
    return b"event: %b\n%b" % (event["type"].encode(), sse(event))


class _Salted(msgspec.Struct):
    cache_salt: Salt | None = None


class RequestContext:
    """Reads the body and sends the response. With a stream id, events go to a replay buffer and outlive the client."""

    def __init__(self, connection: Connection, streams: ResumableStreams, workers: Workers, route: str) -> None:
        self.connection, self.route = connection, route  # the route's path, as `ROUTES` has it
        self.http_request = connection.http_request
        self.arrived_at = time.perf_counter()
        self.streams = streams
        self.stream_id = self.http_request.headers.get(ID_HEADER, "") if self.http_request.method == "POST" else ""
        self.api_key = ""  # set once it has been accepted
        self.model_name = ""  # the one of a router's models that it names
        self.summary = ""  # for the log line; never the user's text
        self.failure: Callable[[ApiError], bytes] = lambda error: sse(error.body())  # ends a stream that has begun
        self.interruption: ApiError | None = None
        self.on_error: Callable[[ApiError], None] | None = None  # lists the error among the recent requests
        self.waking_s = 0.0  # how long it waited for its model
        self._workers = workers
        self._deadline: asyncio.Timeout | None = None
        self.has_read_salt = False  # so its tenant is known
        self._body_salt: str | None = None
        self._peeked: bytearray | None = None

        self._unsent = bytearray()
        self._sending = asyncio.Lock()
        self._sent_at = time.monotonic()

        self._may_stream = False
        self._is_abandoned = False
        self._stream_key: StreamKey | None = None
        self._buffer: ReplayBuffer | None = None
        self._relay: asyncio.Task[None] | None = None

    def tenant(self, body_salt: str | None = None) -> bytes:
        salts = [body_salt, self._body_salt, *self.http_request.query.getall("cache_salt", ())]
        return tenant_of(self.api_key, only_salt(salts))

    async def peek(self, body_type: Any) -> object:
        """Decodes some fields of the body, and keeps the body for `parse`."""
        data = self._peeked = await self.connection.read(MAX_BODY_BYTES)
        self._may_stream = True
        body = await self._workers.run(lambda: self._decoded(data or b"{}", body_type), len(data))
        self._may_stream = bool(getattr(body, "stream", False))
        if self._is_abandoned and not self._may_stream:
            raise ConnectionResetError
        return body

    async def parse(
        self,
        body_type: type[Body],
        interpret: Callable[[Body], Result],
        *,
        absent: bytes = b"",
        may_block: bool = False,
    ) -> Result:
        """Reads and decodes the body, and calls `interpret` on it: in a thread if it is big enough to stall others.

        With `may_block`, `interpret` runs in a thread even for a small body.
        """
        data, self._peeked = self._peeked or await self.connection.read(MAX_BODY_BYTES) or absent, None

        def work() -> tuple[Result, bool]:
            body = self._decoded(data, body_type)
            return interpret(body), bool(getattr(body, "stream", False))

        self._may_stream = True
        result, self._may_stream = await self._workers.run(work, len(data), may_block)
        if self._is_abandoned and not self._may_stream:
            raise ConnectionResetError
        return result

    def _decoded(self, data: bytes | bytearray, body_type: type[Body]) -> Body:
        """Notes the body's salt, even if another of its fields is wrong."""
        try:
            body = decode_body(data, body_type)
        except InvalidRequestError:
            with contextlib.suppress(InvalidRequestError):
                self._body_salt, self.has_read_salt = decode_body(data, _Salted).cache_salt, True
            raise
        self._body_salt, self.has_read_salt = getattr(body, "cache_salt", None), True
        return body

    async def send_json(self, answer: object, status: int = 200, headers: dict[str, str] | None = None) -> None:
        data = await asyncio.to_thread(encode_in_slices, answer) if has_long_field(answer) else encode_json(answer)
        await self.connection.send(data, status, {"Content-Type": "application/json"} | (headers or {}))

    async def send_events(self, data: bytes, *, more_ready: bool = False) -> None:
        """Sends server-sent events in the order of the calls, preceded the first time by the headers.

        With `more_ready`, they may wait to share a write with the next. So does what a cancelled call leaves.
        """
        self._unsent += data
        if not self._unsent or (more_ready and len(self._unsent) < WRITE_BYTES):
            return
        async with self._sending:
            if self.stream_id:
                await self.claim_stream_id(streamed=True)
            await self._flush()

    @property
    def is_free(self) -> bool:
        """Is true if the stream has begun and nothing waits to be sent, so that `send_at_once` may be called."""
        return not (self._unsent or self._sending.locked()) and (self._buffer or self.connection).is_free

    def send_at_once(self, data: bytes) -> None:
        (self._buffer or self.connection).append(data)
        self._sent_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def pinging(self, ping: Callable[[], bytes], interval_s: float) -> AsyncIterator[None]:
        """Sends `ping()` after each `interval_s` of silence within the block, unless the interval is not above 0."""
        task = asyncio.create_task(self._ping(ping, interval_s)) if interval_s > 0 else None
        try:
            yield
        finally:
            if task:
                task.cancel()

    async def send_error(self, error: ApiError, form: ErrorForm) -> None:
        connection, buffer = self.connection, self._buffer
        if self.on_error:
            self.on_error(error)
        if buffer:
            has_begun = buffer.total_bytes > 0
            buffer.append(self._unsent + self.failure(error))
            if has_begun or self._is_abandoned:
                return
            self._disown(buffer)
        if not connection.has_begun:
            await self.send_json(form(error), error.status, error.headers)
        elif connection.response.content_length is None:
            self._unsent += self.failure(error)
            await self._flush()
        else:
            raise connection.drop("its answer was cut short")

    async def claim_stream_id(self, *, streamed: bool) -> None:
        """Ends the earlier stream with this request's stream id, so call it only once the request is known valid."""
        if self._stream_key or not self.stream_id:
            return
        self._stream_key = StreamKey(self.tenant(), checked_id(self.stream_id))
        earlier = self.streams.end(self._stream_key, ReplacedError())
        if streamed:
            self._buffer = self.streams.open(self._stream_key, self.interrupt)
            if not self._is_abandoned:
                self.follow(self._buffer, 0)
        await self.streams.end_elsewhere(self._stream_key, ReplacedError())
        if earlier:
            await earlier.finished()

    def follow(self, buffer: ReplayBuffer, offset: int) -> None:
        """Responds with a replay buffer from `offset` on, which continues after the handler has returned."""
        self._relay = buffer.follow(self.connection, offset)

    def abandon(self) -> bool:
        """Notes that the client has gone, and returns whether the handler should go on."""
        self._is_abandoned = True
        self.connection.drop_reason = self.connection.drop_reason or "its client left"
        if self._relay:
            self._relay.cancel()
        return self._may_stream or self._buffer is not None

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Lets `interrupt` cancel the block, which then raises the error that was given."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError as error:
            raise self.interruption or error from None
        finally:
            self._deadline = None

    def interrupt(self, error: ApiError) -> None:
        if self._deadline and not self.interruption:
            self.interruption = error
            self._deadline.reschedule(0)

    def finish(self) -> None:
        """Closes the replay buffer, if there is one. Call it however the handler has ended."""
        self.on_error = None  # it refers to this context
        if self._stream_key and self._buffer:
            self.streams.finish(self._stream_key, self._buffer)

    async def relayed(self) -> None:
        """Waits until the client has all of the buffer that it follows, or has gone."""
        if self._relay:
            try:
                await asyncio.wait([self._relay])
            finally:
                self._relay.cancel()

    async def _ping(self, ping: Callable[[], bytes], interval_s: float) -> None:
        with contextlib.suppress(ConnectionError):  # a lost connection cancels the request itself
            while True:
                silent_s = 0 if self._sending.locked() else time.monotonic() - self._sent_at
                await (asyncio.sleep(interval_s - silent_s) if silent_s < interval_s else self.send_events(ping()))

    async def _flush(self) -> None:
        write = self._buffer.write if self._buffer else self.connection.send_events
        while piece := bytes(self._unsent[:WRITE_BYTES]):
            del self._unsent[:WRITE_BYTES]
            await write(piece)
        self._sent_at = time.monotonic()

    def _disown(self, buffer: ReplayBuffer) -> None:
        """Forgets the stream, since a request that gets a plain error leaves nothing to resume."""
        if self._relay:
            self._relay.cancel()
        if self._stream_key and self.streams.find(self._stream_key) is buffer:
            self.streams.forget(self._stream_key)
