"""Carries a slot's calls to the device, from its command thread and from the threads that use the disk."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayTaskError

from warmslot.actors.transport.shared_buffer import SharedBuffer
from warmslot.cache.disk.store import DiskStore
from warmslot.slot.calls import Call, Procedure, ReplacedError

logger = logging.getLogger("warmslot.slot")

PAUSE_S = 0.05
REPLICA_TIMEOUT_S = 10


class DeviceLink:
    def __init__(self, device: ActorHandle, slot_id: int, incarnation: int) -> None:
        self.device, self.sender = device, (slot_id, incarnation)
        self._last_command: ray.ObjectRef | None = None

    def send(self, call: Call) -> None:
        self._last_command = self.device.tell.remote(call._replace(sender=self.sender))

    def flush(self) -> None:
        """Waits until the device has queued the commands. Ray keeps no order between concurrency groups."""
        if self._last_command:
            ray.get(self._last_command)


class TransferThread:
    """A `Worker`. Its thread and its buffer are made when first needed."""

    def __init__(self, name: str, link: DeviceLink, store: DiskStore | None, least_bytes: int) -> None:
        self.store = store
        self._link = link
        self._least_bytes = least_bytes
        self._thread = ThreadPoolExecutor(1, name)
        self._disk_work_since: float | None = None

    @property
    def stalled_s(self) -> float:
        """How long its procedure has been at work since it last called the device. Only the disk makes that long."""
        since = self._disk_work_since
        return 0.0 if since is None else time.monotonic() - since

    @cached_property
    def _shared(self) -> SharedBuffer:
        return SharedBuffer(self._least_bytes)

    @property
    def buffer(self) -> memoryview:
        return self._shared.view

    def run(self, procedure: Procedure) -> None:
        self._thread.submit(self._drive, procedure)

    def ask(self, call: Call) -> Any:
        self._disk_work_since = None
        try:
            return self._ask(call)
        except ReplacedError:
            # This actor was frozen and has woken. Going on, it could delete or overwrite what its successor has stored.
            os._exit(1)
        finally:
            self._disk_work_since = time.monotonic()

    def _ask(self, call: Call) -> Any:
        self._link.flush()
        device = self._link.device
        try:
            if call.source_replica is not None:
                return ray.get(
                    call.source_replica.lend.remote(call._replace(source_replica=None)), timeout=REPLICA_TIMEOUT_S
                )
            call = call._replace(sender=self._link.sender)
            if call.method in ("export", "export_checkpoint"):
                return self._shared.blobs(ray.get(device.export.remote(call, self._shared.address)))
            if call.method in ("load", "load_checkpoint"):
                *arguments, blobs = call.arguments
                bare = call._replace(arguments=tuple(arguments))
                return ray.get(device.fill.remote(bare, self._shared.address, list(map(len, blobs))))
            return ray.get(device.ask.remote(call))
        except RayTaskError as error:
            raise error.cause from None

    def _answer(self, call: Call | None) -> Any:
        if call:
            return self.ask(call)
        time.sleep(PAUSE_S)
        return None

    def _drive(self, procedure: Procedure) -> None:
        self._disk_work_since = time.monotonic()
        try:
            call = next(procedure)
            while True:
                try:
                    answer = self._answer(call)
                except Exception as error:
                    call = procedure.throw(error)
                else:
                    call = procedure.send(answer)
        except StopIteration:
            pass
        except Exception:
            logger.exception("a slot's transfer failed")
        self._disk_work_since = None
        if "_shared" in vars(self):
            self._shared.free_memory()
