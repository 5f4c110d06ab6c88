"""Decides which models make room for another, by count and by memory."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from operator import attrgetter

from warmslot.actors.supervision.host import RayHost
from warmslot.api.router.served_model import ServedModel
from warmslot.engine.messages import MemoryUse
from warmslot.errors import NotEnoughMemoryError
from warmslot.settings import Assignment

log = logging.getLogger("warmslot.serve")

ROOMY_TOKENS = 32768
"""Other models go to sleep before a context that the user did not size is cut below this."""

PATIENCE_S = 30
"""If no model has been idle for this long, one gets no new requests, or a load could wait for ever."""

MAX_SLEEPING = 8
"""A sleeping model keeps its processes, so beyond this many the one used longest ago is closed."""

Until = Callable[[Callable[[], object]], Awaitable[None]]
"""This waits until a condition on the models holds."""

_USED_AT = attrgetter("used_at_s")


class RoomMaker:
    """Starts one model at a time, in the order of the calls, so that each finds the memory as it will stay."""

    def __init__(self, models: Callable[[], Sequence[ServedModel]], most_awake: int, until: Until) -> None:
        self._models, self._most_awake, self._until = models, most_awake, until
        self._queue = asyncio.Lock()

    async def start(self, served: ServedModel, host: RayHost | None, is_wanted: Callable[[], bool]) -> None:
        """Gives up as soon as nobody wants the model. One that cannot fit fails before any other makes room."""
        async with self._queue:
            least_tokens = ROOMY_TOKENS if any(each.app for each in self._models() if each is not served) else 0
            while is_wanted() and not served.is_awake:
                uses = {each: await each.memory_use() for each in self._models() if each is not served}
                awake, room = [each for each in uses if each.is_awake], self._room(uses, least_tokens)
                try:
                    if 0 < self._most_awake <= len(awake):
                        await served.check_fit(room)
                        await self._swap_out_one(awake, is_wanted)
                    else:
                        await served.start(room, host)
                except NotEnoughMemoryError as error:
                    if not await self._free_memory(error, uses, not least_tokens, is_wanted):
                        if not least_tokens:
                            raise
                        least_tokens = 0
            asleep = [each for each in self._models() if each.app and not each.is_awake and not each.loading]
            for each in sorted(asleep, key=_USED_AT)[:-MAX_SLEEPING]:
                await _close(each)

    def _room(self, uses: dict[ServedModel, MemoryUse], least_tokens: int) -> Assignment:
        return Assignment(
            host_models=min(len(uses) + 1, self._most_awake or MAX_SLEEPING),
            reserved_bytes=sum(use.untouched_bytes for use in uses.values()),
            least_context_tokens=least_tokens,
        )

    async def _free_memory(
        self,
        shortage: NotEnoughMemoryError,
        uses: dict[ServedModel, MemoryUse],
        may_close: bool,
        is_wanted: Callable[[], bool],
    ) -> bool:
        """Puts a model to sleep or else closes a sleeping one. Returns False if all of them could not free enough."""
        sizes = {
            each: use.gpu_bytes if shortage.is_on_gpu else use.host_bytes + use.cache_bytes
            for each, use in uses.items()
            if each.app and (each.is_awake or may_close)
        }
        holders = [each for each, size in sizes.items() if size]
        if not holders or shortage.missing_bytes > sum(sizes.values()):
            return False
        if awake := [each for each in holders if each.is_awake]:
            await self._swap_out_one(awake, is_wanted)
        else:
            await _close(min(holders, key=_USED_AT))
        return True

    async def _swap_out_one(self, candidates: list[ServedModel], is_wanted: Callable[[], bool]) -> None:
        """Waits until a candidate is idle, and puts the least recently used idle one to sleep."""

        def is_over() -> bool:
            return not is_wanted() or any(each.is_idle or not each.is_awake for each in candidates)

        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                await self._until(is_over)
        with min(candidates, key=_USED_AT).emptying(unless=is_over()):
            await self._until(is_over)
            if is_wanted() and all(each.is_awake for each in candidates):
                await min((each for each in candidates if each.is_idle), key=_USED_AT).sleep(is_swapped_out=True)


async def _close(served: ServedModel) -> None:
    log.info("%s is closed to make room, and loses its cache in RAM", served.name)
    await served.close("the model was closed to make room")
