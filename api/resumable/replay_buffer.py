"""Keeps the latest bytes of one stream, and relays them to the connections that follow it."""

import asyncio
import contextlib
import time

from warmslot.api.http.connection import WRITE_BYTES, Connection

RING_BYTES = 4 * 2**20


class ReplayBuffer:
    """A ring of a stream's bytes. An offset counts every byte of the stream, pings included."""

    def __init__(self) -> None:
        self.started_at = int(time.time())
        self.completed_at = 0
        self.total_bytes = 0
        self._ring = bytearray()
        self._offsets: dict[Connection, int] = {}  # the offset of each follower's next byte
        self._furthest_offset = 0  # the furthest that a departed follower had read
        self._left_at = time.monotonic()
        self._changed = asyncio.Event()

    @property
    def held_bytes(self) -> int:
        return len(self._ring)

    @property
    def first_offset(self) -> int:
        return self.total_bytes - len(self._ring)

    @property
    def has_lost_unread_bytes(self) -> bool:
        return max(self._furthest_offset, *self._offsets.values(), 0) < self.first_offset

    @property
    def is_free(self) -> bool:
        """Its writer waits only for the foremost follower, since a stalled one may have reconnected."""
        return not self._offsets or self.total_bytes - max(self._offsets.values()) <= RING_BYTES // 2

    def unfollowed_s(self) -> float:
        return 0 if self._offsets else time.monotonic() - self._left_at

    def append(self, data: bytes | bytearray) -> None:
        self.total_bytes += len(data)
        self._ring += data
        del self._ring[:-RING_BYTES]
        self._announce()

    async def write(self, data: bytes) -> None:
        self.append(data)
        while not self.is_free:
            await self._changed.wait()

    def finish(self) -> None:
        self.completed_at = int(time.time())
        self._announce()

    async def finished(self) -> None:
        while not self.completed_at:
            await self._changed.wait()

    def follow(self, connection: Connection, offset: int) -> asyncio.Task[None]:
        """Sends the stream from `offset` on, in a task that ends with the stream or the connection."""
        self._offsets[connection] = offset
        task = asyncio.create_task(self._relay(connection))
        task.add_done_callback(lambda _: self._leave(connection))
        return task

    async def _relay(self, connection: Connection) -> None:
        with contextlib.suppress(ConnectionError):
            while (offset := self._offsets[connection]) < self.total_bytes or not self.completed_at:
                if (start := offset - self.first_offset) < 0:
                    raise connection.drop(f"its client fell over {RING_BYTES} bytes behind")
                if piece := bytes(self._ring[start : start + WRITE_BYTES]):
                    await connection.send_events(piece)
                    self._offsets[connection] += len(piece)
                    self._announce()
                else:
                    await self._changed.wait()

    def _leave(self, connection: Connection) -> None:
        self._furthest_offset = max(self._furthest_offset, self._offsets.pop(connection))
        self._left_at = time.monotonic()
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
