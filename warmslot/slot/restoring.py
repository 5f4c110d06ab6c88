"""Carries out the slow parts of a reuse plan: restores KV, searches for runs to shift, and begins the request."""

import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from warmslot.cache.checkpoints.keys import CheckpointKey, parents_along
from warmslot.cache.disk.slot_files import SlotFile
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import TOKEN_BYTES, PageKey, chain
from warmslot.cache.messages import Origin
from warmslot.engine.commands import Begin, Command, DeviceCommands, Loaded, NeedsPages, StaleSearch
from warmslot.engine.messages import Lease, RequestFailure
from warmslot.engine.prompt_clock import PromptClock
from warmslot.engine.start import SequenceStart
from warmslot.errors import InvalidRequestError
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import TimePart
from warmslot.scheduler.plan import MIN_RESTORED_TOKENS, FromReplica, ReusePlan
from warmslot.slot.saving import record_hit
from warmslot.slot.transfers import KvCacheInfo, Load, Sleep, SourceReplica, TransferWorker

logger = logging.getLogger("warmslot.slot")

BATCHES, MIN_BATCH_BYTES = 8, 6 << 20
"""A short restore uses the start of its buffer again and again: fresh memory costs more than a call to the device."""

REPLICA_PATIENCE_S = 0.5
"""How long a source replica that is still computing the prefix may get no further."""

Answer = TypeVar("Answer")
Reader = Callable[[PageKey, memoryview], int | None]
"""Reads a page into a buffer, and returns its size, or None if it has no such page."""


@dataclass
class Restore:
    """A restore only saves time. Whatever it does not bring, the request computes."""

    worker: TransferWorker
    cache_info: KvCacheInfo
    lease: Lease
    start: SequenceStart
    plan: ReusePlan
    region_tokens: bytes | None  # the tokens to search for runs to shift; None unless the plan is to shift
    is_wanted: Callable[[], bool]

    def __post_init__(self) -> None:
        self._has_begun, self._restored_tokens = False, 0
        self._clock = PromptClock(time.perf_counter(), "restoring")
        self._with_shifts = lru_cache(1)(self.start.with_shifts)  # a request that must wait tries to begin many times

    async def run(self, source: SourceReplica | None, saves: TransferWorker) -> None:
        try:
            if source and isinstance(self.plan.restore, FromReplica) and self.is_wanted():
                await self._from_replica(source, self.plan.restore)
        except Exception as error:
            logger.warning("cannot move KV from another replica, so it is computed: %s", type(error).__name__)
        try:
            if self.worker.store and self.start.request.cache_prompt and not self._has_begun and self.is_wanted():
                await self._from_disk(self.worker.store, saves)
        except Exception as error:
            logger.warning("cannot restore from the disk cache, so prompts are computed: %r", error)
        await self._try_begin(0)

    async def from_file(self, path: Path) -> None:
        namespace, buffer = self.start.prompt.namespace, self.worker.buffer
        try:
            if (file := SlotFile(path)).identity == self.cache_info.identity.under(self.start.prompt.adapters):
                keys, blobs = list(chain(namespace, file.tokens[: file.blob_tokens * TOKEN_BYTES])), file.blobs()
                await self._load_pages(keys, lambda _, into: _copied(next(blobs, b""), into), "file")
                parents = parents_along(namespace, file.tokens)
                for position, blob in file.checkpoints():
                    buffer[: len(blob)] = blob
                    await self._load_checkpoint(CheckpointKey.within(parents, file.tokens, position), len(blob), "file")
        except InvalidRequestError as error:
            await Command(DeviceCommands.report, RequestFailure(self.start.request.id, str(error), is_invalid=True))
            return
        except Exception as error:
            logger.warning("cannot load a slot file's pages, so its tokens are computed: %r", error)
        await self._try_begin(0)

    async def _try_begin(self, tokens: int) -> NeedsPages | None:
        """Begins the request if memory has nearly that many of its tokens. Returns None once it has begun or ended."""
        min_tokens = tokens - MIN_RESTORED_TOKENS + 1
        cached_tokens = max(self.plan.cached_tokens, self._restored_tokens, min_tokens)
        while not self._has_begun and self.is_wanted():
            held = self.region_tokens
            start = self.start if held is None else self._with_shifts(held, cached_tokens)
            start = start._replace(time_parts_ms=self._clock.read(time.perf_counter()))
            answer = await self._waited(Begin(self.lease, start, min_tokens), "others")
            if isinstance(answer, NeedsPages):
                return answer
            if isinstance(answer, StaleSearch):
                self.region_tokens, cached_tokens = answer
            self._has_begun = answer is None
        return None

    async def _waited(self, step: Awaitable[Answer], part: TimePart) -> Answer:
        """Counts the time of a step that restores nothing."""
        started_at = time.perf_counter()
        answer = await step
        self._clock.move(time.perf_counter() - started_at, part)
        return answer

    async def _first_page_to_load(self, tokens: int) -> int | None:
        """Waits until the device can take that many tokens. Returns None if the request begins or ends instead."""
        while (answer := await self._try_begin(tokens)) is not None and answer.first_page is None:
            await self._waited(Sleep(), "preemption")
        return None if answer is None else answer.first_page

    async def _from_replica(self, source: SourceReplica, plan: FromReplica) -> None:
        tokens = await self._await_source(source, plan)
        if tokens < MIN_RESTORED_TOKENS or (first_page := await self._first_page_to_load(tokens)) is None:
            return
        prompt, started_at = self.start.prompt.first(tokens), time.perf_counter()
        keys = prompt.page_keys(first_page)
        unasked, blobs = deque(key.hash for key in keys), deque[bytes]()

        def read(_: PageKey, into: memoryview) -> int | None:
            if not blobs:
                count = min(len(unasked), self.cache_info.batch_pages(self.worker.buffer))
                batch = [unasked.popleft() for _ in range(count)]
                blobs.extend(source.ask(Command(DeviceCommands.export_cached_pages, batch)))
                if len(blobs) < count:
                    unasked.clear()
            return _copied(blobs.popleft() if blobs else b"", into)

        loaded = await self._load_pages(keys, read, "replica")
        if self.cache_info.state_bytes and loaded.pages == len(keys) and self.is_wanted():
            key = CheckpointKey.within([prompt.namespace, *prompt.page_hashes()], prompt.packed, tokens)
            parts = source.ask(Command(DeviceCommands.export_cached_checkpoint, key))
            if size := _copied(b"".join(parts), self.worker.buffer):
                await self._load_checkpoint(key, size, "replica")
        self._note_restored(first_page, loaded, "another replica", started_at)

    async def _await_source(self, source: SourceReplica, plan: FromReplica) -> int:
        """Waits while the source replica computes the prefix. Returns how many tokens can be restored from there."""
        most_cached, deadline = -1, 0.0
        while True:
            cached_tokens, tokens = source.ask(self._reach())
            tokens -= 0 if self.cache_info.state_bytes else tokens % PAGE_TOKENS  # only full pages are exported
            if cached_tokens > most_cached:
                most_cached, deadline = cached_tokens, time.monotonic() + REPLICA_PATIENCE_S
            is_nearly_all = tokens >= plan.tokens - PAGE_TOKENS
            if is_nearly_all or not plan.is_computing or time.monotonic() > deadline or not self.is_wanted():
                return tokens
            await self._waited(Sleep(), "others")

    async def _from_disk(self, store: DiskStore, saves: TransferWorker) -> None:
        """If the plan expects nearly all of the prompt in memory, the request tries to begin before the disk is read.

        The lookup follows in any case, so that the disk learns of a hit that memory has served.
        """
        prompt, started_at = self.start.prompt, time.perf_counter()
        if self.plan.restore is None:
            await self._try_begin(len(prompt))
        keys, tokens = store.find(prompt.namespace, prompt.packed)
        checkpoints: list[CheckpointKey] = []
        if self.cache_info.state_bytes:
            checkpoints = store.checkpoints(prompt.namespace, prompt.packed[:-TOKEN_BYTES])
            tokens = checkpoints[-1].position if checkpoints else 0
            keys = keys[: tokens // PAGE_TOKENS]
        if tokens < MIN_RESTORED_TOKENS:
            return
        if (first_page := await self._first_page_to_load(tokens)) is not None:
            loaded = await self._load_pages(keys[first_page:], store.read, "disk")
            if loaded.is_next_unusable:
                logger.warning("an entry of the disk cache was unusable, and is discarded")
                store.discard(keys[first_page + loaded.pages])
            await self._checkpoint_from_disk(store, checkpoints, first_page + loaded.pages)
            self._note_restored(first_page, loaded, "the disk", started_at)
        saves.run(record_hit(saves, [*keys, checkpoints[-1].key] if checkpoints else _whole_pages(keys, tokens)))

    async def _checkpoint_from_disk(self, store: DiskStore, keys: list[CheckpointKey], pages: int) -> None:
        """Loads the last checkpoint that is sound and follows the pages in memory, unless memory has a later one."""
        for key in reversed([key for key in keys if key.position // PAGE_TOKENS <= pages]):
            in_memory = 0 if key is keys[-1] else (await self._reach())[1]
            if in_memory >= key.position or not self.is_wanted():
                return
            if (size := store.read(key.key, self.worker.buffer)) is not None:
                if not (await self._load_checkpoint(key, size, "disk")).is_next_unusable:
                    return
                logger.warning("a checkpoint of the disk cache was unusable, and is discarded")
                store.discard(key.key)

    def _reach(self) -> Command[tuple[int, int]]:
        prompt = self.start.prompt
        return Command(DeviceCommands.reach, prompt.namespace, prompt.packed[:-TOKEN_BYTES])

    def _load_checkpoint(self, key: CheckpointKey, size: int, origin: Origin) -> Load:
        """Returns the command that loads a checkpoint from the start of the buffer."""
        blob, rows_bytes = self.worker.buffer[:size], key.position % PAGE_TOKENS * self.cache_info.token_bytes
        blobs = [blob[:rows_bytes], blob[rows_bytes:]]
        return Load(DeviceCommands.load_checkpoint, blobs, self.lease, self.start.prompt.namespace, key, origin)

    async def _load_pages(self, keys: Sequence[PageKey], read: Reader, origin: Origin) -> Loaded:
        page_bytes, namespace = self.cache_info.page_bytes, self.start.prompt.namespace
        batch_bytes = max(MIN_BATCH_BYTES, page_bytes, len(keys) * page_bytes // BATCHES)
        batch_pages = min(batch_bytes // page_bytes, self.cache_info.batch_pages(self.worker.buffer))
        for start in range(0, len(keys), batch_pages):
            batch, loaded = keys[start : start + batch_pages], Loaded(0)
            if blobs := self._read(batch, read):
                found = batch[: len(blobs)]
                loaded = await Load(DeviceCommands.load_pages, blobs, self.lease, namespace, found, origin)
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

    def _note_restored(self, first_page: int, loaded: Loaded, source: str, started_at: float) -> None:
        self._restored_tokens = max(0, first_page + loaded.pages - 1) * PAGE_TOKENS  # the last page may match in part
        ms = (time.perf_counter() - started_at) * 1000
        logger.debug("request %d: %d pages from %s in %.0f ms", self.start.request.id, loaded.pages, source, ms)


def _copied(blob: bytes | memoryview, into: memoryview) -> int | None:
    into[: len(blob)] = blob
    return len(blob) or None


def _whole_pages(keys: list[PageKey], tokens: int) -> list[PageKey]:
    """Leaves out a last page that matches only in part. Chats that part within a page are no hit for that page."""
    return keys if tokens == (len(keys) - 1) * PAGE_TOKENS + len(keys[-1].tokens) // TOKEN_BYTES else keys[:-1]
