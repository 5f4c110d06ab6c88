"""The one thread that steps the engine."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from warmslot.actors.transport.token_socket import DeviceEnd
from warmslot.engine.commands import Command, DeviceCommands
from warmslot.kernels.errors import DeviceLostError

if TYPE_CHECKING:
    from warmslot.engine.engine import Engine

T = TypeVar("T")


class Sender(NamedTuple):
    """The slot actor that has sent a command to its own device."""

    slot_id: int
    incarnation: int


class ReplacedError(Exception):
    """The slot actor that sent a command has a successor."""


class StepLoop:
    """`run` steps the engine. The other methods are for other threads, and take effect between steps, in order."""

    def __init__(self, engine: "Engine", channel: DeviceEnd) -> None:
        self._engine, self._channel = engine, channel
        self._device = DeviceCommands(engine, channel.queue_news)
        self._commands: deque[Callable[[], object]] = deque()

    def run(self) -> None:
        """Ends only with a ConnectionError, when the front end hangs up, or with a DeviceLostError."""
        advanced = False
        while True:
            for request_id, taken_tokens, held_tokens in self._channel.exchange(wait=not advanced):
                if taken_tokens is None:
                    self._engine.halt(request_id)
                else:
                    self._engine.acknowledge(request_id, taken_tokens, held_tokens)
            for _ in range(len(self._commands)):  # not those that arrive meanwhile, or transfers could keep out steps
                self._commands.popleft()()
            advanced = self._step()
            self._device.push_news(time.monotonic())

    def tell(self, command: Command[Any], sender: Sender | None = None) -> None:
        run = command.bind(self._device)
        self._post(lambda: self._is_replaced(sender) or run())

    def ask(self, command: Command[T], sender: Sender | None = None) -> Future[T]:
        return self.call(command.bind(self._device), sender)

    def call(self, question: Callable[[], T], sender: Sender | None = None) -> Future[T]:
        answer: Future[T] = Future()

        def run() -> None:
            try:
                if self._is_replaced(sender):
                    raise ReplacedError
                answer.set_result(question())
            except Exception as error:
                answer.set_exception(error)
                if isinstance(error, DeviceLostError):
                    raise

        self._post(run)
        return answer

    def _post(self, run: Callable[[], object]) -> None:
        self._commands.append(run)
        self._channel.wake()

    def _is_replaced(self, sender: Sender | None) -> bool:
        return sender is not None and self._engine.is_reaped(*sender)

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
