"""The one thread that touches the engine."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from warmslot.actors.transport.token_socket import DeviceEnd
from warmslot.cache.messages import IndexChanges, Save
from warmslot.engine.commands import DeviceCommands
from warmslot.kernels.errors import DeviceLostError
from warmslot.slot.calls import Call, ReplacedError

if TYPE_CHECKING:
    from warmslot.engine.device_slot import RegionStatus
    from warmslot.engine.engine import Engine
    from warmslot.engine.stats import EngineStats

T = TypeVar("T")

INDEX_INTERVAL_S = 5
"""The scheduler hears of pages when a lease ends, and this often during long requests."""


class StepLoop:
    """`run` steps the engine. The other methods are for other threads, and take effect between steps, in order."""

    def __init__(self, engine: "Engine", channel: DeviceEnd) -> None:
        self._engine = engine
        self._channel = channel
        self._device = DeviceCommands(engine, channel.queue_news)
        self._commands: deque[Callable[[], object]] = deque()
        self._push_index: Callable[[IndexChanges], object] = lambda _: None
        self._index_due_at = 0.0
        self._push_save: dict[int, Callable[[Save], object]] = {}  # by the id of each slot that has an actor
        self._unpushed: list[Save] = []
        self._reaped: set[tuple[int, int]] = set()  # by slot id and incarnation
        self._drained: threading.Event | None = None

    def run(self) -> None:
        """Ends only with a ConnectionError, when the front end hangs up, or with a DeviceLostError."""
        advanced = False
        while True:
            receipts = self._channel.exchange(wait=not advanced)
            for request_id, taken_tokens, held_tokens in receipts:
                if taken_tokens is None:
                    self._engine.halt(request_id)
                else:
                    self._engine.acknowledge(request_id, taken_tokens, held_tokens)
            for _ in range(len(self._commands)):  # not those that arrive meanwhile, or transfers could keep out steps
                self._commands.popleft()()
            advanced = self._step()
            self._device.report_failures()
            self._push_news()

    def add_slot(self, slot_id: int, push_save: Callable[[Save], object]) -> None:
        self._post(lambda: self._push_save.update({slot_id: push_save}))

    def report_to(self, push_index: Callable[[IndexChanges], object]) -> None:
        """A new scheduler, which first hears of all that is cached."""

        def switch() -> None:
            self._push_index, self._index_due_at = push_index, 0.0
            self._engine.announce_everything()

        self._post(switch)

    def tell(self, call: Call) -> None:
        def command() -> None:
            with suppress(ReplacedError):
                self._apply(call)

        self._post(command)

    def ask(self, call: Call) -> Future[Any]:
        return self._ask(lambda: self._apply(call))

    def reap(self, slot_id: int, incarnation: int) -> Future[int | None]:
        """Answers with the last request that the dead actor began."""
        return self._ask(lambda: self._reap(slot_id, incarnation))

    def regions(self) -> Future[list["RegionStatus"]]:
        return self._ask(self._engine.regions)

    def stats(self, tenant: bytes | None) -> Future["EngineStats"]:
        return self._ask(lambda: self._engine.stats(tenant))

    def drain(self) -> None:
        """Halts every request, and returns when the slots have saved all that is worth it."""
        self._ask(self._start_draining).result().wait()

    def _post(self, command: Callable[[], object]) -> None:
        self._commands.append(command)
        self._channel.wake()

    def _ask(self, question: Callable[[], T]) -> Future[T]:
        answer: Future[T] = Future()

        def command() -> None:
            try:
                answer.set_result(question())
            except Exception as error:
                answer.set_exception(error)
                if isinstance(error, DeviceLostError):
                    raise

        self._post(command)
        return answer

    def _apply(self, call: Call) -> Any:
        if call.sender in self._reaped:
            raise ReplacedError
        if call.method in ("end", "erase"):
            self._index_due_at = 0.0
        return call.apply(self._device)

    def _reap(self, slot_id: int, incarnation: int) -> int | None:
        self._index_due_at = 0.0
        self._reaped.add((slot_id, incarnation))
        self._push_save.pop(slot_id, None)
        self._unpushed = [save for save in self._unpushed if save.slot_id != slot_id]
        return self._device.reap(slot_id, incarnation)

    def _start_draining(self) -> threading.Event:
        self._engine.drain()
        self._drained = threading.Event()
        return self._drained

    def _step(self) -> bool:
        try:
            if outputs := self._engine.step():
                self._channel.queue_outputs(outputs)
            else:
                self._engine.check()
        except Exception as error:
            self._device.fail_all(error)
            return False
        return bool(outputs)

    def _push_news(self) -> None:
        saves, self._unpushed = self._unpushed + self._device.take_saves(), []
        for save in saves:
            self._push_save.get(save.slot_id, self._unpushed.append)(save)
        if self._drained and not self._device.is_saving:
            self._drained.set()
        if (now := time.monotonic()) >= self._index_due_at:
            self._index_due_at = now + INDEX_INTERVAL_S
            if changes := self._engine.take_index_changes():
                self._push_index(changes)
