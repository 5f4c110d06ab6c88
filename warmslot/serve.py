"""Runs a server: binds, opens the model, starts the actors, serves, and stops cleanly at any point of that.

Heavy modules are imported only when they are needed, so that a taken port or a bad model is reported without them.
"""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from warmslot.actors.ray_host.job import STOP_VARIABLE, is_ray_job
from warmslot.collector import rare_collections
from warmslot.errors import WarmslotError
from warmslot.settings import Settings

if TYPE_CHECKING:
    from warmslot.api.http.server import HttpServer
    from warmslot.api.router.manager import ModelManager, ReadListings
    from warmslot.loading.model import Model

log = logging.getLogger("warmslot.serve")


Use = Callable[["HttpServer"], Coroutine[Any, Any, None]]
"""This is called once the server is ready, and the server stops when it returns."""

IsNeeded = Callable[["Model"], Coroutine[Any, Any, bool]]
"""This is called once the model is open. If it returns False, no actor starts and the server stops."""


def serve(
    settings: Settings,
    use: Use | None = None,
    is_needed: IsNeeded | None = None,
    read_listings: "ReadListings | None" = None,
) -> None:
    """Returns once asked to stop, with no process left. Raises WarmslotError if it cannot start or go on."""
    asyncio.run(_serve_until_stopped(settings, use or _listen, is_needed, read_listings))


async def _serve_until_stopped(
    settings: Settings, use: Use, is_needed: IsNeeded | None, read_listings: "ReadListings | None"
) -> None:
    stop, servers = asyncio.Event(), list["HttpServer"]()
    if settings.stop_on_eof:
        threading.Thread(target=_terminate_on_eof, daemon=True).start()

    async def run() -> None:
        with rare_collections():
            from warmslot.api.http.server import HttpServer
            from warmslot.api.http.workers import favour_the_event_loop

            server = await HttpServer.bind(settings, read_listings)
            models = server.models
            cleanup.callback(_exit_if_opening, models, 0 if use is _listen else 1)
            cleanup.push_async_callback(models.close)  # after the server that uses them
            cleanup.push_async_callback(server.close)
            if is_needed and not await is_needed((await models.models[0].open())[0]):
                return
            if is_ray_job() and settings.cluster.ray_address and use is _listen and not settings.http.drain_timeout_s:
                log.warning("`ray job stop` will cut requests and saves short: set %s to 150 or more", STOP_VARIABLE)
            await server.start()
        favour_the_event_loop()
        servers.append(server)
        await _first_of(use(server), _raise_failure(models))

    # The stack belongs to this task, which nothing cancels, so a stop cannot cut the cleanup short.
    async with AsyncExitStack() as cleanup:
        serving = asyncio.create_task(run())
        serving.add_done_callback(lambda _: stop.set())
        with _signals_call(stop.set):
            await stop.wait()
            if serving.cancel():
                log.info("stopping")
                if servers and settings.http.drain_timeout_s:  # a second signal cuts it short
                    await asyncio.wait([serving])  # its end sets `stop` too
                    stop.clear()
                    await _first_of(servers[0].drain(), stop.wait(), asyncio.sleep(settings.http.drain_timeout_s))
        with suppress(asyncio.CancelledError):
            await serving


async def _first_of(*work: Coroutine[Any, Any, object]) -> None:
    tasks = list(map(asyncio.create_task, work))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()


async def _raise_failure(models: "ModelManager") -> None:
    raise WarmslotError(await models.failure())


def _exit_if_opening(models: "ModelManager", status: int) -> None:
    """A normal exit would wait for a download's threads."""
    if any(each.is_opening for each in models.models):
        os._exit(status)


async def _listen(server: "HttpServer") -> None:
    for url in server.urls:
        log.info("listening on %s", url)
    await asyncio.Future()


@contextmanager
def _signals_call(stop: Callable[[], None]) -> Iterator[None]:
    """Makes the stop signals call `stop`. Afterwards they are ignored, so a second Ctrl-C does not disturb the exit."""
    loop = asyncio.get_running_loop()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        loop.add_signal_handler(number, stop)
    yield
    for number in numbers:
        loop.remove_signal_handler(number)
        signal.signal(number, signal.SIG_IGN)


def _terminate_on_eof() -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)
