"""The actor that owns one KV region. There is one process for each, so its imports stay light."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import ray
from ray.actor import ActorHandle

from warmslot.actors.device import DeviceActor
from warmslot.actors.ray_host.timers import slow_ray_timers
from warmslot.actors.supervision.liveness import Watched
from warmslot.actors.transport.remote import remote_call
from warmslot.actors.transport.step_loop import Sender
from warmslot.actors.transport.transfer_worker import DeviceLink, ReplicaLink, TransferThread
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.messages import Save
from warmslot.engine.messages import Lease
from warmslot.scheduler.messages import Release, Work
from warmslot.settings import DiskSettings
from warmslot.slot.slot import Slot
from warmslot.slot.transfers import KvCacheInfo

FILE_TIMEOUT_FACTOR = 10
"""Slot actions wait this many times --device-timeout for the disk, as flushing a large file can take minutes."""


class Assigned(NamedTuple):
    work: Work
    source: "ActorHandle[DeviceActor] | None"  # the device that its plan restores from


class SlotActor(Watched):
    """A slot's methods never wait, so one request can end and the next begin between the same two steps."""

    def __init__(
        self, sender: Sender, device: "ActorHandle[DeviceActor]", disk: DiskSettings, disk_timeout_s: int, verbose: bool
    ) -> None:
        """`sender.slot_id` counts within the slot's replica. A `disk_timeout_s` of 0 means no timeout."""
        slow_ray_timers()
        self._link, self._disk = DeviceLink(device, sender), disk
        self._scheduler_epoch = 0
        self._workers: list[TransferThread] = []
        self._disk_timeout_s, self._is_stalled = disk_timeout_s, False
        logger = logging.getLogger("warmslot")
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
        logger.addHandler(_ToDevice(device))

    def open(self, cache_info: KvCacheInfo) -> None:
        """Finishes what the constructor cannot, so that the actor can start while the device loads."""
        self._workers = requests, saves = [self._new_worker(name, cache_info) for name in ("requests", "saves")]
        self._slot = Slot(Lease(*self._link.sender, 0), cache_info, self._disk, self._link.send, requests, saves)

    def follow(self, scheduler_epoch: int) -> None:
        """Each scheduler has a higher number than the last, whose commands may still be on their way."""
        if scheduler_epoch > self._scheduler_epoch:
            self._scheduler_epoch = scheduler_epoch
            self._slot.abandon()

    def take(self, scheduler_epoch: int, batch: Sequence[Assigned | Release]) -> None:
        for each in batch:
            if isinstance(each, Release):
                self.end(each)
            else:
                self.begin(scheduler_epoch, *each)

    def begin(self, scheduler_epoch: int, work: Work, source: "ActorHandle[DeviceActor] | None") -> None:
        if scheduler_epoch == self._scheduler_epoch:
            self._slot.begin(work, ReplicaLink(source, self._workers[0]) if source else None)

    def end(self, release: Release) -> None:
        self._slot.end(release)

    def save(self, save: Save) -> None:
        self._slot.save(save)

    @ray.method(concurrency_group="liveness")
    def pulse(self) -> None:
        """Also notices a disk that holds up requests, which no thread can interrupt."""
        if self._is_stalled or self._is_disk_silent_for(self._disk_timeout_s):
            remote_call(ray.get_runtime_context().current_actor, SlotActor.check_disk)

    def check_disk(self) -> None:
        """Runs among the slot's commands, so it does not race with them."""
        if (is_stalled := self._is_disk_silent_for(self._disk_timeout_s)) != self._is_stalled:
            self._is_stalled = is_stalled
            self._slot.skip_restores(is_stalled)
            if is_stalled:
                message = "the disk has not answered for %d s, so prompts are computed until it does"
                logging.getLogger("warmslot.disk").warning(message, self._disk_timeout_s)
        if self._is_disk_silent_for(timeout_s := FILE_TIMEOUT_FACTOR * self._disk_timeout_s):
            self._slot.fail_disk_work(f"the disk has not answered for {timeout_s} s (see --device-timeout)")

    def _is_disk_silent_for(self, timeout_s: float) -> bool:
        return bool(self._workers) and 0 < timeout_s < self._workers[0].stalled_s

    def _new_worker(self, name: str, cache_info: KvCacheInfo) -> TransferThread:
        folder, numerics = self._disk.folder, cache_info.identity.runner_numerics
        store = (
            DiskStore(folder, cache_info.disk_bytes, numerics=numerics, model=cache_info.model_name) if folder else None
        )
        return TransferThread(name, self._link, store, cache_info.page_bytes + cache_info.state_bytes)


class _ToDevice(logging.Handler):
    """Sends log lines to the device, which has the server's stderr."""

    def __init__(self, device: "ActorHandle[DeviceActor]") -> None:
        super().__init__()
        self._device = device

    def emit(self, record: logging.LogRecord) -> None:
        remote_call(self._device, DeviceActor.log, record.name, record.levelno, self.format(record))
