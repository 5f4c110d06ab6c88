"""Runs one rank of a model. The process ends with its parent, and at any error, which the parent notices."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from warmslot.errors import StartupError
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.interface import ModelRunner
from warmslot.loading.builder import build_runner
from warmslot.loading.offload import Offload
from warmslot.loading.parallel.pipeline import with_transport
from warmslot.loading.parallel.processes import Call, Load
from warmslot.speculative.building import drafter_ops, drafter_sizes


def build_runners(load: Load) -> list[ModelRunner]:
    """Returns the model's runner, and that of an assistant if the rank has a shard of one."""
    offload, settings, group = Offload.of(load.weights, load.settings), load.settings, load.group
    ops = offload.device_ops() if offload.weights.shard else with_transport(offload.device_ops(), group)
    runner = build_runner(ops, offload.device_kv, load.limits, settings, group=group)
    if not (drafter := offload.weights.drafter) or not drafter.shard:
        return [runner]
    ops, sizes = drafter_ops(drafter, offload.device_layers), drafter_sizes(drafter, load.limits, offload.device_layers)
    return [runner, build_runner(ops, *sizes, settings, beside=runner, group=group)]


def serve(parent: Connection, calls: SimpleQueue[Call]) -> None:
    try:
        runners = build_runners(load := calls.get().arguments[0])
    except StartupError as error:
        parent.send(error)
        threading.Event().wait()
    parent.send(runners[0].numerics)
    calls.get()  # the call to join, which comes once all ranks have loaded
    parent.send(None)
    load.join()
    in_flight = dict.fromkeys(runners, 0)

    def collect(runner: ModelRunner, left: int) -> None:
        while in_flight[runner] > left:
            runner.collect()
            in_flight[runner] -= 1

    while True:
        method, arguments, number = calls.get()
        runner = runners[number]
        if method == "ping":
            collect(runner, 0)
            parent.send(None)
            continue
        if method in ("submit", "submit_forward"):
            collect(runner, runner.steps_in_flight - 1)
            in_flight[runner] += 1
        if isinstance(answer := getattr(runner, method)(*arguments), bytes):
            parent.send(answer)


def _read_calls(parent: Connection, calls: SimpleQueue[Call]) -> None:
    """Reads during a step too, so the parent never waits to send, and its end ends even a step that never would."""
    with suppress(EOFError, OSError):
        while True:
            calls.put(parent.recv())
    os._exit(0)


def main() -> None:
    parent, calls = Connection(int(sys.argv[1])), SimpleQueue[Call]()
    threading.Thread(target=_read_calls, args=(parent, calls), daemon=True).start()
    try:
        serve(parent, calls)
    except (DeviceLostError, ConnectionError):
        pass  # the parent reports it
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
