"""The device's side of the slots' calls. Like the engine, it belongs to one thread."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NamedTuple

from warmslot.cache.checkpoints.keys import CheckpointKey
from warmslot.cache.hashes import FULL_PAGE, PageKey
from warmslot.cache.messages import Origin, Save
from warmslot.engine.leases import Lease, StaleLeaseError
from warmslot.engine.messages import ActionResult, RequestFailure
from warmslot.errors import InvalidRequestError
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.scheduler.messages import QueuedRequest
from warmslot.scheduler.prefix_index import PageHashes

if TYPE_CHECKING:
    from warmslot.engine.engine import Engine
    from warmslot.kernels.interface import KvBlob

logger = logging.getLogger("warmslot.device")

MAX_WAITING_SAVES = 64


class Loaded(NamedTuple):
    pages: int
    is_next_unusable: bool = False


class DeviceCommands:
    """A command under a stale lease changes nothing, and raises nothing."""

    def __init__(self, engine: "Engine", report: Callable[[RequestFailure | ActionResult], None]) -> None:
        self._engine = engine
        self._report = report
        self._last_begun: dict[int, int] = {}  # request id by slot id
        self._newest: dict[int, Lease] = {}  # that has begun or ended, by slot id
        self._restoring: dict[Lease, PageHashes] = {}
        self._saves: dict[int, Save] = {}  # unfinished, by id, oldest first
        self._handed_out: set[int] = set()
        self._has_save_news = False

    @property
    def is_saving(self) -> bool:
        return bool(self._saves)

    def begin(self, lease: Lease, queued: QueuedRequest) -> None:
        self._pass(lease)
        try:
            self._engine.begin(lease, queued.unpack())
        except StaleLeaseError:
            return
        except Exception as error:
            self._fail([queued.id], error)
        self._last_begun[lease.slot_id] = queued.id

    def begin_if_warm(self, lease: Lease, queued: QueuedRequest, wanted_tokens: int) -> int | Literal["over", "wait"]:
        """With fewer tokens in memory, it answers the first page to load.

        Or "wait", while another slot restores the next page, or earlier requests leave the pool no room for the prompt.
        """
        if lease <= self._newest.get(lease.slot_id, ()):
            return "over"
        self._restoring.pop(lease, None)  # from another source
        found = self._engine.find(queued.request.tenant, queued.prompt)
        if found >= wanted_tokens:
            self.begin(lease, queued)
            return "over"
        page = found // PAGE_TOKENS
        if (name := queued.names[page]) and any(names[page] == name for names in self._restoring.values()):
            return "wait"
        first_page = self._engine.load_point(queued.id, queued.request.tenant, queued.prompt)
        if first_page is None:
            return "wait"
        self._restoring[lease] = queued.names.first(wanted_tokens // PAGE_TOKENS)
        return first_page

    def end(self, lease: Lease, keep_tokens: int) -> None:
        self._pass(lease)
        with suppress(StaleLeaseError):
            self._engine.end(lease, keep_tokens)

    def reap(self, slot_id: int, incarnation: int) -> int | None:
        """Answers with the last request that the dead actor began."""
        self._pass(Lease(slot_id, incarnation + 1, -1))
        self._collect_saves()
        for save in [save for save in self._saves.values() if save.slot_id == slot_id]:
            self.finish_save(save.id, False)
        self._engine.reap(slot_id, incarnation)
        return self._last_begun.pop(slot_id, None)

    def fail_all(self, error: Exception) -> None:
        """The front end ignores the news for a request whose last output it already has."""
        self._fail(list(self._last_begun.values()), error)

    def report_failures(self) -> None:
        for request_id, error in self._engine.take_failures():
            self._report(RequestFailure(request_id, str(error), isinstance(error, InvalidRequestError)))

    def report(self, news: RequestFailure | ActionResult) -> None:
        self._report(news)

    def load(
        self, lease: Lease, tenant: bytes, keys: Sequence[PageKey], origin: Origin, blobs: Sequence["KvBlob"]
    ) -> Loaded:
        """Page by page, to learn which one the engine refuses."""
        for page, (key, blob) in enumerate(zip(keys, blobs, strict=True)):
            try:
                if not self._engine.load(lease, tenant, [key], [blob], origin):
                    return Loaded(page)
            except StaleLeaseError:
                return Loaded(page)
            except ValueError:
                return Loaded(page, is_next_unusable=True)
        return Loaded(len(keys))

    def load_checkpoint(
        self, lease: Lease, tenant: bytes, place: CheckpointKey, origin: Origin, blobs: Sequence["KvBlob"]
    ) -> Loaded:
        """It counts as one page."""
        try:
            return Loaded(int(self._engine.load_checkpoint(lease, tenant, place, blobs, origin)))
        except StaleLeaseError:
            return Loaded(0)
        except ValueError:
            return Loaded(0, is_next_unusable=True)

    def find(self, tenant: bytes, packed: bytes) -> int:
        return self._engine.find(tenant, packed)

    def lendable(self, tenant: bytes, packed: bytes) -> tuple[int, int]:
        return self._engine.exporter.reach(tenant, packed)

    def lend_pages(self, names: Sequence[bytes]) -> list[bytes]:
        return self._engine.exporter.pages(names)

    def lend_checkpoint(self, tenant: bytes, packed: bytes) -> list[bytes]:
        return self._engine.exporter.checkpoint(tenant, packed)

    def take_saves(self) -> list[Save]:
        """Those to hand to their slots now: one for each slot, and of those that start alike, one at a time.

        So what two saves share is written once, and a backlog stays here, where it is bounded.
        """
        self._collect_saves()
        if not self._has_save_news:
            return []
        self._has_save_news = False
        due: list[Save] = []
        taken = {need for save_id in self._handed_out for need in _needs(self._saves[save_id])}
        for save in self._saves.values():
            if save.reason != "slot" and taken.isdisjoint(_needs(save)):
                due.append(save)
                taken.update(_needs(save))
        self._handed_out.update(save.id for save in due)
        return due

    def save_slot(self, lease: Lease, tenant: bytes, packed: bytes) -> Save | None:
        self._pass(lease)
        try:
            save = self._engine.save_slot(lease, tenant, packed)
        except StaleLeaseError:
            return None
        self._saves[save.id] = save
        return save

    def export(self, save_id: int, pages: Sequence[int]) -> list[bytes]:
        return self._engine.export(save_id, pages) if save_id in self._saves else []

    def export_checkpoint(self, save_id: int, position: int) -> list[bytes]:
        return self._engine.export_checkpoint(save_id, position) if save_id in self._saves else []

    def finish_save(self, save_id: int, is_stored: bool) -> bool:
        """False if the save had been called off."""
        if self._saves.pop(save_id, None) is None:
            return False
        self._handed_out.discard(save_id)
        self._has_save_news = True
        self._engine.finish_save(save_id, is_stored)
        return True

    def erase(self, lease: Lease, tenant: bytes, packed: bytes) -> None:
        """Calls off the saves that would bring the sequence back to the disk."""
        self._pass(lease)
        self._collect_saves()
        root = self._engine.identity.root(tenant)
        for save in list(self._saves.values()):
            if save.reason != "slot" and save.root == root and packed.startswith(save.tokens):
                self.finish_save(save.id, False)
        with suppress(StaleLeaseError):
            self._engine.erase(lease, tenant, packed)

    def _collect_saves(self) -> None:
        for save in self._engine.take_saves():
            self._saves[save.id] = save
            self._has_save_news = True
            if save.reason != "shutdown":
                droppable = (each.id for each in self._saves.values() if each.reason not in ("slot", "shutdown"))
                waiting = [save_id for save_id in droppable if save_id not in self._handed_out]
                if len(waiting) > MAX_WAITING_SAVES:
                    self.finish_save(waiting[0], False)

    def _pass(self, lease: Lease) -> None:
        """Nothing is restored any more under this lease or an older one."""
        self._newest[lease.slot_id] = max(lease, self._newest.get(lease.slot_id, lease))
        for over in [other for other in self._restoring if other.slot_id == lease.slot_id and other <= lease]:
            del self._restoring[over]

    def _fail(self, request_ids: list[int], error: Exception) -> None:
        if isinstance(error, DeviceLostError):  # its requests go on in its successor
            raise error
        logger.error("the device failed", exc_info=error)
        for request_id in request_ids:
            self._engine.halt(request_id)
            self._report(RequestFailure(request_id, f"the device failed: {error!r}"))


def _needs(save: Save) -> tuple[int, bytes]:
    """What it has to itself while it is written: its slot, and the sequences with its first page."""
    return save.slot_id, save.root + save.tokens[:FULL_PAGE]
