"""Brings a prompt's pages and checkpoint from another replica, the disk tier or a slot file, and begins its job."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmslot.cache.checkpoints.keys import Place, parents_along
from warmslot.cache.disk.slot_files import SlotFile
from warmslot.cache.disk.store import DiskStore, Found
from warmslot.cache.hashes import TOKEN_BYTES, PageKey, chain
from warmslot.cache.messages import Origin
from warmslot.engine.commands import Desk, Loaded
from warmslot.engine.leases import Lease
from warmslot.errors import InvalidRequestError
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.scheduler.messages import Loss, Ticket
from warmslot.slot.calls import CacheFacts, Call, Lane, Procedure, call
from warmslot.slot.saving import record_hit

logger = logging.getLogger("warmslot.slot")

MIN_RESTORED_TOKENS = 32
"""Fewer are computed sooner than they are fetched."""

BATCHES, MIN_BATCH_BYTES = 8, 6 << 20
"""A short restore uses the start of its buffer again and again: fresh memory costs more than a call to the device."""

DONOR_PATIENCE_S = 0.5
"""How long a donor that is still computing the prefix may get no further."""

Reader = Callable[[PageKey, memoryview], int | None]


@dataclass
class Restore:
    """A restore only saves time. Whatever it does not bring, the job computes."""

    lane: Lane
    facts: CacheFacts
    lease: Lease
    ticket: Ticket
    is_wanted: Callable[[], bool]

    def from_caches(self, donor: object, saves: Lane) -> Procedure:
        is_over = False
        try:
            is_over = donor is not None and self.is_wanted() and (yield from self._borrow(donor))
        except Exception as error:
            logger.warning("cannot move KV from another replica, so it is computed: %s", type(error).__name__)
        try:
            is_over = is_over or (self.lane.store is not None and self.is_wanted() and (yield from self._fetch(saves)))
        except Exception as error:
            logger.warning("cannot restore from the disk cache, so prompts are computed: %r", error)
        if not is_over:
            yield from self._begin()

    def from_file(self, path: Path) -> Procedure:
        try:
            file = SlotFile(path)
            if file.identity == self.facts.identity:
                images = file.images()

                def read(_: PageKey, into: memoryview) -> int | None:
                    return _copied(next(images, b""), into)

                keys = list(chain(self._root, file.tokens[: file.image_tokens * TOKEN_BYTES]))
                yield from self._load(keys, read, "file")
                parents, buffer = parents_along(self._root, file.tokens), self.lane.buffer
                for position, image in file.checkpoints():
                    buffer[: len(image)] = image
                    yield self._load_checkpoint(Place.within(parents, file.tokens, position), len(image), "file")
        except InvalidRequestError as error:
            yield call(Desk.report, Loss(self.ticket.id, str(error), is_invalid=True))
            return
        except Exception as error:
            logger.warning("cannot load a slot file's pages, so its tokens are computed: %r", error)
        yield from self._begin()

    @property
    def _root(self) -> bytes:
        return self.facts.identity.root(self.ticket.job.tenant)

    def _begin(self) -> Procedure:
        if self.is_wanted():
            yield call(Desk.begin, self.lease, self.ticket)

    def _first_missing_page(self, tokens: int) -> Generator[Call | None, Any, int | None]:
        """None if the job has ended, or has begun since memory has nearly so many."""
        wanted_tokens = tokens - MIN_RESTORED_TOKENS + 1
        while (first_page := (yield call(Desk.begin_if_warm, self.lease, self.ticket, wanted_tokens))) == "wait":
            yield None
        return None if first_page == "over" else first_page

    def _borrow(self, donor: object) -> Generator[Call | None, Any, bool]:
        """True if the job has begun or ended meanwhile."""
        if (tokens := (yield from self._await_donor(donor))) < MIN_RESTORED_TOKENS:
            return False
        if (first_page := (yield from self._first_missing_page(tokens))) is None:
            return True
        packed, started_at = self.ticket.prompt[: tokens * TOKEN_BYTES], time.perf_counter()
        keys = list(chain(self._root, packed))[first_page : tokens // PAGE_TOKENS]
        unasked, images = deque(key.name for key in keys), deque[bytes]()

        def read(_: PageKey, into: memoryview) -> int | None:
            if not images:
                count = min(len(unasked), self.facts.batch_pages(self.lane.buffer))
                images.extend(
                    self.lane.ask(call(Desk.lend_pages, [unasked.popleft() for _ in range(count)], donor=donor))
                )
                if len(images) < count:
                    unasked.clear()
            return _copied(images.popleft() if images else b"", into)

        loaded = yield from self._load(keys, read, "replica")
        if self.facts.state_bytes and loaded.pages == len(keys) and self.is_wanted():
            parts = yield call(Desk.lend_checkpoint, self.ticket.job.tenant, packed, donor=donor)
            if size := _copied(b"".join(parts), self.lane.buffer):
                yield self._load_checkpoint(
                    Place.within(parents_along(self._root, packed), packed, tokens), size, "replica"
                )
        milliseconds = (time.perf_counter() - started_at) * 1000
        logger.debug("job %d: %d pages from another replica in %.0f ms", self.ticket.id, loaded.pages, milliseconds)
        return False

    def _await_donor(self, donor: object) -> Generator[Call | None, Any, int]:
        """Answers from how many tokens the job could resume there."""
        plan, most_cached, deadline = self.ticket.donor, -1, 0.0
        question = call(Desk.lendable, self.ticket.job.tenant, self.ticket.prompt[:-TOKEN_BYTES], donor=donor)
        assert plan
        while True:
            cached_tokens, tokens = yield question
            if cached_tokens > most_cached:
                most_cached, deadline = cached_tokens, time.monotonic() + DONOR_PATIENCE_S
            is_nearly_all = tokens >= plan.tokens - PAGE_TOKENS
            if is_nearly_all or not plan.is_computing or time.monotonic() > deadline or not self.is_wanted():
                return tokens
            yield None

    def _fetch(self, saves: Lane) -> Generator[Call | None, Any, bool]:
        """True if the job has begun or ended meanwhile."""
        store, started_at = self.lane.store, time.perf_counter()
        assert store is not None
        found = store.find(self._root, self.ticket.prompt)
        places = store.checkpoints(self._root, self.ticket.prompt[:-TOKEN_BYTES]) if self.facts.state_bytes else []
        if self.facts.state_bytes:
            tokens = places[-1].position if places else 0
            found = Found(found.keys[: tokens // PAGE_TOKENS], tokens)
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
            logger.debug("job %d: %d pages from the disk in %.0f ms", self.ticket.id, loaded.pages, milliseconds)
        saves.run(record_hit(saves, [*found.keys, places[-1].key] if places else _whole_pages(found)))
        return first_page is None

    def _fetch_checkpoint(self, store: DiskStore, places: list[Place], pages: int) -> Generator[Call, Any, None]:
        """The last that is sound and follows the pages in memory, unless memory has a later one."""
        for place in reversed([place for place in places if place.position // PAGE_TOKENS <= pages]):
            found = 0 if place is places[-1] else (yield call(Desk.find, self.ticket.job.tenant, self.ticket.prompt))
            if found >= place.position or not self.is_wanted():
                return
            if (size := store.read(place.key, self.lane.buffer)) is not None:
                if not (yield self._load_checkpoint(place, size, "disk")).is_next_unusable:
                    return
                logger.warning("a checkpoint of the disk cache was unusable, and is discarded")
                store.discard(place.key)

    def _load_checkpoint(self, place: Place, size: int, origin: Origin) -> Call:
        """From the start of the buffer."""
        image, rows_bytes = self.lane.buffer[:size], place.position % PAGE_TOKENS * self.facts.token_bytes
        images = [image[:rows_bytes], image[rows_bytes:]]
        return call(Desk.load_checkpoint, self.lease, self.ticket.job.tenant, place, origin, images)

    def _load(self, keys: Sequence[PageKey], read: Reader, origin: Origin) -> Generator[Call, Any, Loaded]:
        page_bytes, tenant = self.facts.page_bytes, self.ticket.job.tenant
        batch_bytes = max(MIN_BATCH_BYTES, page_bytes, len(keys) * page_bytes // BATCHES)
        batch_pages = min(batch_bytes // page_bytes, self.facts.batch_pages(self.lane.buffer))
        for start in range(0, len(keys), batch_pages):
            batch, loaded = keys[start : start + batch_pages], Loaded(0)
            if images := self._read(batch, read):
                loaded = yield call(Desk.load, self.lease, tenant, batch[: len(images)], origin, images)
            if loaded.pages < len(batch):
                return loaded._replace(pages=start + loaded.pages)
        return Loaded(len(keys))

    def _read(self, keys: Sequence[PageKey], read: Reader) -> list[memoryview]:
        images, rest = [], self.lane.buffer
        for key in keys:
            if not self.is_wanted():
                return []
            if (size := read(key, rest[: self.facts.page_bytes])) is None:
                break
            images.append(rest[:size])
            rest = rest[size:]
        return images


def _copied(image: bytes | memoryview, into: memoryview) -> int | None:
    into[: len(image)] = image
    return len(image) or None


def _whole_pages(found: Found) -> list[PageKey]:
    """Chats that part within a page share its first tokens, which is no hit for that page."""
    is_last_whole = found.tokens == (len(found.keys) - 1) * PAGE_TOKENS + len(found.keys[-1].tokens) // TOKEN_BYTES
    return found.keys if is_last_whole else found.keys[:-1]
