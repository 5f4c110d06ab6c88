"""Runs one pipeline-parallel stage. The process ends with its parent, and at any error, which the parent notices."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from warmslot.errors import StartupError
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.split import row_count, with_rows
from warmslot.loading.builder import build_runner
from warmslot.loading.offload import Offload
from warmslot.loading.pipeline_parallel import StageLink
from warmslot.models.architecture import passed_rows
from warmslot.settings import DeviceSettings

Join = Callable[[], StageLink]


def serve(parent: Connection, offload: Offload, limits: EngineLimits, settings: DeviceSettings, join: Join) -> None:
    try:
        runner = build_runner(ops := offload.device_ops(), offload.device_kv, limits, settings)
    except StartupError as error:
        parent.send(error)
        return
    parent.send(runner.numerics)
    stream, link = passed_rows(ops), join()
    while True:
        method, arguments = parent.recv()
        if method == "step":
            (batch,) = arguments
            runner.run(with_rows(batch, link.receive(row_count(batch))) if link.rank else batch)
            link.send(runner.read(stream, row_count(batch)))
        elif method == "ping":
            parent.send(b"")
        elif (answer := getattr(runner, method)(*arguments)) is not None:
            parent.send(answer)


def _exit_with_parent() -> None:
    """Ends the process when the parent closes its stdin, even during a step that never ends."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError), Connection(int(sys.argv[1])) as connection:
        serve(connection, *connection.recv()[1])
    os._exit(0)
