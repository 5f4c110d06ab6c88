"""Calls between the driver and one front end, in both directions, on a socket that only those two have."""

import asyncio
import itertools
import logging
import pickle
import struct
import threading
from collections.abc import Awaitable, Callable
from enum import IntEnum
from functools import partial
from inspect import isawaitable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from warmslot.errors import GenerationError, WarmslotError

log = logging.getLogger("warmslot.serve")

P = ParamSpec("P")
T = TypeVar("T")

_LENGTH = struct.Struct("<Q")


class _Kind(IntEnum):
    TELL, ASK, CANCEL, ANSWER, ERROR = range(5)


class LinkLostError(ConnectionError):
    """The process at the other end has died or been given up."""


class Link(asyncio.Protocol):
    """Each side has a *service*, whose methods the other side calls. They are called in the order of their sending.

    A coroutine's body starts a turn of the event loop later. So a method whose place in that order matters is a plain
    function, which returns an awaitable if it has an answer.
    """

    def __init__(self, service: object) -> None:
        self._service, self._loop, self._thread = service, asyncio.get_running_loop(), threading.get_ident()
        self._transport: asyncio.Transport | None = None
        self._unread, self._unsent = bytearray(), list[bytes]()
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Future[Any]] = {}
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self.has_heard = False  # its watcher clears this

    def tell(self, method: Callable[Concatenate[Any, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Makes a call that has no answer, from any thread."""
        message = _Kind.TELL, 0, (method.__name__, args, kwargs)
        if threading.get_ident() == self._thread:
            self._send(*message)
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._send, *message)

    def ask(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Sends the call before it returns. Cancelling the future cancels the work on the other side."""
        answer: asyncio.Future[T] = self._loop.create_future()
        answer.add_done_callback(partial(self._forget, number := next(self._numbers)))
        if self.lost.done():
            answer.set_exception(LinkLostError())
        else:
            self._asked[number] = answer
            self._send(_Kind.ASK, number, (method.__name__, args, kwargs))
        return answer

    def wait_for(self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Asks from a worker thread, and blocks for the answer."""
        assert threading.get_ident() != self._thread, "the event loop would wait for itself"

        async def ask() -> T:
            return await self.ask(method, *args, **kwargs)

        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result()

    def close(self) -> None:
        if self._transport:
            self._transport.abort()
        self.connection_lost(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.lost.done():
            self._transport.abort()
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.lost.done():
            self.lost.set_result(None)
        for answer in list(self._asked.values()):
            if not answer.done():
                answer.set_exception(LinkLostError())
        for work in list(self._answering.values()):
            work.cancel()

    def data_received(self, data: bytes) -> None:
        self.has_heard, unread, at = True, self._unread, 0
        unread += data
        while (start := at + _LENGTH.size) <= len(unread):
            if (end := start + _LENGTH.unpack_from(unread, at)[0]) > len(unread):
                break
            self._receive(*pickle.loads(unread[start:end]))
            at = end
        del unread[:at]

    def _receive(self, kind: int, number: int, payload: Any) -> None:
        if kind in (_Kind.TELL, _Kind.ASK):
            self._serve(number if kind == _Kind.ASK else None, *payload)
        elif kind == _Kind.CANCEL:
            if work := self._answering.get(number):
                work.cancel()
        elif (answer := self._asked.pop(number, None)) and not answer.done():
            (answer.set_result if kind == _Kind.ANSWER else answer.set_exception)(payload)

    def _serve(self, number: int | None, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            result = getattr(self._service, name)(*args, **kwargs)
        except Exception as error:
            sendable = _sendable(error)
            if number is not None:
                self._send(_Kind.ERROR, number, sendable)
            return
        if number is not None and isawaitable(result):
            work = self._answering[number] = asyncio.ensure_future(result)
            work.add_done_callback(partial(self._answer, number))

    def _answer(self, number: int, work: asyncio.Future[Any]) -> None:
        del self._answering[number]
        if work.cancelled():
            self._send(_Kind.ERROR, number, GenerationError("the call was cancelled"))
        elif error := work.exception():
            self._send(_Kind.ERROR, number, _sendable(error))
        else:
            self._send(_Kind.ANSWER, number, work.result())

    def _forget(self, number: int, answer: asyncio.Future[Any]) -> None:
        """Reading the exception keeps asyncio from logging one that nobody waits for."""
        if self._asked.pop(number, None) and answer.cancelled():
            self._send(_Kind.CANCEL, number, None)
        elif not answer.cancelled():
            answer.exception()

    def _send(self, kind: _Kind, number: int, payload: object) -> None:
        """The messages of one turn of the event loop share a write."""
        if self.lost.done():
            return
        if not self._unsent:
            self._loop.call_soon(self._flush)
        data = pickle.dumps((int(kind), number, payload), pickle.HIGHEST_PROTOCOL)
        self._unsent += _LENGTH.pack(len(data)), data

    def _flush(self) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._unsent))
            self._unsent.clear()


def _sendable(error: BaseException) -> BaseException:
    if isinstance(error, WarmslotError | ConnectionError):
        return error
    log.error("a call from another of the server's processes failed", exc_info=error)
    return GenerationError(f"internal error ({type(error).__name__}); the server's log has the details")
