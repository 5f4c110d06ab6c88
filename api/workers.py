"""Where the work on a request's body runs, so that it does not pause other streams."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_INLINE_BYTES = 2**12  # parsed and tokenised in about a millisecond
_HUGE_BYTES = 2**20

Result = TypeVar("Result")


class Workers:
    def __init__(self) -> None:
        self._huge = ThreadPoolExecutor(1)  # they wait for each other, and no ordinary request for them

    async def run(self, work: Callable[[], Result], body_bytes: int) -> Result:
        if body_bytes <= _INLINE_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._huge if body_bytes > _HUGE_BYTES else None, work)

    def close(self) -> None:
        self._huge.shutdown(wait=False, cancel_futures=True)
