"""The memory through which blobs pass between a slot and the device."""

import itertools
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

BUFFER_BYTES = 32 << 20
"""The device copies a bufferful between two steps, so this bounds how long it holds up the running requests."""


class BufferAddress(NamedTuple):
    """The device's end of a buffer. It keeps nothing open between calls, so a slot's buffer dies with the slot."""

    path: str
    inode: int

    def read(self, sizes: Sequence[int]) -> list[memoryview]:
        with self._open() as file:
            return _split(memoryview(mmap.mmap(file.fileno(), 0)), sizes)

    def write(self, blobs: Sequence[bytes | memoryview]) -> list[int]:
        with self._open() as file:
            return [file.write(blob) for blob in blobs]

    def _open(self) -> BinaryIO:
        if Path(self.path).stat().st_ino != self.inode:  # a process id can be used again
            raise FileNotFoundError("the buffer's slot has died")
        return Path(self.path).open("r+b")


class SharedBuffer:
    """The slot's end. On Linux it is nameless and only its user can open it. Elsewhere it is in Ray's private home."""

    def __init__(self, least_bytes: int) -> None:
        if sys.platform == "linux":
            self._descriptor = os.memfd_create("warmslot-transfer")
            path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        else:
            self._descriptor, path = tempfile.mkstemp(dir=Path.home())
        os.fchmod(self._descriptor, 0o600)
        os.ftruncate(self._descriptor, max(BUFFER_BYTES, least_bytes))
        self.view = memoryview(mmap.mmap(self._descriptor, 0))
        self.address = BufferAddress(path, os.fstat(self._descriptor).st_ino)

    def blobs(self, sizes: Sequence[int]) -> list[memoryview]:
        return _split(self.view, sizes)

    def free_memory(self) -> None:
        """No call that uses the buffer may be under way."""
        os.ftruncate(self._descriptor, 0)
        os.ftruncate(self._descriptor, len(self.view))


def _split(view: memoryview, sizes: Iterable[int]) -> list[memoryview]:
    return [view[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
