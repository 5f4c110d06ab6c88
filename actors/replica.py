"""The front end's side of the actors: it starts them, calls them, and replaces a slot that dies."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from warmslot.actors.device import DeviceActor
from warmslot.actors.scheduler import SchedulerActor
from warmslot.actors.slot import SlotActor
from warmslot.errors import GenerationError, StartupError, WarmslotError
from warmslot.grammars.vocabulary import Vocabulary
from warmslot.kernels.interface import Capacity
from warmslot.models.config import ModelWeights
from warmslot.scheduling.calls import CacheFacts
from warmslot.scheduling.messages import Release, Work
from warmslot.scheduling.placement import Placement
from warmslot.scheduling.status import SlotStatus
from warmslot.settings import Settings

logger = logging.getLogger("warmslot.runtime")

DEVICE_DIED = "the device actor died: it crashed or was killed, perhaps for lack of memory"
SCHEDULER_DIED = "the scheduler actor died"
SLOT_START_ATTEMPTS = 3


class Replica:
    """One device with its slots and their scheduler. Making it blocks until Ray has registered them all."""

    facts: CacheFacts

    def __init__(
        self,
        settings: Settings,
        disk_budget_bytes: int,
        on_loss: Callable[[Sequence[int], str], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._disk_budget_bytes = disk_budget_bytes
        self._on_loss = on_loss
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[None]] = set()
        self.device = _remote(DeviceActor).remote()  # first, so that it loads while the others start
        self.scheduler = _remote(SchedulerActor).remote(settings.slots, settings.slot_prompt_similarity)
        self.slots = [self._new_slot(slot_id, 0) for slot_id in range(settings.slots)]

    async def start(
        self, weights: ModelWeights, capacity: Capacity, vocabulary: Vocabulary | None, socket_path: str
    ) -> None:
        loaded = self.device.load.remote(weights, capacity, self._settings, vocabulary, socket_path, self.scheduler)
        self.facts = await _answer(loaded, StartupError, DEVICE_DIED)
        for slot_id, slot in enumerate(self.slots):
            await _answer(slot.open.remote(self.facts), StartupError, f"the actor of slot {slot_id} did not start")
            self.device.add_slot.remote(slot_id, slot)
            await _answer(self.scheduler.add_slot.remote(slot_id, slot), StartupError, SCHEDULER_DIED)
            self._supervise(self._keep_slot_alive(slot_id))
        self._supervise(_answer(self.device.run.remote(), GenerationError, DEVICE_DIED))
        self._supervise(_answer(self.scheduler.watch.remote(), GenerationError, SCHEDULER_DIED))

    def stop_supervising(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def submit(self, request: Sequence[Work]) -> None:
        await _log_placements(self.scheduler.submit.remote(request))

    async def drain(self) -> None:
        await _answer(self.device.drain.remote(), GenerationError, DEVICE_DIED)

    def release(self, releases: list[Release]) -> None:
        """Sent before this returns, so it reaches the scheduler ahead of any later job."""
        self._supervise(_log_placements(self.scheduler.release.remote(releases)))

    async def statuses(self) -> list[SlotStatus]:
        planned, found = self.scheduler.statuses.remote(), self.device.regions.remote()
        statuses = await _answer(planned, GenerationError, SCHEDULER_DIED)
        regions = await _answer(found, GenerationError, DEVICE_DIED)
        return [
            replace(status, cached_tokens=region.cached_tokens, decoded_tokens=region.decoded_tokens)
            if status.is_processing
            # The device may have evicted tokens, or not yet have heard that it should drop some.
            else replace(status, cached_tokens=min(status.cached_tokens, region.cached_tokens))
            for status, region in zip(statuses, regions, strict=True)
        ]

    def _new_slot(self, slot_id: int, incarnation: int) -> Any:
        return _remote(SlotActor).remote(slot_id, incarnation, self.device, self._settings, self._disk_budget_bytes)

    async def _keep_slot_alive(self, slot_id: int) -> None:
        incarnation = 0
        while True:
            await _survives(self.slots[slot_id].watch.remote())
            await self._bury_slot(slot_id, incarnation)
            incarnation += 1
            await self._revive_slot(slot_id, incarnation)

    async def _bury_slot(self, slot_id: int, incarnation: int) -> None:
        begun_job_id = await _answer(self.device.reap.remote(slot_id, incarnation), GenerationError, DEVICE_DIED)
        buried = self.scheduler.lose_slot.remote(slot_id, begun_job_id)
        lost_job_id, placements = await _answer(buried, GenerationError, SCHEDULER_DIED)
        cause = f"the actor of slot {slot_id} died"
        logger.warning("%s; starting another", cause)
        if lost_job_id is not None:
            self._on_loss([lost_job_id], cause)
        _log(placements)

    async def _revive_slot(self, slot_id: int, incarnation: int) -> None:
        for _ in range(SLOT_START_ATTEMPTS):
            slot = self.slots[slot_id] = self._new_slot(slot_id, incarnation)
            if await _survives(slot.open.remote(self.facts)):
                self.device.add_slot.remote(slot_id, slot)
                await _log_placements(self.scheduler.add_slot.remote(slot_id, slot))
                return
        raise GenerationError(f"the actor of slot {slot_id} died, and {SLOT_START_ATTEMPTS} new ones did not start")

    def _supervise(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs work whose failure is the end of the replica."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._settle)

    def _settle(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_failure(str(error))


@cache
def _remote(actor_class: Any) -> Any:
    """The class's `THREADS` are the sizes of its concurrency groups, beside the default one."""
    options: dict[str, Any] = {"num_cpus": 0, "concurrency_groups": dict(actor_class.THREADS)}
    return ray.remote(**options)(actor_class)


async def _answer(call: Any, failure: type[WarmslotError], cause_of_death: str) -> Any:
    """Awaits an actor's call, and turns Ray's pages of error into one line."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, WarmslotError):
            raise error.cause from None
        logger.debug("an actor raised an error", exc_info=True)
        raise failure(f"{error.function_name} failed: {error.cause!r}") from error
    except RayError as error:
        logger.debug("an actor was lost", exc_info=True)
        raise failure(cause_of_death) from error


async def _survives(call: Any) -> bool:
    try:
        await call
    except RayActorError:
        return False
    return True


async def _log_placements(call: Any) -> None:
    _log(await _answer(call, GenerationError, SCHEDULER_DIED))


def _log(placements: list[Placement]) -> None:
    for placement in placements:
        logger.debug("%s", placement)
