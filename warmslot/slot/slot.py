"""The owner of one KV region: its lease, the record of its sequence, and the state of its request."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from warmslot.cache.hashes import TOKEN_BYTES, HashedTokens, adapted
from warmslot.cache.messages import Save
from warmslot.engine.commands import Begin, Command, DeviceCommands
from warmslot.engine.messages import Lease, RequestFailure
from warmslot.engine.start import MAX_LEAD_TOKENS, SequenceStart
from warmslot.requests import ContextShift
from warmslot.scheduler.messages import QueuedRequest, Release, SlotAction, Work
from warmslot.scheduler.plan import RegionPlan
from warmslot.settings import DiskSettings
from warmslot.slot.actions import ActionRunner
from warmslot.slot.restoring import Restore
from warmslot.slot.saving import write_save
from warmslot.slot.transfers import KvCacheInfo, SourceReplica, TransferWorker


class SlotState(Enum):
    IDLE = auto()
    RESTORING = auto()  # the request's worker is carrying out the plan, and the device has not begun the request
    RUNNING = auto()  # the device has been told to begin it
    ACTING = auto()  # a slot action is under way


class SequenceRecord(NamedTuple):
    """The sequence that a request has left in the region."""

    tokens: HashedTokens = HashedTokens()  # as the client knows them, without context shifts
    context_shift: ContextShift | None = None
    is_certain: bool = True  # if not, the region may hold other tokens than these

    def region_tokens(self, namespace: bytes, context_tokens: int) -> bytes:
        """Returns the packed tokens that context shifts have left, or nothing to another namespace."""
        packed, shift = self.tokens.packed if namespace == self.tokens.namespace else b"", self.context_shift
        if not packed or shift is None:
            return packed
        keep, _ = shift.cut(context_tokens)
        dropped = len(self.tokens) - shift.held_tokens(len(self.tokens), context_tokens)
        return packed[: keep * TOKEN_BYTES] + packed[(keep + dropped) * TOKEN_BYTES :]


@dataclass
class _Task:
    """The work under the current lease. Each has its own state, so a late worker cannot change that of the next."""

    work: Work
    state: SlotState
    start: SequenceStart | None = None  # a request's tokens, page hashes, checkpoint boundaries and save schedule


@dataclass(eq=False)
class Slot:
    """Does one piece of work at a time, each under a newer lease. It starts empty, as the device clears a dead slot.

    No method waits. Slow work runs on a transfer worker, and saves have their own, so they delay no request.
    """

    _lease: Lease  # the newest that it has given out
    _cache_info: KvCacheInfo
    _disk: DiskSettings
    _send: Callable[[Command[Any]], None]
    _requests: TransferWorker
    _saves: TransferWorker
    record: SequenceRecord = field(default_factory=SequenceRecord)
    _task: _Task | None = None
    _restores: bool = True

    @property
    def state(self) -> SlotState:
        return self._task.state if self._task else SlotState.IDLE

    def begin(self, work: Work, source: SourceReplica | None = None) -> None:
        """Starts work in place of any that is running. `source` is the replica that the plan restores from."""
        if self.state in (SlotState.RESTORING, SlotState.RUNNING):
            self.record = SequenceRecord(is_certain=False)
        self._lease = self._lease._replace(counter=self._lease.counter + 1)
        if isinstance(work, SlotAction):
            self._begin_action(work)
        else:
            self._begin_request(work, source)

    def end(self, release: Release) -> None:
        """Ends a request, which cuts its restore short if it has not begun. A slot action ends its own lease."""
        if self._task is None or self._task.work.id != release.request_id:
            return
        start, self._task = self._task.start, None
        if start:
            self._send(Command(DeviceCommands.end, self._lease, release.keep_tokens))
            tokens, shift = release.kept(start.prompt), start.request.context_shift
            # The device runs ahead of the reader, so it may have shifted the context unseen.
            may_have_shifted = shift is not None and len(tokens) + MAX_LEAD_TOKENS >= self._cache_info.context_tokens
            self.record = SequenceRecord(tokens, shift, not may_have_shifted)

    def abandon(self) -> None:
        """Ends the work of a scheduler that is gone. What a request has computed stays cached for its next attempt."""
        if task := self._task:
            self.end(Release(task.work.id, sys.maxsize))
            if task.start:
                self.record = SequenceRecord(is_certain=False)

    def skip_restores(self, skips: bool) -> None:
        """Lets requests begin without their worker while it hangs. If one has begun, the device ignores the repeat."""
        self._restores = not skips
        task = self._task
        if skips and task and task.start and task.state is SlotState.RESTORING and not _needs_file(task.work):
            task.state = SlotState.RUNNING
            self._send(Begin(self._lease, task.start))

    def fail_disk_work(self, cause: str) -> None:
        """Fails a save, restore or erase that waits for the worker, since it cannot go on without the disk."""
        if (task := self._task) and task.state is not SlotState.RUNNING and _needs_file(task.work):
            self._send(Command(DeviceCommands.report, RequestFailure(task.work.id, cause, is_unavailable=True)))

    def save(self, save: Save) -> None:
        self._saves.run(write_save(self._saves, self._cache_info, save))

    def _begin_action(self, action: SlotAction) -> None:
        task = self._task = _Task(action, SlotState.ACTING)
        tokens = self.record.tokens
        own = action._replace(namespace=adapted(action.namespace, tokens.adapters))
        held = self._region_tokens(own.namespace)
        if action.empties(tokens):
            self.record = SequenceRecord()
        runner = ActionRunner(self._requests, self._cache_info, self._lease, own, lambda: self._task is task)
        self._requests.run(runner.run(tokens, held))

    def _begin_request(self, queued: QueuedRequest, source: SourceReplica | None) -> None:
        plan, worker = queued.plan._replace(region=self._checked_plan(queued)), self._requests
        start = SequenceStart.of(queued.request, queued.prompt, self._disk, queued.has_state)
        start = start._replace(kept_tokens=plan.region.kept_tokens)
        task = self._task = _Task(queued, SlotState.RESTORING, start)
        shifts = plan.region.action == "shift" and queued.request.cache_reuse > 0
        may_use_disk = worker.store is not None and queued.request.cache_prompt
        if queued.slot_file or (self._restores and (shifts or source or may_use_disk)):
            held = self._region_tokens(queued.prompt.namespace) if shifts else None
            restore = Restore(worker, self._cache_info, self._lease, start, plan, held, lambda: self._task is task)
            worker.run(self._restore(task, restore, queued.slot_file, source))
        else:
            task.state = SlotState.RUNNING
            self._send(Begin(self._lease, start))

    async def _restore(self, task: _Task, restore: Restore, path: Path | None, source: SourceReplica | None) -> None:
        await (restore.from_file(path) if path else restore.run(source, self._saves))
        task.state = SlotState.RUNNING

    def _checked_plan(self, queued: QueuedRequest) -> RegionPlan:
        """Returns the scheduler's plan for the region, unless that was made for another sequence than the record's."""
        plan, request, held = queued.plan.region, queued.request, self.record.tokens
        if not self.record.is_certain and request.cache_prompt and request.cache_reuse:
            return RegionPlan("shift")  # the device answers a search of the wrong tokens with the right ones
        if (plan.held_tokens, plan.kept_tokens) == (len(held), held.shared_tokens(queued.prompt)):
            return plan
        return RegionPlan.of(request, queued.prompt, held)

    def _region_tokens(self, namespace: bytes) -> bytes:
        return self.record.region_tokens(namespace, self._cache_info.context_tokens)


def _needs_file(work: Work) -> bool:
    return isinstance(work, SlotAction) or work.slot_file is not None
