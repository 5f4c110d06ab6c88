"""Accepts connections while the process has file descriptors to spare, and drops idle ones to make room.

asyncio's own server accepts until none is left. It then logs a traceback for each attempt, and no file can be opened.
"""

import asyncio
import errno
import logging
import math
import os
import resource
import socket
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from aiohttp import web

log = logging.getLogger("warmslot.http")

MIN_IDLE_S = 1.0
"""A connection that has been silent for less than this may be about to send its request."""

HANDSHAKE_TIMEOUT_S = 10
_SPARE_FILES = 128  # kept free for the server's own files, pipes and actors
_MIN_CONNECTIONS = 8  # this many are accepted even if they use up spare files
_RETRY_S = 0.05
_EPISODE_GAP_S = 600  # a shortage that follows another within this time is not logged again
_ACCEPTS_PER_TURN = 64
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class _Handler(web.RequestHandler):
    """Serves one connection as aiohttp does, and records when it was last active."""

    def __init__(self, active_at_s: dict["_Handler", float], server: web.Server, **options: Any) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self.has_request = False
        self._active_at_s = active_at_s

    @property
    def is_idle(self) -> bool:
        """A connection is idle if it has no request in progress and nothing left to send."""
        return not self.has_request and self.transport is not None and not self.transport.get_write_buffer_size()

    def touch(self) -> None:
        self._active_at_s.pop(self, None)
        if self.transport:
            self._active_at_s[self] = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.touch()

    def data_received(self, data: bytes) -> None:
        self.touch()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._active_at_s.pop(self, None)
        super().connection_lost(exc)


@contextmanager
def in_use(request: web.BaseRequest) -> Iterator[None]:
    """Keeps the request's connection from being dropped within the block. --timeout bounds a stalled client."""
    handler = request.protocol
    assert isinstance(handler, _Handler)
    handler.has_request = True
    try:
        yield
    finally:
        handler.has_request = False
        handler.touch()


class Acceptor:
    """Hands the listeners' connections to `server` until it is closed. `options` are those of `web.RequestHandler`."""

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        server: web.Server,
        tls: ssl.SSLContext | None,
        is_shared: bool,
        **options: Any,
    ) -> None:
        """From listeners that other processes share it takes one client at a time, so that a burst is spread."""
        self._tls, self._accepts_per_turn = tls, 1 if is_shared else _ACCEPTS_PER_TURN
        self._active_at_s: dict[_Handler, float] = {}  # the connection that has been silent longest comes first
        self._new_handler = partial(_Handler, self._active_at_s, server, **options)
        self._opening: set[asyncio.Task[None]] = set()
        self._short_at_s = -math.inf
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in listeners]

    async def close(self) -> None:
        """Stops accepting, and leaves the open connections to the server."""
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        if self._tls:  # a client may stall its handshake
            for task in self._opening:
                task.cancel()
        await asyncio.gather(*self._opening, return_exceptions=True)

    def drop_connections(self) -> None:
        """Has the clients connect again, once their open requests have been answered. Close the acceptor first."""
        for handler in list(self._active_at_s):
            if handler.is_idle:
                handler.force_close()
            else:
                handler.close()

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            await _until_readable(listener)
            for _ in range(self._accepts_per_turn):
                if len(self._active_at_s) + len(self._opening) >= _MIN_CONNECTIONS and not _has_spare_files(listener):
                    await self._make_room()
                    break
                try:
                    connection, _ = listener.accept()
                except OSError as error:  # unless it is a shortage, no client is waiting, or one has just left
                    if error.errno in _SHORTAGES:
                        await self._make_room()
                    break
                self._opening.add(task := asyncio.create_task(self._open(connection)))
                task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket) -> None:
        """A Unix socket stays plain, since what it carries never leaves the machine."""
        is_plain = not self._tls or connection.family == socket.AF_UNIX
        tls: dict[str, Any] = {} if is_plain else {"ssl": self._tls, "ssl_handshake_timeout": HANDSHAKE_TIMEOUT_S}
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._new_handler, connection, **tls)
        except OSError:
            connection.close()

    async def _make_room(self) -> None:
        """Drops the connection that has been idle longest. If none is idle, new clients wait in the backlog."""
        if (now_s := time.monotonic()) - self._short_at_s > _EPISODE_GAP_S:
            log.warning(
                "connections have nearly used up the limit of %d open files (ulimit -n): dropping the oldest idle ones",
                resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            )
        self._short_at_s = now_s
        oldest = next((handler for handler in self._active_at_s if handler.is_idle), None)
        if oldest and oldest.transport and now_s - self._active_at_s[oldest] >= MIN_IDLE_S:
            oldest.transport.abort()
            await asyncio.sleep(0)  # the loop's next turn closes its socket
        else:
            await asyncio.sleep(_RETRY_S)


async def _until_readable(listener: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(listener)


def _has_spare_files(listener: socket.socket) -> bool:
    """Judges by a new descriptor's number, which is the lowest free one, so that nothing has to be counted."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        os.close(lowest_free := os.dup(listener.fileno()))
    except OSError:
        return False
    return limit == resource.RLIM_INFINITY or lowest_free < limit - min(_SPARE_FILES, limit // 4)
