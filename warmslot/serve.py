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
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from warmslot.actors.ray_host.job import STOP_VARIABLE, is_ray_job
from warmslot.collector import rare_collections
from warmslot.errors import WarmslotError
from warmslot.settings import Settings

if TYPE_CHECKING:
    from warmslot.actors.supervision.runtime import Runtime
    from warmslot.api.http.server import HttpServer
    from warmslot.loading.model import Model

log = logging.getLogger("warmslot.serve")


Use = Callable[["HttpServer", "Runtime"], Coroutine[Any, Any, None]]
"""This is called once the server is ready, and the server stops when it returns."""

IsNeeded = Callable[["Model"], Coroutine[Any, Any, bool]]
"""This is called once the model is open. If it returns False, no actor starts and the server stops."""


def serve(settings: Settings, use: Use | None = None, is_needed: IsNeeded | None = None) -> None:
    """Returns once asked to stop, with no process left. Raises WarmslotError if it cannot start or go on."""
    asyncio.run(_serve_until_stopped(settings, use or _listen, is_needed))


async def _serve_until_stopped(settings: Settings, use: Use, is_needed: IsNeeded | None) -> None:
    stop, servers = asyncio.Event(), list["HttpServer"]()
    if settings.stop_on_eof:
        threading.Thread(target=_terminate_on_eof, daemon=True).start()

    async def run() -> None:
        with rare_collections():
            from warmslot.api.http.server import HttpServer

            backend = await cleanup.enter_async_context(AsyncExitStack())  # closes after the server that uses it
            server = await HttpServer.bind(settings)
            cleanup.push_async_callback(server.close)
            model = await _open_model(settings, server, stop_status=0 if use is _listen else 1)
            if is_needed and not await is_needed(model):
                return
            if is_ray_job() and settings.cluster.ray_address and use is _listen and not settings.http.drain_timeout_s:
                log.warning("`ray job stop` will cut requests and saves short: set %s to 150 or more", STOP_VARIABLE)
            runtime = await _start(settings, model, server, backend)
        servers.append(server)
        await _first_of(use(server, runtime), _raise_failure(runtime))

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


async def _raise_failure(runtime: "Runtime") -> None:
    raise WarmslotError(await runtime.failure())


async def _listen(server: "HttpServer", runtime: "Runtime") -> None:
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


async def _start(settings: Settings, model: "Model", server: "HttpServer", backend: AsyncExitStack) -> "Runtime":
    from warmslot.api.pipeline.constraints import check_flags
    from warmslot.loading.devices import choose_device
    from warmslot.structured.vocabulary import Vocabulary

    server.prepare(settings, model)
    vocabulary = Vocabulary.of(model.tokenizer)
    await asyncio.to_thread(check_flags, settings.defaults, vocabulary)
    limits = None
    if settings.cluster.is_lone:
        chosen, limits = await choose_device(model.weights, settings.for_device())
        settings = replace(settings, hardware=chosen.hardware, assigned=chosen.assigned)

    from warmslot.actors.supervision.runtime import Runtime

    runtime = await Runtime.start(model.weights, limits, settings, vocabulary, model.path, loads_early=True)
    backend.push_async_callback(runtime.close)
    server.ready(replace(settings, hardware=runtime.settings.hardware), model, runtime.limits, runtime)
    return runtime


async def _open_model(settings: Settings, server: "HttpServer", stop_status: int) -> "Model":
    from warmslot.loading.model import open_model

    try:
        return await asyncio.to_thread(open_model, settings)
    except asyncio.CancelledError:
        # A normal exit would wait for a download's threads, and there is no other process to end yet.
        await server.close()
        os._exit(stop_status)
