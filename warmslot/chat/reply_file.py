"""The reply store's SQLite file. A disk fault only loses replies, and fails no request but a deletion."""

import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from threading import BoundedSemaphore

from warmslot.errors import WarmslotError
from warmslot.logs import Throttle

log = logging.getLogger("warmslot.replies")

VERSION = 1
MAX_FILE_BYTES = 64 << 20
_MAX_WAITING_WRITES = 1024
_LOCK_TIMEOUT_S = 2
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


class NotErasedError(WarmslotError):
    """The file may still hold a reply that was to be deleted."""


class ReplyFile:
    """Opens the file anew for each use, so servers may share it and anyone may delete it.

    Keys depend on the chat template, whose digest is `template`. The file lists these digests, so that a reply can be
    erased by a server with another template than the one that wrote it.
    """

    def __init__(self, folder: str, template: bytes = b"", limit_bytes: int = MAX_FILE_BYTES) -> None:
        self.path = Path(folder) / f"warmslot-replies-v{VERSION}.sqlite"
        self._template = template
        self._limit_bytes = limit_bytes
        self._writer = ThreadPoolExecutor(1)  # Python finishes the queued writes before it exits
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
        """Writes in the background. The replies that were written or refreshed longest ago make room."""
        self._in_background(lambda: self._write(replies))

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Marks the replies as the newest, in the background. A reply that was erased meanwhile stays erased."""
        if keys:
            self._in_background(lambda: self._refresh(keys))

    def erase(self, key_under: Callable[[bytes], bytes]) -> bool:
        """Waits until none of a reply's bytes are in the file, and returns whether any were.

        `key_under` gives the reply's key for a template's digest. Queued writes run first.
        """
        return self._writer.submit(self._erase, key_under).result()

    def close(self) -> None:
        self._writer.shutdown()

    def _in_background(self, work: Callable[[], None]) -> None:
        if self._room.acquire(blocking=False):
            self._writer.submit(work).add_done_callback(lambda _: self._room.release())

    def _write(self, replies: dict[bytes, bytes]) -> None:
        with self._faults_logged():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))
            with self._opened() as database, database:
                self._list_template(database)
                database.executemany("REPLACE INTO replies VALUES (?, ?)", replies.items())
                while database.execute(_USED_BYTES).fetchone()[0] > self._limit_bytes:
                    database.execute("DELETE FROM replies WHERE rowid = (SELECT min(rowid) FROM replies)")

    def _refresh(self, keys: Sequence[bytes]) -> None:
        with self._faults_logged(), self._opened() as database, database:
            renumber = "UPDATE replies SET rowid = (SELECT max(rowid) + 1 FROM replies) WHERE key = ?"
            database.executemany(renumber, [(key,) for key in keys])

    def _erase(self, key_under: Callable[[bytes], bytes]) -> bool:
        try:
            with self._opened() as database:
                with database:
                    self._list_template(database)
                    keys = [(key_under(digest),) for (digest,) in database.execute("SELECT digest FROM templates")]
                    was_there = database.executemany("DELETE FROM replies WHERE key = ?", keys).rowcount > 0
                    if was_there:  # flagged until the VACUUM is done, so that a retry finishes a failed erasure
                        database.execute("PRAGMA user_version = 1")
                if was_there or database.execute("PRAGMA user_version").fetchone()[0]:
                    database.execute("VACUUM")  # a row leaves stale copies behind whenever SQLite moves it
                    database.execute("PRAGMA user_version = 0")
                return was_there
        except (OSError, sqlite3.Error) as error:
            if os.access(self.path, os.F_OK):
                log.warning("cannot erase a reply from %s: %s", self.path, error)
                raise NotErasedError(str(error)) from None
            return False

    def _list_template(self, database: sqlite3.Connection) -> None:
        database.execute("CREATE TABLE IF NOT EXISTS templates (digest BLOB PRIMARY KEY)")
        database.execute("INSERT OR IGNORE INTO templates VALUES (?)", (self._template,))

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Connects to the file, and deletes it if it proves corrupt, so that the next write starts a new one."""
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(uri, _LOCK_TIMEOUT_S, uri=True)) as database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute("PRAGMA secure_delete = ON")
                database.execute("PRAGMA temp_store = MEMORY")  # or VACUUM would copy the replies to a temporary file
                database.execute("CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, reply BLOB NOT NULL)")
                yield database
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                self.path.unlink(missing_ok=True)
            raise

    @contextmanager
    def _faults_logged(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if self._throttle.admits():
                log.warning("cannot use %s: %s", self.path, error)
