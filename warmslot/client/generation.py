"""A reply in progress, whose request lasts only as long as someone can read it."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Self

from warmslot.client.chunks import Chunk

Request = Callable[[Callable[[Chunk], None]], Coroutine[Any, Any, None]]
"""A request passes each chunk to the function that it is given, and hangs up if it is cancelled."""


class Transfer:
    """Runs the request in a task. It has no reference to its `Generation`, so that dropping that is noticed."""

    def __init__(self, request: Request) -> None:
        self._items: asyncio.Queue[Chunk | BaseException | None] = asyncio.Queue()  # None marks the end
        self.task = asyncio.get_running_loop().create_task(request(self._items.put_nowait))
        self.task.add_done_callback(self._finish)

    async def next_chunk(self) -> Chunk:
        item = await self._items.get()
        if item is None:
            self._items.put_nowait(None)
            raise StopAsyncIteration
        if isinstance(item, BaseException):
            raise item
        return item

    def stop(self, ending: Chunk | BaseException | None = None) -> None:
        """Hangs up. The reader gets `ending` in place of all that it has not read."""
        self.task.remove_done_callback(self._finish)
        self.task.cancel()
        while not self._items.empty():
            self._items.get_nowait()
        self._end(ending)

    def interrupt(self, ending: Chunk | BaseException) -> None:
        """Stops the request unless it has already ended."""
        if not self.task.done() and not self.task.cancelling():
            self.stop(ending)

    def abandon(self) -> None:
        """Stops the request from a finalizer, which may run in any thread and after the loop has closed."""
        with suppress(RuntimeError):
            self.task.get_loop().call_soon_threadsafe(self.stop)

    def _finish(self, task: asyncio.Task[None]) -> None:
        self._end(None if task.cancelled() else task.exception())

    def _end(self, ending: Chunk | BaseException | None) -> None:
        if ending is not None:
            self._items.put_nowait(ending)
        self._items.put_nowait(None)


class Generation:
    """An async iterator of `Chunk`s. Leaving a loop over it, closing it or dropping it stops the server's work."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        weakref.finalize(self, transfer.abandon)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        # Only the loop holds this object, so a `break` drops it even while a variable holds the generation.
        loop = _Loop(self)
        weakref.finalize(loop, self._transfer.abandon)
        return loop

    async def __anext__(self) -> Chunk:
        try:
            return await self._transfer.next_chunk()
        except asyncio.CancelledError:
            self._transfer.stop()
            raise

    async def aclose(self) -> None:
        """Stops the work, and returns when the connection is closed."""
        self._transfer.stop()
        await asyncio.wait([self._transfer.task])


class _Loop:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Chunk]:
        return anext(self._generation)
