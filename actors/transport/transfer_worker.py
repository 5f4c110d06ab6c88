"""Carries a slot's commands to devices, from its command thread and from the threads that use the disk."""

import logging
import os
import time
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

from ray.actor import ActorHandle
from ray.exceptions import RayTaskError

from warmslot.actors.device import DeviceActor
from warmslot.actors.transport.remote import remote_call, wait_for
from warmslot.actors.transport.shared_buffer import SharedBuffer
from warmslot.actors.transport.step_loop import ReplacedError, Sender
from warmslot.cache.disk.store import DiskStore
from warmslot.engine.commands import Command
from warmslot.slot.transfers import Export, Load, Procedure, Sleep

T = TypeVar("T")

logger = logging.getLogger("warmslot.slot")

SLEEP_S = 0.05
REPLICA_TIMEOUT_S = 10


class DeviceLink:
    def __init__(self, device: "ActorHandle[DeviceActor]", sender: Sender) -> None:
        self.device, self.sender = device, sender
        self._last_command: Awaitable[None] | None = None

    def send(self, command: Command[Any]) -> None:
        self._last_command = remote_call(self.device, DeviceActor.tell, command, self.sender)

    def flush(self) -> None:
        """Waits until the device has queued the commands. Ray keeps no order between concurrency groups."""
        if self._last_command:
            wait_for(self._last_command)


class TransferThread:
    """A slot actor's `TransferWorker`. Its thread and its buffer are made when first needed."""

    def __init__(self, name: str, link: DeviceLink, store: DiskStore | None, least_bytes: int) -> None:
        self.store = store
        self._link = link
        self._least_bytes = least_bytes
        self._thread = ThreadPoolExecutor(1, name)
        self._shared: SharedBuffer | None = None
        self._disk_work_since: float | None = None

    @property
    def stalled_s(self) -> float:
        """How long its procedure has been at work since it last called the device. Only the disk makes that long."""
        since = self._disk_work_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def buffer(self) -> memoryview:
        return self._shared_buffer().view

    def run(self, procedure: Procedure) -> None:
        self._thread.submit(self._drive, procedure)

    def ask(self, command: Command[T]) -> T:
        device, sender = self._link.device, self._link.sender
        with self.calling_device():
            self._link.flush()
            if isinstance(command, Export):
                shared = self._shared_buffer()
                sizes = wait_for(remote_call(device, DeviceActor.export, command, sender, shared.address))
                return cast(T, shared.blobs(sizes))
            if isinstance(command, Load):
                sizes, address, command.blobs = list(map(len, command.blobs)), self._shared_buffer().address, ()
                return cast(T, wait_for(remote_call(device, DeviceActor.fill, command, sender, address, sizes)))
            return wait_for(remote_call(device, DeviceActor.ask, command, sender))

    @contextmanager
    def calling_device(self) -> Iterator[None]:
        """Stops the disk's clock, and raises the device's own error in place of Ray's."""
        self._disk_work_since = None
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, ReplacedError):
                os._exit(1)  # this actor was frozen; going on, it could overwrite what its successor has stored
            raise error.cause from None
        finally:
            self._disk_work_since = time.monotonic()

    def _shared_buffer(self) -> SharedBuffer:
        self._shared = self._shared or SharedBuffer(self._least_bytes)
        return self._shared

    def _answer(self, awaited: Command[T] | Sleep) -> T | None:
        if isinstance(awaited, Command):
            return self.ask(awaited)
        time.sleep(SLEEP_S)
        return None

    def _drive(self, procedure: Procedure) -> None:
        self._disk_work_since = time.monotonic()
        try:
            awaited = procedure.send(None)
            while True:
                try:
                    answer = self._answer(awaited)
                except Exception as error:
                    awaited = procedure.throw(error)
                else:
                    awaited = procedure.send(answer)
        except StopIteration:
            pass
        except Exception:
            logger.exception("a slot's transfer failed")
        self._disk_work_since = None
        if self._shared:
            self._shared.free_memory()


class ReplicaLink(NamedTuple):
    """Another replica's device, as the `SourceReplica` of a procedure that runs on `worker`."""

    device: "ActorHandle[DeviceActor]"
    worker: TransferThread

    def ask(self, command: Command[T]) -> T:
        with self.worker.calling_device():
            return wait_for(remote_call(self.device, DeviceActor.answer_replica, command), REPLICA_TIMEOUT_S)
