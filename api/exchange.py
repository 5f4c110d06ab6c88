"""One HTTP request and its response, with bounds on size and on how long a client may stall."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

import msgspec
from aiohttp import web

from warmslot.api.bodies import Body, decode_body
from warmslot.api.errors import ApiError, ErrorForm
from warmslot.api.tenants import only_salt, tenant_of

MAX_BODY_BYTES = 64 * 2**20
WRITE_BYTES = 2**16  # asyncio's high-water mark: with no more than this buffered, a write never waits
_INLINE_BODY_BYTES = 2**12  # parsed and tokenised in about a millisecond
_HUGE_BODY_BYTES = 2**20

Result = TypeVar("Result")

encode_json = msgspec.json.Encoder().encode


def sse(data: object) -> bytes:
    return b"data: %b\n\n" % encode_json(data)


class Exchange:
    def __init__(self, request: web.Request, timeout_s: float, huge_body_worker: Executor) -> None:
        self.request = request
        self.response = web.StreamResponse()
        self.api_key = ""  # set once it has been accepted
        self.summary = ""  # for the log line; never the user's text
        self.failure: Callable[[ApiError], bytes] = lambda error: sse(error.body())  # ends a stream that has begun
        self._unsent = bytearray()
        self._sending = asyncio.Lock()
        self._sent_at = time.monotonic()
        self._timeout_s = timeout_s
        self._huge_body_worker = huge_body_worker

    def tenant(self, body_salt: str | None = None) -> bytes:
        return tenant_of(self.api_key, only_salt([body_salt, *self.request.query.getall("cache_salt", ())]))

    async def parse(self, body_type: type[Body], interpret: Callable[[Body], Result], *, absent: bytes = b"") -> Result:
        """Reads and decodes the body, and calls `interpret` on it: in a thread if it is big enough to stall others."""
        data = await self._read() or absent
        if len(data) <= _INLINE_BODY_BYTES:
            return interpret(decode_body(data, body_type))
        worker = self._huge_body_worker if len(data) > _HUGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(worker, lambda: interpret(decode_body(data, body_type)))

    async def send_json(self, answer: object, status: int = 200, headers: dict[str, str] | None = None) -> None:
        data = encode_json(answer)
        self.response = web.Response(body=data, status=status, headers=headers, content_type="application/json")
        if len(data) > WRITE_BYTES and self.request.method != "HEAD":  # aiohttp would send it with no timeout
            self.response = web.StreamResponse(status=status, headers=self.response.headers)
            self.response.content_length = len(data)
            await self.response.prepare(self.request)
            await self._write(data)

    async def send_events(self, data: bytes, *, more_ready: bool = False) -> None:
        """Sends server-sent events in the order of the calls, preceded the first time by the headers.

        With `more_ready`, they may wait to share a write with the next. So does what a cancelled call leaves.
        """
        self._unsent += data
        if not self._unsent or (more_ready and len(self._unsent) < WRITE_BYTES):
            return
        async with self._sending:
            if not self.response.prepared:
                headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                self.response.headers.update(headers)
                await self.response.prepare(self.request)
            while piece := bytes(self._unsent[:WRITE_BYTES]):
                del self._unsent[:WRITE_BYTES]
                await self._write(piece)
            self._sent_at = time.monotonic()

    def silent_s(self) -> float:
        """How long there has been nothing to send."""
        return 0 if self._sending.locked() else time.monotonic() - self._sent_at

    async def send_error(self, error: ApiError, form: ErrorForm) -> None:
        if not self.response.prepared:
            await self.send_json(form(error), error.status, error.headers)
        elif self.response.content_length is None:
            await self.send_events(self.failure(error))
        else:
            self._drop()

    async def _read(self) -> bytearray:
        """aiohttp's own `read` would keep a copy for as long as the request runs."""
        if (size := self.request.content_length or 0) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body has {size} bytes; the limit is {MAX_BODY_BYTES}")
        data = bytearray()
        try:
            async with asyncio.timeout(self._timeout_s):
                async for part in self.request.content.iter_any():
                    data += part
                    if len(data) > MAX_BODY_BYTES:
                        raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {self._timeout_s} s") from None
        except web.RequestPayloadError:
            raise ApiError(400, "the body does not match its Content-Encoding or Transfer-Encoding") from None
        return data

    async def _write(self, data: bytes) -> None:
        transport = self.request.transport
        if transport and len(data) < WRITE_BYTES // 2 and not transport.get_write_buffer_size():
            await self.response.write(data)  # cannot wait, so it needs no timer
            return
        try:
            for start in range(0, len(data), WRITE_BYTES):
                async with asyncio.timeout(self._timeout_s):
                    await self.response.write(data[start : start + WRITE_BYTES])
                    await self.request.writer.drain()
        except TimeoutError:
            self.summary = f"it read nothing for {self._timeout_s} s"
            self._drop()

    def _drop(self) -> None:
        if transport := self.request.transport:
            transport.abort()
        raise ConnectionResetError
