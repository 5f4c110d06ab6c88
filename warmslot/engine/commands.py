"""The commands that a device takes. Slot actors import this, so it stays light."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from warmslot.cache.checkpoints.keys import CheckpointKey
from warmslot.cache.hashes import HashedTokens, PageKey
from warmslot.cache.messages import IndexChanges, Origin, Save
from warmslot.engine.messages import ActionResult, EngineStats, Lease, RequestFailure, StaleLeaseError
from warmslot.engine.prompt_clock import PromptClock
from warmslot.engine.start import SequenceStart
from warmslot.errors import InvalidRequestError
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.paging import PAGE_TOKENS

if TYPE_CHECKING:
    from warmslot.engine.device_slot import RegionStatus
    from warmslot.engine.engine import Engine
    from warmslot.engine.sequence import PreparedRequest
    from warmslot.kernels.interface import KvBlob

logger = logging.getLogger("warmslot.device")

P = ParamSpec("P")
T = TypeVar("T")

INDEX_INTERVAL_S = 5
"""The scheduler hears of cached pages when a lease ends, and this often during long requests."""


class Command(Generic[T]):
    """A method of `DeviceCommands` with its arguments. mypy checks those, and `T` is the type of the answer."""

    def __init__(self, method: Callable[Concatenate["DeviceCommands", P], T], *args: P.args, **kwargs: P.kwargs):
        self.method: Callable[..., T] = method
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs

    def bind(self, device: "DeviceCommands") -> Callable[[], T]:
        """Runs on the thread that receives the command, and returns what the step thread runs."""
        return partial(self.method, device, *self.args, **self.kwargs)

    def __await__(self) -> Generator["Command[T]", T, T]:
        """Hands the command to the transfer worker that drives the coroutine, which sends the answer back."""
        return (yield self)


class NeedsPages(NamedTuple):
    """Memory has too little of the prompt."""

    first_page: int | None  # the first to load; None while the pool has no room, or another slot is loading that page


class StaleSearch(NamedTuple):
    """A search for runs to shift assumed other tokens than these, which the device has."""

    region_tokens: bytes
    cached_tokens: int


class Begin(Command[NeedsPages | StaleSearch | None]):
    """Begins a request if memory has `min_tokens` of its prompt. It answers None unless the slot must try again."""

    def __init__(self, lease: Lease, start: SequenceStart, min_tokens: int = 0) -> None:
        self.lease, self.start, self.min_tokens = lease, start, min_tokens

    def bind(self, device: "DeviceCommands") -> Callable[[], NeedsPages | StaleSearch | None]:
        clock = PromptClock(time.perf_counter(), "preparing", self.start.time_parts_ms)
        prepared, now = device.prepare(self), time.perf_counter()
        start = self.start._replace(time_parts_ms=clock.read(now), arrived_at=now)
        return partial(device.begin, Begin(self.lease, start, self.min_tokens), prepared)


class Loaded(NamedTuple):
    pages: int  # how many the device took; a checkpoint counts as one
    is_next_unusable: bool = False


class DeviceCommands:
    """Carries out commands on the step thread. A command under a stale lease changes nothing, and raises nothing."""

    def __init__(self, engine: "Engine", report: Callable[[RequestFailure | ActionResult], None]) -> None:
        self._engine, self._prefixes, self._saves = engine, engine.prefixes, engine.saves
        self._report = report
        self._last_begun: dict[int, int] = {}  # request ids by slot id
        self._restoring: dict[Lease, HashedTokens] = {}  # the prefix that each lease was told to load
        self._refused: dict[Lease, Future[PreparedRequest]] = {}  # what was prepared for each refused `Begin`
        self._push_index: Callable[[IndexChanges], object] = lambda _: None
        self._index_due_at_s = 0.0
        self._drained: threading.Event | None = None

    def prepare(self, command: Begin) -> "Future[PreparedRequest]":
        """Unlike the other methods, it runs off the step thread. An error is kept for `begin` to report."""
        if prepared := self._refused.get(command.lease):
            return prepared
        prepared = Future()
        try:
            prepared.set_result(self._engine.prepare(command.start))
        except Exception as error:
            prepared.set_exception(error)
        return prepared

    def begin(self, command: Begin, prepared: "Future[PreparedRequest]") -> NeedsPages | StaleSearch | None:
        lease, start, is_new = command.lease, command.start, self._engine.is_new
        self._refused = {other: each for other, each in self._refused.items() if other != lease and is_new(other)}
        if not is_new(lease):
            return None
        if (command.min_tokens > 0 or start.shifts) and (refusal := self._refusal(command)):
            self._refused[lease] = prepared
            return refusal
        self._last_begun[lease.slot_id] = start.request.id
        try:
            self._engine.begin_prepared(lease, start, prepared.result())
        except Exception as error:
            self._fail([start.request.id], error)
            self.end(lease, 0)
        return None

    def end(self, lease: Lease, keep_tokens: int) -> None:
        self._index_due_at_s = 0.0
        with suppress(StaleLeaseError):
            self._engine.end(lease, keep_tokens)

    def report(self, news: RequestFailure | ActionResult) -> None:
        self._report(news)

    def reach(self, namespace: bytes, packed: bytes) -> tuple[int, int]:
        return self._prefixes.reach(namespace, packed)

    def load_pages(
        self, blobs: Sequence["KvBlob"], lease: Lease, namespace: bytes, keys: Sequence[PageKey], origin: Origin
    ) -> Loaded:
        for page, (key, blob) in enumerate(zip(keys, blobs, strict=True)):
            loaded = self._load(lease, partial(self._prefixes.load_page, namespace, key, blob, origin))
            if not loaded.pages:
                return loaded._replace(pages=page)
        return Loaded(len(keys))

    def load_checkpoint(
        self, blobs: Sequence["KvBlob"], lease: Lease, namespace: bytes, key: CheckpointKey, origin: Origin
    ) -> Loaded:
        return self._load(lease, partial(self._prefixes.load_checkpoint, namespace, key, blobs, origin))

    def export_cached_pages(self, page_hashes: Sequence[bytes]) -> list[bytes]:
        return self._prefixes.export_pages(page_hashes)

    def export_cached_checkpoint(self, key: CheckpointKey) -> list[bytes]:
        return self._prefixes.export_checkpoint(key)

    def save_slot(self, lease: Lease, namespace: bytes, packed: bytes) -> Save | None:
        """Starts a save of as many of the tokens as are cached exactly. It ends the lease."""
        if not self._engine.is_new(lease):
            return None
        self._engine.end(lease, None)
        return self._saves.start(lease.slot_id, "slot", namespace, packed, self._prefixes.regions())

    def export_pages(self, save_id: int, pages: Sequence[int]) -> list[bytes]:
        return self._saves.export(save_id, pages)

    def export_checkpoint(self, save_id: int, position: int) -> list[bytes]:
        return self._saves.export_checkpoint(save_id, position)

    def finish_save(self, save_id: int, is_stored: bool) -> bool:
        return self._saves.finish(save_id, is_stored)

    def erase(self, lease: Lease, namespace: bytes, packed: bytes) -> None:
        """Clears the slot, cancels the sequence's saves, and drops those of its pages that no other sequence needs."""
        self._saves.cancel(
            lambda save: save.reason != "slot" and save.namespace == namespace and packed.startswith(save.tokens)
        )
        if self._engine.is_new(lease):
            self.end(lease, 0)
            self._engine.cache.erase(namespace, packed)

    # The front end's commands.

    def add_slot(self, slot_id: int, push_save: Callable[[Save], object]) -> None:
        self._saves.add_writer(slot_id, push_save)

    def reap(self, slot_id: int, incarnation: int) -> int | None:
        """Clears up after a dead slot actor, and returns the id of the last request that it began."""
        self._index_due_at_s = 0.0
        self._engine.reap(slot_id, incarnation)
        return self._last_begun.pop(slot_id, None)

    def report_to(self, push_index: Callable[[IndexChanges], object]) -> None:
        """Switches to a new scheduler, which first hears of all that is cached."""
        self._push_index, self._index_due_at_s = push_index, 0.0
        self._prefixes.announce_everything()

    def regions(self) -> list["RegionStatus"]:
        return self._engine.regions()

    def stats(self, namespace: bytes | None) -> EngineStats:
        return self._engine.stats(namespace)

    def drain(self) -> threading.Event:
        """Halts every request. The event is set when the slots have saved all that is worth it."""
        self._engine.drain()
        self._drained = threading.Event()
        return self._drained

    # What the step loop calls after a step.

    def push_news(self, now_s: float) -> None:
        """Sends failures to the front end, saves to the slots, and index changes to the scheduler."""
        for request_id, error in self._engine.take_failures():
            self._report(RequestFailure(request_id, str(error), isinstance(error, InvalidRequestError)))
        self._saves.hand_out()
        if self._drained and not self._saves.unfinished:
            self._drained.set()
        if now_s >= self._index_due_at_s:
            self._index_due_at_s = now_s + INDEX_INTERVAL_S
            if changes := self._engine.cache.take_index_changes():
                self._push_index(changes)

    def fail_all(self, error: Exception) -> None:
        """Fails each slot's last request. The front end ignores that for a request whose last output it has."""
        self._fail(list(self._last_begun.values()), error)

    def _refusal(self, command: Begin) -> NeedsPages | StaleSearch | None:
        """Checks what a slot expects against what is really there."""
        engine, lease, prompt, search = self._engine, command.lease, command.start.prompt, command.start.shifts
        self._restoring = {other: own for other, own in self._restoring.items() if engine.is_new(other)}
        self._restoring.pop(lease, None)  # it may have been loading from another source
        if (found := self._prefixes.find(prompt)) < command.min_tokens:
            page = found // PAGE_TOKENS
            if page < prompt.full_pages and any(
                other.page_hash(page) == prompt.page_hash(page) for other in self._restoring.values()
            ):
                return NeedsPages(None)
            first_page = self._prefixes.first_page_to_load(prompt, engine.pages_of_older(command.start.request.id))
            if first_page is not None:
                self._restoring[lease] = prompt.first(command.min_tokens)
            return NeedsPages(first_page)
        if search is None:
            return None
        region_tokens = engine.shiftable_tokens(lease.slot_id, prompt.namespace)
        return None if search.holds_for(region_tokens, found) else StaleSearch(region_tokens, found)

    def _load(self, lease: Lease, load: Callable[[], bool]) -> Loaded:
        try:
            return Loaded(int(self._engine.is_new(lease) and load()))
        except ValueError:
            return Loaded(0, is_next_unusable=True)

    def _fail(self, request_ids: list[int], error: Exception) -> None:
        if isinstance(error, DeviceLostError):  # the requests go on in the device's successor
            raise error
        logger.error("the device failed", exc_info=error)
        for request_id in request_ids:
            self._engine.halt(request_id)
            self._report(RequestFailure(request_id, f"the device failed: {error!r}"))
