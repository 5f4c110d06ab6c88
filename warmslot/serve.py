"""A server's life: bind, open the model, start the actors, serve, and stop cleanly at any point of that.

Heavy modules are imported as their stage begins, so that a taken port or a bad model is reported without them.
"""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

from warmslot.errors import WarmslotError
from warmslot.settings import Settings

if TYPE_CHECKING:
    from warmslot.models.model import Model

log = logging.getLogger("warmslot.serve")


def serve(settings: Settings) -> None:
    """Returns once asked to stop, with no process left. Raises WarmslotError if it cannot start or go on."""
    if settings.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"  # huggingface_hub reads it at import
    asyncio.run(_serve_until_stopped(settings))


async def _serve_until_stopped(settings: Settings) -> None:
    stop = asyncio.Event()
    _on_stop_request(settings, stop.set)
    # The stack belongs to this task, which nothing cancels, so a second Ctrl-C cannot cut the cleanup short.
    async with AsyncExitStack() as cleanup:
        serving = asyncio.create_task(_serve(settings, cleanup))
        serving.add_done_callback(lambda _: stop.set())
        await stop.wait()
        if serving.cancel():
            log.info("stopping")
        with suppress(asyncio.CancelledError):
            await serving


def _on_stop_request(settings: Settings, stop: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop)
    loop.add_signal_handler(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        loop.add_signal_handler(signal.SIGHUP, stop)
    if settings.stop_on_eof:
        threading.Thread(target=_terminate_on_eof, daemon=True).start()


def _terminate_on_eof() -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)


async def _serve(settings: Settings, cleanup: AsyncExitStack) -> None:
    from warmslot.api.server import HttpServer

    backend = await cleanup.enter_async_context(AsyncExitStack())  # closes after the server that uses it
    server = await HttpServer.bind(settings)
    cleanup.push_async_callback(server.close)
    model = await _open_model(settings)

    from warmslot.engine.loading import plan_capacity

    capacity = plan_capacity(model.weights, settings)

    from warmslot.actors.runtime import Runtime

    runtime = await Runtime.start(model.weights, capacity, settings)
    backend.push_async_callback(runtime.close)
    server.ready(model, capacity, runtime)
    log.info("listening on %s", server.url)
    raise WarmslotError(await runtime.failure())


async def _open_model(settings: Settings) -> "Model":
    from warmslot.models.model import open_model

    try:
        return await asyncio.to_thread(open_model, settings)
    except asyncio.CancelledError:
        # A normal exit would wait for a download's threads, and there is no other process to end yet.
        os._exit(0)
