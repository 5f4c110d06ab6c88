"""A server's life: bind, open the model, start the actors, serve, and stop cleanly at any point of that.

Heavy modules are imported as their stage begins, so that a taken port or a bad model is reported without them.
"""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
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
    if settings.stop_on_eof:
        threading.Thread(target=_terminate_on_eof, daemon=True).start()
    # The stack belongs to this task, which nothing cancels, so a stop cannot cut the cleanup short.
    async with AsyncExitStack() as cleanup:
        serving = asyncio.create_task(_serve(settings, cleanup))
        serving.add_done_callback(lambda _: stop.set())
        with _signals_call(stop.set):
            await stop.wait()
        if serving.cancel():
            log.info("stopping")
        with suppress(asyncio.CancelledError):
            await serving


@contextmanager
def _signals_call(stop: Callable[[], None]) -> Iterator[None]:
    """After the block they are ignored, so that a second Ctrl-C does not disturb the exit."""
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


async def _serve(settings: Settings, cleanup: AsyncExitStack) -> None:
    from warmslot.api.server import HttpServer

    backend = await cleanup.enter_async_context(AsyncExitStack())  # closes after the server that uses it
    server = await HttpServer.bind(settings)
    cleanup.push_async_callback(server.close)
    model = await _open_model(settings)

    from warmslot.api.constraints import check_flags
    from warmslot.devices import choose_device
    from warmslot.grammars.vocabulary import Vocabulary

    vocabulary = Vocabulary.of(model.tokenizer)
    await asyncio.to_thread(check_flags, settings, vocabulary)
    settings, capacity = await choose_device(model.weights, settings)

    from warmslot.actors.runtime import Runtime

    runtime = await Runtime.start(model.weights, capacity, settings, vocabulary)
    backend.push_async_callback(runtime.close)
    server.ready(settings, model, capacity, runtime)
    log.info("listening on %s", server.url)
    raise WarmslotError(await runtime.failure())


async def _open_model(settings: Settings) -> "Model":
    from warmslot.models.model import open_model

    try:
        return await asyncio.to_thread(open_model, settings)
    except asyncio.CancelledError:
        # A normal exit would wait for a download's threads, and there is no other process to end yet.
        os._exit(0)
