"""The remembered replies of a disk cache. A fault loses replies, which costs computing, and never fails a request."""

import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from threading import BoundedSemaphore

from warmslot.logs import Throttle

log = logging.getLogger("warmslot.replies")

VERSION = 1
MAX_FILE_BYTES = 64 << 20
_MAX_WAITING_WRITES = 1024
_LOCK_TIMEOUT_S = 2
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class ReplyFile:
    """Each use opens the file anew, so servers may share it and anyone may delete it."""

    def __init__(self, folder: str, limit_bytes: int = MAX_FILE_BYTES) -> None:
        self.path = Path(folder) / f"warmslot-replies-v{VERSION}.sqlite"
        self._limit_bytes = limit_bytes
        self._writer = ThreadPoolExecutor(1)  # Python finishes its work before it exits
        self._room = BoundedSemaphore(_MAX_WAITING_WRITES)
        self._throttle = Throttle()

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        with self._faults_logged():
            if keys and self.path.exists():
                with self._opened() as database:
                    for key in keys:
                        found.update(database.execute("SELECT key, reply FROM replies WHERE key = ?", (key,)))
        return found

    def write(self, replies: dict[bytes, bytes]) -> None:
        """In the background. Those written longest ago make room."""
        if replies and self._room.acquire(blocking=False):
            self._writer.submit(self._write, replies).add_done_callback(lambda _: self._room.release())

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, replies: dict[bytes, bytes]) -> None:
        with self._faults_logged():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))
            with self._opened() as database, database:
                database.executemany("REPLACE INTO replies VALUES (?, ?)", replies.items())
                while _used_bytes(database) > self._limit_bytes:
                    database.execute("DELETE FROM replies WHERE rowid = (SELECT min(rowid) FROM replies)")

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        with closing(
            sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=rw", _LOCK_TIMEOUT_S, uri=True)
        ) as database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, reply BLOB NOT NULL)")
            yield database

    @contextmanager
    def _faults_logged(self) -> Iterator[None]:
        try:
            try:
                yield
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                    self.path.unlink(missing_ok=True)
                raise
        except (OSError, sqlite3.Error) as error:
            if self._throttle.admits():
                log.warning("cannot use %s: %s", self.path, error)


def _used_bytes(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size
