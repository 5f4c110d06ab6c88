"""The state machine of one slot."""

import sys
from collections.abc import Callable

from warmslot.cache.messages import Save
from warmslot.engine.commands import DeviceCommands
from warmslot.engine.leases import Lease
from warmslot.engine.messages import RequestFailure
from warmslot.scheduler.messages import QueuedRequest, SlotAction, Work
from warmslot.slot.actions import run_action
from warmslot.slot.calls import Call, KvCacheInfo, TransferWorker, call
from warmslot.slot.restoring import Restore
from warmslot.slot.saving import write_save


class Slot:
    """Idle, or doing one piece of work under a lease. Every lease that it gives out is newer than those before it.

    No method waits. Whatever touches the disk runs in a lane, and saves have their own, so they delay no request.
    """

    def __init__(
        self,
        slot_id: int,
        incarnation: int,
        cache_info: KvCacheInfo,
        send: Callable[[Call], None],
        requests: TransferWorker,
        saves: TransferWorker,
    ) -> None:
        self._lease = Lease(slot_id, incarnation, 0)
        self._cache_info = cache_info
        self._send = send
        self._requests = requests
        self._saves = saves
        self._work: Work | None = None
        self._restores = True

    def begin(self, work: Work, source_replica: object = None) -> None:
        """Replaces the running request, if there is one: on the device, the new lease ends the old.

        `source_replica` is the device that the request names.
        """
        lease = self._lease = self._lease._replace(counter=self._lease.counter + 1)
        self._work = work

        def is_wanted() -> bool:
            return self._work is work

        if isinstance(work, SlotAction):
            self._requests.run(run_action(self._requests, self._cache_info, lease, work, is_wanted))
            return
        restore = Restore(self._requests, self._cache_info, lease, work, is_wanted)
        if work.slot_file:
            self._requests.run(restore.from_file(work.slot_file))
        elif self._restores and (
            source_replica is not None or (self._requests.store is not None and work.request.cache_prompt)
        ):
            self._requests.run(restore.from_caches(source_replica, self._saves))
        else:
            self._send(call(DeviceCommands.begin, lease, work))

    def end(self, request_id: int, keep_tokens: int) -> None:
        """A slot action ends its own lease. A request's may end before it has begun, which cuts its restore short."""
        work = self._work
        if work is not None and work.id == request_id:
            self._work = None
            if not isinstance(work, SlotAction):
                self._send(call(DeviceCommands.end, self._lease, keep_tokens))

    def skip_restores(self, skips: bool) -> None:
        """While the lane hangs, jobs begin without it. If the present one has begun, the device ignores the repeat."""
        self._restores = not skips
        if skips and isinstance(self._work, QueuedRequest) and not self._work.slot_file:
            self._send(call(DeviceCommands.begin, self._lease, self._work))

    def fail_disk_work(self, cause: str) -> None:
        """Fails a save, restore or erase that waits for the transfer worker, since it cannot go on without the disk."""
        if (work := self._work) and (isinstance(work, SlotAction) or work.slot_file):
            self._send(call(DeviceCommands.report, RequestFailure(work.id, cause, is_unavailable=True)))

    def abandon(self) -> None:
        """Its scheduler is gone. What the request has computed stays cached, for its next attempt."""
        if self._work:
            self.end(self._work.id, sys.maxsize)

    def save(self, save: Save) -> None:
        self._saves.run(write_save(self._saves, self._cache_info, save))
