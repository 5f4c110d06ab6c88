"""Brings a prompt's pages and checkpoint from another replica, the disk tier or a slot file, and begins its request."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmslot.cache.checkpoints.keys import CheckpointKey, parents_along
from warmslot.cache.disk.slot_files import SlotFile
from warmslot.cache.disk.store import DiskStore, StoredPrefix
from warmslot.cache.hashes import TOKEN_BYTES, PageKey, chain
from warmslot.cache.messages import Origin
from warmslot.engine.commands import DeviceCommands, Loaded
from warmslot.engine.leases import Lease
from warmslot.engine.messages import RequestFailure
from warmslot.errors import InvalidRequestError
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.scheduler.messages import QueuedRequest
from warmslot.slot.calls import Call, KvCacheInfo, Procedure, TransferWorker, call
from warmslot.slot.saving import record_hit

logger = logging.getLogger("warmslot.slot")

MIN_RESTORED_TOKENS = 32
"""Fewer are computed sooner than they are fetched."""

BATCHES, MIN_BATCH_BYTES = 8, 6 << 20
"""A short restore uses the start of its buffer again and again: fresh memory costs more than a call to the device."""

REPLICA_PATIENCE_S = 0.5
"""How long a source replica that is still computing the prefix may get no further."""

Reader = Callable[[PageKey, memoryview], int | None]


@dataclass
class Restore:
    """A restore only saves time. Whatever it does not bring, the request computes."""

    worker: TransferWorker
    cache_info: KvCacheInfo
    lease: Lease
    queued: QueuedRequest
    is_wanted: Callable[[], bool]

    def from_caches(self, source_replica: object, saves: TransferWorker) -> Procedure:
        is_over = False
        try:
            is_over = source_replica is not None and self.is_wanted() and (yield from self._borrow(source_replica))
        except Exception as error:
            logger.warning("cannot move KV from another replica, so it is computed: %s", type(error).__name__)
        try:
            is_over = is_over or (
                self.worker.store is not None and self.is_wanted() and (yield from self._fetch(saves))
            )
        except Exception as error:
            logger.warning("cannot restore from the disk cache, so prompts are computed: %r", error)
        if not is_over:
            yield from self._begin()

    def from_file(self, path: Path) -> Procedure:
        try:
            file = SlotFile(path)
            if file.identity == self.cache_info.identity:
                blobs = file.blobs()

                def read(_: PageKey, into: memoryview) -> int | None:
                    return _copied(next(blobs, b""), into)

                keys = list(chain(self._root, file.tokens[: file.blob_tokens * TOKEN_BYTES]))
                yield from self._load(keys, read, "file")
                parents, buffer = parents_along(self._root, file.tokens), self.worker.buffer
                for position, blob in file.checkpoints():
                    buffer[: len(blob)] = blob
                    yield self._load_checkpoint(CheckpointKey.within(parents, file.tokens, position), len(blob), "file")
        except InvalidRequestError as error:
            yield call(DeviceCommands.report, RequestFailure(self.queued.id, str(error), is_invalid=True))
            return
        except Exception as error:
            logger.warning("cannot load a slot file's pages, so its tokens are computed: %r", error)
        yield from self._begin()

    @property
    def _root(self) -> bytes:
        return self.cache_info.identity.root(self.queued.request.tenant)

    def _begin(self) -> Procedure:
        if self.is_wanted():
            yield call(DeviceCommands.begin, self.lease, self.queued)

    def _first_missing_page(self, tokens: int) -> Generator[Call | None, Any, int | None]:
        """None if the request has ended, or has begun since memory has nearly so many."""
        wanted_tokens = tokens - MIN_RESTORED_TOKENS + 1
        while (
            first_page := (yield call(DeviceCommands.begin_if_warm, self.lease, self.queued, wanted_tokens))
        ) == "wait":
            yield None
        return None if first_page == "over" else first_page

    def _borrow(self, source_replica: object) -> Generator[Call | None, Any, bool]:
        """True if the request has begun or ended meanwhile."""
        if (tokens := (yield from self._await_source_replica(source_replica))) < MIN_RESTORED_TOKENS:
            return False
        if (first_page := (yield from self._first_missing_page(tokens))) is None:
            return True
        packed, started_at = self.queued.prompt[: tokens * TOKEN_BYTES], time.perf_counter()
        keys = list(chain(self._root, packed))[first_page : tokens // PAGE_TOKENS]
        unasked, blobs = deque(key.hash for key in keys), deque[bytes]()

        def read(_: PageKey, into: memoryview) -> int | None:
            if not blobs:
                count = min(len(unasked), self.cache_info.batch_pages(self.worker.buffer))
                blobs.extend(
                    self.worker.ask(
                        call(
                            DeviceCommands.lend_pages,
                            [unasked.popleft() for _ in range(count)],
                            source_replica=source_replica,
                        )
                    )
                )
                if len(blobs) < count:
                    unasked.clear()
            return _copied(blobs.popleft() if blobs else b"", into)

        loaded = yield from self._load(keys, read, "replica")
        if self.cache_info.state_bytes and loaded.pages == len(keys) and self.is_wanted():
            parts = yield call(
                DeviceCommands.lend_checkpoint, self.queued.request.tenant, packed, source_replica=source_replica
            )
            if size := _copied(b"".join(parts), self.worker.buffer):
                yield self._load_checkpoint(
                    CheckpointKey.within(parents_along(self._root, packed), packed, tokens), size, "replica"
                )
        milliseconds = (time.perf_counter() - started_at) * 1000
        logger.debug("job %d: %d pages from another replica in %.0f ms", self.queued.id, loaded.pages, milliseconds)
        return False

    def _await_source_replica(self, source_replica: object) -> Generator[Call | None, Any, int]:
        """Answers from how many tokens the request could resume there."""
        plan, most_cached, deadline = self.queued.source_replica, -1, 0.0
        question = call(
            DeviceCommands.lendable,
            self.queued.request.tenant,
            self.queued.prompt[:-TOKEN_BYTES],
            source_replica=source_replica,
        )
        assert plan
        while True:
            cached_tokens, tokens = yield question
            if cached_tokens > most_cached:
                most_cached, deadline = cached_tokens, time.monotonic() + REPLICA_PATIENCE_S
            is_nearly_all = tokens >= plan.tokens - PAGE_TOKENS
            if is_nearly_all or not plan.is_computing or time.monotonic() > deadline or not self.is_wanted():
                return tokens
            yield None

    def _fetch(self, saves: TransferWorker) -> Generator[Call | None, Any, bool]:
        """True if the request has begun or ended meanwhile."""
        store, started_at = self.worker.store, time.perf_counter()
        assert store is not None
        found = store.find(self._root, self.queued.prompt)
        places = store.checkpoints(self._root, self.queued.prompt[:-TOKEN_BYTES]) if self.cache_info.state_bytes else []
        if self.cache_info.state_bytes:
            tokens = places[-1].position if places else 0
            found = StoredPrefix(found.keys[: tokens // PAGE_TOKENS], tokens)
        if found.tokens < MIN_RESTORED_TOKENS:
            return False
        if (first_page := (yield from self._first_missing_page(found.tokens))) is not None:
            keys = found.keys[first_page:]
            loaded = yield from self._load(keys, store.read, "disk")
            if loaded.is_next_unusable:
                logger.warning("an entry of the disk cache was unusable, and is discarded")
                store.discard(keys[loaded.pages])
            yield from self._fetch_checkpoint(store, places, first_page + loaded.pages)
            milliseconds = (time.perf_counter() - started_at) * 1000
            logger.debug("job %d: %d pages from the disk in %.0f ms", self.queued.id, loaded.pages, milliseconds)
        saves.run(record_hit(saves, [*found.keys, places[-1].key] if places else _whole_pages(found)))
        return first_page is None

    def _fetch_checkpoint(
        self, store: DiskStore, places: list[CheckpointKey], pages: int
    ) -> Generator[Call, Any, None]:
        """The last that is sound and follows the pages in memory, unless memory has a later one."""
        for place in reversed([place for place in places if place.position // PAGE_TOKENS <= pages]):
            found = (
                0
                if place is places[-1]
                else (yield call(DeviceCommands.find, self.queued.request.tenant, self.queued.prompt))
            )
            if found >= place.position or not self.is_wanted():
                return
            if (size := store.read(place.key, self.worker.buffer)) is not None:
                if not (yield self._load_checkpoint(place, size, "disk")).is_next_unusable:
                    return
                logger.warning("a checkpoint of the disk cache was unusable, and is discarded")
                store.discard(place.key)

    def _load_checkpoint(self, place: CheckpointKey, size: int, origin: Origin) -> Call:
        """From the start of the buffer."""
        blob, rows_bytes = self.worker.buffer[:size], place.position % PAGE_TOKENS * self.cache_info.token_bytes
        blobs = [blob[:rows_bytes], blob[rows_bytes:]]
        return call(DeviceCommands.load_checkpoint, self.lease, self.queued.request.tenant, place, origin, blobs)

    def _load(self, keys: Sequence[PageKey], read: Reader, origin: Origin) -> Generator[Call, Any, Loaded]:
        page_bytes, tenant = self.cache_info.page_bytes, self.queued.request.tenant
        batch_bytes = max(MIN_BATCH_BYTES, page_bytes, len(keys) * page_bytes // BATCHES)
        batch_pages = min(batch_bytes // page_bytes, self.cache_info.batch_pages(self.worker.buffer))
        for start in range(0, len(keys), batch_pages):
            batch, loaded = keys[start : start + batch_pages], Loaded(0)
            if blobs := self._read(batch, read):
                loaded = yield call(DeviceCommands.load, self.lease, tenant, batch[: len(blobs)], origin, blobs)
            if loaded.pages < len(batch):
                return loaded._replace(pages=start + loaded.pages)
        return Loaded(len(keys))

    def _read(self, keys: Sequence[PageKey], read: Reader) -> list[memoryview]:
        blobs, rest = [], self.worker.buffer
        for key in keys:
            if not self.is_wanted():
                return []
            if (size := read(key, rest[: self.cache_info.page_bytes])) is None:
                break
            blobs.append(rest[:size])
            rest = rest[size:]
        return blobs


def _copied(blob: bytes | memoryview, into: memoryview) -> int | None:
    into[: len(blob)] = blob
    return len(blob) or None


def _whole_pages(found: StoredPrefix) -> list[PageKey]:
    """Chats that part within a page share its first tokens, which is no hit for that page."""
    is_last_whole = found.tokens == (len(found.keys) - 1) * PAGE_TOKENS + len(found.keys[-1].tokens) // TOKEN_BYTES
    return found.keys if is_last_whole else found.keys[:-1]
