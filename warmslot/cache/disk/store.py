"""The disk tier: a tree of pages in a folder that many processes share. Slot actors import this, so it stays light."""

import errno
import logging
import math
import os
import shutil
import sqlite3
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from warmslot.cache.checkpoints.keys import CheckpointKey, parents_along, worths
from warmslot.cache.disk.file_format import (
    DamagedError,
    PageHeader,
    UnknownVersionError,
    checksum,
    create_private_file,
    read_page,
)
from warmslot.cache.disk.folder import CacheFolder, is_index_damage
from warmslot.cache.disk.index import BASE_BYTES, PageEntry, PageIndex, new_entry
from warmslot.cache.hashes import FULL_PAGE, PageKey, chain, shared_tokens
from warmslot.errors import StartupError
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.logs import Throttle
from warmslot.settings import DiskSettings

logger = logging.getLogger("warmslot.disk")

T = TypeVar("T")

MAX_DEFAULT_BUDGET_BYTES = 64 << 30  # 150,000 tokens of a 70B model
NEWCOMER_SHARE = 0.75  # the share of the budget that a sequence may take even from pages with a higher score

# SQLite has no checksums, so a damaged index may also answer with values of the wrong type, or with no row.
_FAULTS = (OSError, sqlite3.Error, TypeError, AttributeError, UnicodeDecodeError, MemoryError)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # errors that say nothing about the file


class StoredPrefix(NamedTuple):
    """The longest prefix of a sequence that the disk holds."""

    keys: list[PageKey]
    tokens: int  # the last page may match only in part


def prepare_folder(settings: DiskSettings) -> int:
    """Creates the folder, repairs what a crash left, and evicts down to the budget. Returns the budget in bytes."""
    folder = CacheFolder(settings.folder, time.time)
    try:
        folder.make()
        if folder.path.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{folder.path.name} in it belongs to another user")
        folder.path.chmod(0o700)
        budget_bytes = _default_budget(folder) if settings.space_mb is None else settings.space_mb << 20
    except OSError as error:
        raise StartupError(f"cannot use --kv-disk-dir {settings.folder!r}: {error.strerror}") from error
    try:
        with_index(folder, lambda index: folder.repair(index, budget_bytes - BASE_BYTES))
    except _FAULTS as error:  # a full disk, for one, can still be read
        logger.warning("cannot check the disk cache in %s: %s", folder.path, error)
    finally:
        folder.close()
    return budget_bytes


def _default_budget(folder: CacheFolder) -> int:
    """Returns half the free space. The cache's own bytes count as free, or each restart would shrink the budget."""
    return min((shutil.disk_usage(folder.path).free + folder.held_bytes()) // 2, MAX_DEFAULT_BUDGET_BYTES)


def with_index(folder: CacheFolder, action: Callable[[PageIndex], T]) -> T:
    """Runs the action on the index. If the index proves corrupt, rebuilds it and runs the action again."""
    try:
        return action(folder.index())
    except _FAULTS as error:
        if not is_index_damage(error):
            raise
        logger.warning("rebuilding the disk cache's index: %s", error)
    folder.replace_index()
    return action(folder.index())


class DiskStore:
    """Stores pages and checkpoints. Calls block, come from one thread at a time, and never raise for a disk fault."""

    def __init__(
        self,
        folder: str | Path,
        budget_bytes: int,
        now_s: Callable[[], float] = time.time,
        *,
        numerics: str = "",
        model: str = "",
    ) -> None:
        """The runner's numerics and the model's name are recorded for each namespace that it writes or has a hit in."""
        self._folder = CacheFolder(folder, now_s)
        self._numerics, self._model = numerics, model
        self._room_bytes = budget_bytes - BASE_BYTES
        self._now_s = now_s
        self._throttle = Throttle()
        # The pages that saves in progress continue from. An evicted parent would otherwise look like a root.
        self._frontiers: deque[bytes] = deque(maxlen=256)

    def mark_outdated(self, own_root: bytes) -> None:
        """Has the pages of earlier versions of this store's numerics evicted first. A server calls it as it starts."""

        def mark(index: PageIndex) -> None:
            with index.large_cache(), index.transaction():
                index.claim(own_root, self._numerics, self._model)
                index.mark_outdated(self._numerics)

        self._attempt(mark, None)

    def find(self, root: bytes, packed: bytes) -> StoredPrefix:
        """Returns the longest stored prefix of the sequence, exact to the token."""
        keys = list(chain(root, packed))

        def search(index: PageIndex) -> StoredPrefix:
            with index.transaction(writes=False):
                full = bisect_left(range(len(packed) // FULL_PAGE), True, key=lambda i: not index.get(keys[i].hash))
                siblings = index.neighbours(keys[full]) if full < len(keys) else []
            best = max(siblings, key=lambda entry: shared_tokens(entry.tokens, keys[full].tokens), default=None)
            if best and (shared := shared_tokens(best.tokens, keys[full].tokens)):
                return StoredPrefix([*keys[:full], best.key], full * PAGE_TOKENS + shared)
            return StoredPrefix(keys[:full], full * PAGE_TOKENS)

        return self._attempt(search, StoredPrefix([], 0))

    def checkpoints(self, root: bytes, packed: bytes) -> list[CheckpointKey]:
        """Returns the sequence's stored checkpoints in order. The full pages before each are stored too."""
        parents = parents_along(root, packed)
        return self._attempt(lambda index: [entry.checkpoint for entry in index.checkpoints(parents, packed)], [])

    def used_bytes(self) -> int:
        return self._attempt(PageIndex.total_size, 0)

    def needs_checkpoint(self, checkpoint: CheckpointKey) -> bool:
        """Returns whether the checkpoint is not stored yet, although the full pages before it are."""

        def search(index: PageIndex) -> bool:
            entry = index.get(checkpoint.key.hash)
            has_pages = checkpoint.position < PAGE_TOKENS or index.get(checkpoint.key.parent)
            return bool(has_pages) and not (entry and self._has_file(entry))

        return self._attempt(search, False)

    def prune_checkpoints(self, root: bytes, packed: bytes, limit: int) -> None:
        """Scores a sequence's checkpoints anew and keeps the best `limit`. Hits stand in for branch points."""
        parents = parents_along(root, packed)

        def revalue(index: PageIndex) -> None:
            with self._folder.lock(), index.transaction():
                kept = index.checkpoints(parents, packed)
                while True:
                    values = worths([entry.checkpoint.position for entry in kept], [not i for i in range(len(kept))])
                    if len(kept) <= limit:
                        break
                    scores = [entry.heat + math.log2(value) for entry, value in zip(kept, values, strict=True)]
                    self._folder.remove(index, kept.pop(scores.index(min(scores[:-1] or scores))).hash)
                for entry, value in zip(kept, values, strict=True):
                    index.revalue(entry, value)

        self._attempt(revalue, None)

    def touch(self, keys: Sequence[PageKey]) -> None:
        """Records a hit on each of a sequence's first pages that is stored."""

        def record(index: PageIndex) -> None:
            with index.transaction():
                index.claim(keys[0].parent, self._numerics, self._model)
                hashes = [key.hash for key in keys[:-1]]
                if last := _covering(index, keys[-1]):
                    hashes.append(last.hash)
                index.hit(hashes, index.advance_clock(self._now_s()))

        if keys:
            self._attempt(record, None)

    def missing(self, keys: Sequence[PageKey]) -> list[int]:
        """Returns the indexes of the sequence's pages that a save has to write."""

        def search(index: PageIndex) -> list[int]:
            with index.transaction(writes=False):
                stored = [_covering(index, key) for key in keys]
            return [i for i, entry in enumerate(stored) if not (entry and self._has_file(entry))]

        indexes = self._attempt(search, list(range(len(keys))))
        absent = set(indexes)
        self._frontiers.extend(keys[i].parent for i in indexes if i and i - 1 not in absent)
        return indexes

    def write(self, key: PageKey, *blob: bytes | memoryview, follows_page: bool = False) -> bool:
        """Stores a page after its parent. False means stop: there is no room, the parent is gone or the disk failed."""
        blob_bytes, blob_checksum = sum(map(len, blob)), checksum(*blob)
        if follows_page:
            self._frontiers.append(key.parent)

        def store(index: PageIndex) -> bool:
            with self._folder.lock():
                self._folder.incoming_path.unlink(missing_ok=True)
                stored = _covering(index, key)
                if stored and self._has_file(stored):
                    return True
                if self._folder.is_of_other_version(key.hash):
                    return False
                with index.transaction():
                    if stored and stored.hash != key.hash:
                        self._remove_subtree(index, stored.hash)
                    entry = index.get(key.hash) or self._admit(index, key, blob_bytes)
                if entry:
                    self._write_file(index, PageHeader(key, entry.depth, blob_bytes, blob_checksum), blob)
                return entry is not None

        is_stored = self._attempt(store, False)
        self._frontiers.append(key.hash)
        return is_stored

    def read(self, key: PageKey, into: memoryview) -> int | None:
        """Reads a blob and returns its length, or None after discarding a missing or damaged page and its subtree."""
        path = self._folder.page_path(key.hash)
        try:
            return read_page(path, key.hash, into)
        except FileNotFoundError:
            self.discard(key, unless=path.exists)  # its writer may be about to rename it
        except (DamagedError, UnknownVersionError, OSError) as error:
            self._warn(f"cannot read {path.name}: {error!r}")
            if getattr(error, "errno", None) not in _SHORTAGES:
                self.discard(key)
        return None

    def discard(self, key: PageKey, unless: Callable[[], bool] = lambda: False) -> None:
        """Drops the page and its descendants. `unless` is asked under the lock."""

        def remove(index: PageIndex) -> None:
            with self._folder.lock(), index.transaction():
                if not unless():
                    self._remove_subtree(index, key.hash)

        self._attempt(remove, None)

    def forget(self, root: bytes, packed: bytes) -> None:
        """Drops the sequence's pages that no other continues from, and the checkpoints that lie in them."""
        keys = list(chain(root, packed))

        def remove(index: PageIndex) -> None:
            with self._folder.lock(), index.transaction():
                checkpoints = index.checkpoints(parents_along(root, packed), packed)
                for depth, key in reversed(list(enumerate(keys))):
                    while checkpoints and checkpoints[-1].depth > depth:
                        self._forget_checkpoint(index, checkpoints.pop())
                    # What was saved may end a little before the sequence does, inside this page.
                    for entry in index.neighbours(key):
                        if key.tokens.startswith(entry.tokens) and not entry.children:
                            self._folder.remove(index, entry.hash)
                for entry in checkpoints:
                    self._forget_checkpoint(index, entry)

        self._attempt(remove, None)

    def close(self) -> None:
        self._folder.close()

    def _admit(self, index: PageIndex, key: PageKey, blob_bytes: int) -> PageEntry | None:
        """Evicts to make room for the page and adds its row. Returns None if the page is not to be stored."""
        parent = index.get(key.parent)
        if not parent and key.parent in self._frontiers:
            return None
        entry = new_entry(key, parent.depth + 1 if parent else 0, blob_bytes, index.advance_clock(self._now_s()))
        sequence_bytes = entry.size + (parent.size * entry.depth if parent else 0)
        if sequence_bytes > self._room_bytes:
            return None
        superseded = [sibling for sibling in index.neighbours(key) if key.tokens.startswith(sibling.tokens)]
        needed_bytes = entry.size - sum(sibling.size for sibling in superseded)
        while index.total_size() + needed_bytes > self._room_bytes:
            leaf = index.cheapest_leaf(but=[key.parent, *(sibling.hash for sibling in superseded)])
            if not leaf or (leaf.score > entry.score and sequence_bytes > NEWCOMER_SHARE * self._room_bytes):
                return None
            self._folder.remove(index, leaf.hash)
        for sibling in superseded:
            self._folder.remove(index, sibling.hash)
            entry = entry._replace(heat=max(entry.heat, sibling.heat))
        index.add(entry)
        if not parent:
            index.claim(key.parent, self._numerics, self._model)
        # Writing a whole budget ages the rest by a half-life, so once-popular pages give way under any load.
        index.advance_clock(self._now_s(), entry.size / self._room_bytes)
        return entry

    def _write_file(self, index: PageIndex, header: PageHeader, blob: Sequence[bytes | memoryview]) -> None:
        incoming = self._folder.incoming_path
        try:
            with create_private_file(incoming) as file:
                file.writelines([header.encode(), *blob])
            incoming.replace(self._folder.page_path(header.key.hash))
        except OSError:
            incoming.unlink(missing_ok=True)
            with index.transaction():
                self._remove_subtree(index, header.key.hash)
            raise

    def _forget_checkpoint(self, index: PageIndex, entry: PageEntry) -> None:
        """Removes the checkpoint, unless a stored page still contains its position."""
        if not index.has_page(entry.parent, entry.checkpoint.tokens):
            self._folder.remove(index, entry.hash)

    def _remove_subtree(self, index: PageIndex, page_hash: bytes) -> None:
        for descendant in index.subtree(page_hash):
            self._folder.remove(index, descendant)

    def _has_file(self, entry: PageEntry) -> bool:
        return self._folder.page_path(entry.hash).exists()

    def _attempt(self, action: Callable[[PageIndex], T], otherwise: T) -> T:
        try:
            return with_index(self._folder, action)
        except _FAULTS as error:
            self._warn(str(error))
            return otherwise

    def _warn(self, message: str) -> None:
        if self._throttle.admits():
            logger.warning("disk cache in %s: %s", self._folder.path, message)


def _covering(index: PageIndex, key: PageKey) -> PageEntry | None:
    """Returns the entry of the page itself, or of a longer page that begins with it."""
    if len(key.tokens) == FULL_PAGE:
        return index.get(key.hash)
    return next((entry for entry in index.neighbours(key) if entry.tokens.startswith(key.tokens)), None)
