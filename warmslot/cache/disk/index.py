"""The disk tier's index, in SQLite: the tree of stored pages, and the eviction score of each.

The score is a base-2 logarithm on a clock that counts half-lives. So the order of two pages changes only when one of
them is used, and an SQL index can keep it. The column `name` holds the page hash.

Two more tables have the numerics and the model's name of each namespace. Each has a version of its own, so that
releases which do not know it can go on sharing the index.
"""

import math
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from warmslot.cache.checkpoints.keys import CheckpointKey, is_checkpoint
from warmslot.cache.disk.file_format import HEADER_BYTES
from warmslot.cache.disk.numerics import UNRECORDED, is_outdated
from warmslot.cache.hashes import TOKEN_BYTES, PageKey, page_key
from warmslot.kernels.paging import PAGE_TOKENS

HALF_LIFE_S = 6 * 3600
MAX_HITS = 64  # so that a page which was popular once is stale after six half-lives
BASE_BYTES = 128 << 10  # what an empty index, its journal and the folder may take

_VERSION = 1
_BLOCK_BYTES = 4096
_ROW_BYTES = 4096  # a page's share of the index, of a journal as large as the index, and of the directory
_ATTENTION_TOKENS = 32768  # about where a token's attention costs as much as the rest of it
_BUSY_TIMEOUT_S = 2
_HASHES_PER_QUERY = 500
_LARGE_CACHE_KIB = 128 << 10
_OUTDATED_PENALTY = 1 << 30  # taken off the heat of an outdated page, which puts it below every other

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE pages (
    name BLOB PRIMARY KEY, parent BLOB, tokens BLOB, depth INT, size INT,
    heat REAL,  -- the clock, plus log2 of the hits as they have decayed by then
    saving REAL,  -- log2 of the compute that a hit saves, for each byte
    children INT DEFAULT 0
);
CREATE INDEX siblings ON pages (parent, tokens);
CREATE INDEX leaves ON pages (heat + saving) WHERE children = 0;
CREATE TABLE totals (size INT, clock REAL, time_s REAL);
INSERT INTO totals VALUES (0, 0, NULL);
CREATE TRIGGER added AFTER INSERT ON pages BEGIN
    UPDATE pages SET children = children + 1 WHERE name = new.parent;
    UPDATE totals SET size = size + new.size;
END;
CREATE TRIGGER removed AFTER DELETE ON pages BEGIN
    UPDATE pages SET children = children - 1 WHERE name = old.parent;
    UPDATE totals SET size = size - old.size;
END;
COMMIT;
"""
_NAMESPACES_SCHEMA = (
    "CREATE TABLE namespaces_v1 (name BLOB PRIMARY KEY, numerics TEXT, is_outdated INT) WITHOUT ROWID",
    """CREATE TRIGGER emptied AFTER DELETE ON pages WHEN old.depth = 0 BEGIN
        DELETE FROM namespaces_v1 WHERE name = old.parent
            AND NOT EXISTS (SELECT 1 FROM pages WHERE parent = old.parent);
    END""",
)
_MODELS_SCHEMA = (
    "CREATE TABLE models_v1 (name BLOB PRIMARY KEY, model TEXT) WITHOUT ROWID",
    "CREATE TRIGGER unnamed AFTER DELETE ON namespaces_v1 BEGIN DELETE FROM models_v1 WHERE name = old.name; END",
)
_SUBTREE = "WITH RECURSIVE tree(name) AS (SELECT ? UNION SELECT pages.name FROM pages, tree WHERE parent = tree.name)"


class PageEntry(NamedTuple):
    """A row of the index. The lowest `score` among the pages without children is evicted first."""

    hash: bytes
    parent: bytes
    tokens: bytes
    depth: int
    size: int  # the bytes that the file and the row take of the budget
    heat: float
    saving: float
    children: int = 0

    @property
    def score(self) -> float:
        return self.heat + self.saving

    @property
    def key(self) -> PageKey:
        return PageKey(self.hash, self.parent, self.tokens)

    @property
    def checkpoint(self) -> CheckpointKey:
        return CheckpointKey.of_key(self.key, self.depth)

    @property
    def is_consistent(self) -> bool:
        return page_key(self.parent, self.tokens).hash == self.hash


def new_entry(key: PageKey, depth: int, blob_bytes: int, heat: float) -> PageEntry:
    size = math.ceil((HEADER_BYTES + blob_bytes) / _BLOCK_BYTES) * _BLOCK_BYTES + _ROW_BYTES
    compute = len(key.tokens) / TOKEN_BYTES * (1 + depth * PAGE_TOKENS / _ATTENTION_TOKENS)
    if is_checkpoint(key.tokens):
        compute = CheckpointKey.of_key(key, depth).position
    return PageEntry(*key, depth, size, heat, math.log2(compute / size))


def _require(is_consistent: bool) -> None:
    if not is_consistent:
        raise sqlite3.DatabaseError("the index contradicts itself")


def _after_hit(heat: float, clock: float) -> float:
    return clock + math.log2(min(2 ** min(heat - clock, MAX_HITS) + 1, MAX_HITS))


class PageIndex:
    """The stored pages. Each one's parent is another or a root. A checkpoint is stored as a page without children."""

    def __init__(self, path: Path) -> None:
        """Opens the index's file, which must exist."""
        uri = f"{path.as_uri()}?mode=rw"
        self._db = sqlite3.connect(uri, _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True)
        self._db.create_function("after_hit", 2, _after_hit)
        try:
            self._db.execute("PRAGMA synchronous = OFF")  # what a power cut damages is rebuilt from the files
        except sqlite3.Error:
            self._db.close()
            raise

    def create(self) -> None:
        self._db.executescript(_SCHEMA)
        self._migrate()  # while it is empty, because a rebuilt index cannot tell which pages are old

    def mark_complete(self) -> None:
        self._db.execute(f"PRAGMA user_version = {_VERSION}")

    def is_complete(self) -> bool:
        return bool(self._db.execute("PRAGMA user_version").fetchone()[0] == _VERSION)

    def check(self) -> None:
        """Reads the whole index, and raises sqlite3.DatabaseError if it is inconsistent."""
        entries = self.entries()
        children = Counter(entry.parent for entry in entries)
        _require(self._db.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)])
        _require(self.total_size() == sum(entry.size for entry in entries))
        _require(all(entry.is_consistent and entry.children == children[entry.hash] for entry in entries))

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        with self._db:
            yield

    @contextmanager
    def large_cache(self) -> Iterator[None]:
        """Enlarges SQLite's cache for a pass over all the rows, which lie in no useful order."""
        (usual,) = self._db.execute("PRAGMA cache_size").fetchone()
        self._db.execute(f"PRAGMA cache_size = -{_LARGE_CACHE_KIB}")
        try:
            yield
        finally:
            self._db.execute(f"PRAGMA cache_size = {usual}")

    def total_size(self) -> int:
        return int(self._db.execute("SELECT size FROM totals").fetchone()[0])

    def entries(self) -> list[PageEntry]:
        return self._select("")

    def get(self, page_hash: bytes) -> PageEntry | None:
        return next(iter(self._select("WHERE name = ?", page_hash)), None)

    def neighbours(self, key: PageKey) -> list[PageEntry]:
        """Returns the siblings on either side of the key in byte order. No other shares more tokens with it."""
        found = [
            *self._select("WHERE parent = ? AND tokens >= ? ORDER BY tokens LIMIT 1", key.parent, key.tokens),
            *self._select("WHERE parent = ? AND tokens < ? ORDER BY tokens DESC LIMIT 1", key.parent, key.tokens),
        ]
        _require(all(entry.is_consistent and entry.parent == key.parent for entry in found))
        return found

    def checkpoints(self, parents: Sequence[bytes], packed: bytes) -> list[PageEntry]:
        """Returns, by position, the checkpoints of the sequence whose root and page hashes are `parents`."""
        found: list[PageEntry] = []
        for start in range(0, len(parents), _HASHES_PER_QUERY):
            hashes = parents[start : start + _HASHES_PER_QUERY]
            clause = f"WHERE parent IN ({','.join('?' * len(hashes))}) AND substr(tokens, {TOKEN_BYTES}, 1) = x'ff'"
            found += self._select(clause, *hashes)
        _require(all(each.is_consistent and parents[each.depth : each.depth + 1] == [each.parent] for each in found))
        return sorted((each for each in found if each.checkpoint.is_on(packed)), key=attrgetter("checkpoint.position"))

    def has_page(self, parent: bytes, tokens: bytes) -> bool:
        """Returns whether the parent has a child page that begins with the tokens."""
        children = self._select("WHERE parent = ? AND substr(tokens, 1, ?) = ?", parent, len(tokens), tokens)
        return any(not is_checkpoint(child.tokens) for child in children)

    def revalue(self, entry: PageEntry, saved_tokens: float) -> None:
        saving = math.log2(saved_tokens / entry.size)
        self._db.execute("UPDATE pages SET saving = ? WHERE name = ?", (saving, entry.hash))

    def cheapest_leaf(self, but: Sequence[bytes]) -> PageEntry | None:
        leaves = self._select("WHERE children = 0 ORDER BY heat + saving LIMIT ?", len(but) + 1)
        leaf = next((leaf for leaf in leaves if leaf.hash not in but), None)
        if leaf:  # evicting a corrupt row might free no room, and the caller would loop for ever
            _require(leaf == self.get(leaf.hash) and leaf.is_consistent)
        return leaf

    def subtree(self, page_hash: bytes) -> list[bytes]:
        """Returns the hashes of the page and of all its descendants, children before their parents."""
        return [row[0] for row in self._db.execute(f"{_SUBTREE} SELECT name FROM tree", (page_hash,))][::-1]

    def add(self, entry: PageEntry) -> None:
        self._db.execute("INSERT INTO pages VALUES (?, ?, ?, ?, ?, ?, ?, ?)", entry)

    def remove(self, page_hash: bytes) -> None:
        self._db.execute("DELETE FROM pages WHERE name = ?", (page_hash,))

    def hit(self, hashes: Iterable[bytes], clock: float) -> None:
        rows = ((clock, page_hash) for page_hash in hashes)
        self._db.executemany("UPDATE pages SET heat = after_hit(heat, ?) WHERE name = ?", rows)

    def claim(self, namespace: bytes, numerics: str, model: str = "") -> None:
        """Records the numerics and model of a namespace that has pages. It is in use, so it is not outdated."""
        self._migrate()
        query = "SELECT numerics, is_outdated FROM namespaces_v1 WHERE name = ?"
        row = self._db.execute(query, (namespace,)).fetchone()
        if row != (numerics, False) and self._select("WHERE parent = ? LIMIT 1", namespace):
            self._db.execute("REPLACE INTO namespaces_v1 VALUES (?, ?, FALSE)", (namespace, numerics))
            if row and row[1]:
                self._set_outdated(namespace, False)
        if model:
            naming = "INSERT OR IGNORE INTO models_v1 SELECT name, ? FROM namespaces_v1 WHERE name = ?"
            self._db.execute(naming, (model, namespace))

    def labels(self) -> dict[bytes, tuple[str, bool]]:
        """Returns the model of each namespace, and whether its pages are outdated."""
        if not self._has_table("models_v1"):
            return {}
        query = "SELECT name, coalesce(model, ''), is_outdated FROM namespaces_v1 LEFT JOIN models_v1 USING (name)"
        return {namespace: (model, bool(outdated)) for namespace, model, outdated in self._db.execute(query)}

    def mark_outdated(self, numerics: str) -> None:
        """Lowers the scores of the pages that earlier versions of these numerics computed, below all others."""
        self._migrate()
        rows = self._db.execute("SELECT name, numerics FROM namespaces_v1 WHERE NOT is_outdated").fetchall()
        for namespace, saved in rows:
            if is_outdated(saved, numerics):
                self._db.execute("UPDATE namespaces_v1 SET is_outdated = TRUE WHERE name = ?", (namespace,))
                self._set_outdated(namespace, True)

    def advance_clock(self, time_s: float, half_lives: float = 0) -> float:
        """Advances the clock by the time that has passed and by `half_lives` more. It never runs backwards."""
        clock, last_s = self._db.execute("SELECT clock, coalesce(time_s, ?) FROM totals", (time_s,)).fetchone()
        clock += max(0, time_s - last_s) / HALF_LIFE_S + half_lives
        self._db.execute("UPDATE totals SET clock = ?, time_s = ?", (clock, time_s))
        return float(clock)

    def close(self) -> None:
        self._db.close()

    def _migrate(self) -> None:
        """Adds the tables that the index lacks. Only writers call this, so a full disk can be read."""
        if not self._has_table("namespaces_v1"):
            for statement in _NAMESPACES_SCHEMA:
                self._db.execute(statement)
            roots = "SELECT DISTINCT parent, ?, FALSE FROM pages WHERE depth = 0"
            self._db.execute(f"INSERT INTO namespaces_v1 {roots}", (UNRECORDED,))
        if not self._has_table("models_v1"):
            for statement in _MODELS_SCHEMA:
                self._db.execute(statement)

    def _has_table(self, name: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone())

    def _set_outdated(self, namespace: bytes, penalised: bool) -> None:
        """Gives the namespace's pages the penalty, or takes it back. A page that has been hit has lost it already."""
        update = f"{_SUBTREE} UPDATE pages SET heat = heat + ? WHERE name IN tree AND (heat < ?) != ?"
        change = -_OUTDATED_PENALTY if penalised else _OUTDATED_PENALTY
        self._db.execute(update, (namespace, change, -_OUTDATED_PENALTY / 2, penalised))

    def _select(self, clause: str, *values: object) -> list[PageEntry]:
        return list(map(PageEntry._make, self._db.execute(f"SELECT * FROM pages {clause}", values)))
