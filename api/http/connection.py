"""Reads one HTTP request and writes its response, with bounds on size and on how long a client may stall."""

import asyncio

from aiohttp import web

from warmslot.api.http.errors import ApiError

WRITE_BYTES = 2**16  # asyncio's high-water mark: with no more than this buffered, a write never waits

_EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Connection:
    def __init__(self, request: web.Request, timeout_s: float) -> None:
        self.http_request = request
        self.response = web.StreamResponse()
        self.headers: dict[str, str] = {}  # added to whichever response is sent
        self.drop_reason = ""  # why the client is gone, for the log line
        self._timeout_s = timeout_s
        self._chunks_to: asyncio.Transport | None = None

    @property
    def has_begun(self) -> bool:
        return self.response.prepared

    async def read(self, max_bytes: int) -> bytearray:
        """Reads the body. aiohttp's own `read` would keep a copy for as long as the request runs."""
        if (size := self.http_request.content_length or 0) > max_bytes:
            raise ApiError(413, f"the body has {size} bytes; the limit is {max_bytes}")
        data = bytearray()
        try:
            async with asyncio.timeout(self._timeout_s):
                async for part in self.http_request.content.iter_any():
                    data += part
                    if len(data) > max_bytes:
                        raise ApiError(413, f"the body is over the limit of {max_bytes} bytes")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {self._timeout_s} s") from None
        except web.RequestPayloadError:
            raise ApiError(400, "the body does not match its Content-Encoding or Transfer-Encoding") from None
        return data

    def send_no_content(self) -> None:
        self.response = web.Response(status=204, headers=self.headers)

    async def send(self, data: bytes, status: int, headers: dict[str, str]) -> None:
        self.response = web.Response(body=data, status=status, headers=self.headers | headers)
        if len(data) > WRITE_BYTES and self.http_request.method != "HEAD":  # aiohttp would send it with no timeout
            self.response = web.StreamResponse(status=status, headers=self.response.headers)
            self.response.content_length = len(data)
            await self.response.prepare(self.http_request)
            for start in range(0, len(data), WRITE_BYTES):
                await self._write(data[start : start + WRITE_BYTES])
                await asyncio.sleep(0)  # a client that keeps up never makes a write wait

    async def begin_events(self) -> None:
        if not self.response.prepared:
            self.response.headers.update(self.headers | _EVENT_HEADERS)
            await self.response.prepare(self.http_request)

    async def send_events(self, data: bytes) -> None:
        """Sends up to WRITE_BYTES of events, which go out even if the call is cancelled."""
        await self.begin_events()
        await self._write(data)
        if not self._chunks_to and self.response.headers.get("Transfer-Encoding") == "chunked":
            self._chunks_to = self.http_request.transport

    def drop(self, drop_reason: str) -> ConnectionError:
        """Breaks the connection, so that the client cannot take a part for the whole."""
        self.drop_reason = drop_reason
        if transport := self.http_request.transport:
            transport.abort()
        return ConnectionResetError()

    @property
    def is_free(self) -> bool:
        """Is true if chunks of the response have been written, and the system has taken them all."""
        transport = self._chunks_to
        return transport is not None and not transport.get_write_buffer_size() and not transport.is_closing()

    def append(self, data: bytes) -> None:
        """Writes a chunk without aiohttp's coroutines. The connection must be free."""
        assert self._chunks_to
        self._chunks_to.write(b"%x\r\n%b\r\n" % (len(data), data))

    async def _write(self, data: bytes) -> None:
        transport = self.http_request.transport
        if transport and len(data) < WRITE_BYTES // 2 and not transport.get_write_buffer_size():
            await self.response.write(data)  # cannot wait, so it needs no timer
            return
        try:
            async with asyncio.timeout(self._timeout_s):
                await self.response.write(data)
                await self.http_request.writer.drain()
        except TimeoutError:
            raise self.drop(f"its client read nothing for {self._timeout_s} s") from None
