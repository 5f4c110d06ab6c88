"""Keep-alives for a stream that has nothing to say."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from warmslot.api.http.context import RequestContext


@contextlib.asynccontextmanager
async def pinging(ctx: RequestContext, ping: Callable[[], bytes], interval_s: float) -> AsyncIterator[None]:
    """Sends `ping()` after each `interval_s` of silence within the block; never, if that is not above 0."""
    task = asyncio.create_task(_ping(ctx, ping, interval_s)) if interval_s > 0 else None
    try:
        yield
    finally:
        if task:
            task.cancel()


async def _ping(ctx: RequestContext, ping: Callable[[], bytes], interval_s: float) -> None:
    with contextlib.suppress(ConnectionError):  # a lost connection cancels the request itself
        while True:
            await asyncio.sleep(interval_s - ctx.silent_s())
            if ctx.silent_s() >= interval_s:
                await ctx.send_events(ping())
