"""Manages the disk tier's folder: its files, its lock, and the agreement of the index with the files.

Files change only under the lock. A page's row is added before its file appears and removed after the file is gone. So a
writer that is killed leaves at most the one temporary file and rows without files, which are dropped when noticed.
"""

import fcntl
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path

from warmslot.cache.disk import file_format
from warmslot.cache.disk.file_format import DamagedError, UnknownVersionError, create_private_file, open_plain_file
from warmslot.cache.disk.index import HALF_LIFE_S, PageEntry, PageIndex, new_entry

LOCK_TIMEOUT_S = 5.0  # the lock's holder may have been suspended

_PAGE_FILE = re.compile(r"[0-9a-f]{64}\.kv")


class CacheFolder:
    """One process's handle on the folder, which any number of processes may share."""

    def __init__(self, parent: str | Path, now_s: Callable[[], float]) -> None:
        self.path = Path(parent).absolute() / f"warmslot-pages-v{file_format.VERSION}"
        self.incoming_path = self.path / "incoming.tmp"
        self.index_path = self.path / "index.sqlite"
        self._now_s = now_s
        self._index: PageIndex | None = None
        self._index_inode = 0

    def page_path(self, page_hash: bytes) -> Path:
        return self.path / f"{page_hash.hex()}.kv"

    def make(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)

    @contextmanager
    def lock(self) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            deadline = time.monotonic() + LOCK_TIMEOUT_S
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError("another process has kept it locked")
                time.sleep(0.001)
            yield
        finally:
            os.close(descriptor)

    def index(self) -> PageIndex:
        """Returns the index, reopened if another process replaced it and rebuilt if lost. Do not hold the lock."""
        if index := self._open_index():
            return index
        self.make()
        with self.lock():
            return self._open_index() or self._rebuild()

    def replace_index(self) -> None:
        with self.lock():
            self._rebuild()

    def remove(self, index: PageIndex, page_hash: bytes) -> None:
        """Removes a page, but leaves its file if another release wrote that. The caller holds the lock."""
        if not self.is_of_other_version(page_hash):
            self.page_path(page_hash).unlink(missing_ok=True)
        index.remove(page_hash)

    def is_of_other_version(self, page_hash: bytes) -> bool:
        try:
            self._read_header(page_hash)
        except UnknownVersionError:
            return True
        except (DamagedError, OSError):
            pass
        return False

    def held_bytes(self) -> int:
        total = 0
        with os.scandir(self.path) as files:
            for file in files:
                with suppress(FileNotFoundError):
                    total += file.stat(follow_symlinks=False).st_size
        return total

    def repair(self, index: PageIndex, room_bytes: int) -> None:
        """Checks the index, reconciles it with the files, and evicts pages until they fit in `room_bytes`."""
        with self.lock():
            with index.large_cache():
                index.check()
            self._reconcile(index)
            with index.transaction():
                while index.total_size() > room_bytes and (leaf := index.cheapest_leaf(but=())):
                    self.remove(index, leaf.hash)

    def close(self) -> None:
        if self._index:
            self._index.close()
            self._index = None

    def _reconcile(self, index: PageIndex) -> None:
        """Leaves in the index and the folder exactly the pages that a root leads to. The caller holds the lock."""
        self.incoming_path.unlink(missing_ok=True)
        files = {bytes.fromhex(file[:64]) for file in os.listdir(self.path) if _PAGE_FILE.fullmatch(file)}  # noqa: PTH208
        with index.large_cache(), index.transaction():
            clock = index.advance_clock(self._now_s())
            indexed = {entry.hash: entry for entry in index.entries()}
            entries = (indexed.get(each) or self._entry_from_file(each, clock) for each in files)
            reachable: set[bytes] = set()
            for entry in sorted(filter(None, entries), key=attrgetter("depth")):
                if entry.depth == 0 or entry.parent in reachable:
                    reachable.add(entry.hash)
                    if entry.hash not in indexed:
                        index.add(entry)
            for page_hash in (files | indexed.keys()) - reachable:
                self.remove(index, page_hash)
            index.mark_complete()

    def _open_index(self) -> PageIndex | None:
        with suppress(FileNotFoundError):
            inode = self.index_path.stat().st_ino
            if not self._index or inode != self._index_inode:
                self.close()
                self._index, self._index_inode = PageIndex(self.index_path), inode
            if self._index.is_complete():
                return self._index
        return None

    def _rebuild(self) -> PageIndex:
        self.close()
        for suffix in ("", "-journal"):
            Path(f"{self.index_path}{suffix}").unlink(missing_ok=True)
        create_private_file(self.index_path).close()
        self._index, self._index_inode = PageIndex(self.index_path), self.index_path.stat().st_ino
        self._index.create()
        self._reconcile(self._index)
        return self._index

    def _entry_from_file(self, page_hash: bytes, clock: float) -> PageEntry | None:
        try:
            header = self._read_header(page_hash)
            age_s = max(0, self._now_s() - self.page_path(page_hash).stat().st_mtime)
        except (DamagedError, UnknownVersionError, FileNotFoundError):
            return None
        return new_entry(header.key, header.depth, header.blob_bytes, clock - age_s / HALF_LIFE_S)

    def _read_header(self, page_hash: bytes) -> file_format.PageHeader:
        with open_plain_file(self.page_path(page_hash)) as file:
            return file_format.read_header(file, page_hash)


def is_index_damage(error: Exception) -> bool:
    """Returns whether the error means a corrupt index, and not a sound one that cannot be used just now."""
    if isinstance(error, OSError):
        return False
    passing = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF not in passing
