"""Chooses the thread for the work on a request's body, so that it does not stall other streams."""

import asyncio
import gc
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_INLINE_BYTES = 2**12  # parsed and tokenised in about a millisecond
_HUGE_BYTES = 2**20
_SWITCH_INTERVAL_S = 0.0005
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""A frame for a thousand streams makes thousands of objects at once, none of which is garbage until it is handled."""

Result = TypeVar("Result")


class Workers:
    def __init__(self) -> None:
        self._huge = ThreadPoolExecutor(1)  # huge bodies take turns, and no ordinary request waits for them

    async def run(self, work: Callable[[], Result], body_bytes: int, may_block: bool = False) -> Result:
        if body_bytes <= _INLINE_BYTES and not may_block:
            return work()
        if body_bytes <= _HUGE_BYTES:
            return await asyncio.to_thread(work)
        return await asyncio.get_running_loop().run_in_executor(self._huge, _without_collections, work)

    def close(self) -> None:
        self._huge.shutdown(wait=False, cancel_futures=True)


def favour_the_event_loop() -> None:
    """Tunes the whole process, once it has started."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)  # beside a busy thread, the loop waits this long after each system call
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _without_collections(work: Callable[[], Result]) -> Result:
    """Disables the collector, which would walk a huge body's objects many times. Reference counts free them."""
    gc.disable()
    try:
        return work()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # the frames hold the body
        raise
    finally:
        gc.enable()
