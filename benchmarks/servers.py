"""Starts a server, ours or the peer, for the length of a measurement."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from warmslot.bench.endpoint import BenchError, Endpoint

WARMSLOT = (sys.executable, "-m", "warmslot", "serve")


@dataclass(frozen=True)
class Running:
    endpoint: Endpoint
    pid: int
    start_s: float  # from the command to the first good /health

    def processes(self) -> list[psutil.Process]:
        first = psutil.Process(self.pid)
        return [first, *first.children(recursive=True)]

    def suspend(self) -> None:
        for process in self.processes():
            process.suspend()

    def resume(self) -> None:
        for process in self.processes():
            process.resume()
        time.sleep(0.3)  # lets its overdue timers run


@contextmanager
def running(command: Sequence[str]) -> Iterator[Running]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped then too
    port = _free_port()
    endpoint = Endpoint(f"http://127.0.0.1:{port}")
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    began = time.perf_counter()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not _healthy(endpoint):
                if process.poll() is not None:
                    log.seek(0)
                    raise BenchError(f"{' '.join(command)} failed:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.02)
            yield Running(endpoint, process.pid, time.perf_counter() - began)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _healthy(endpoint: Endpoint) -> bool:
    try:
        endpoint.json("/health")
    except BenchError:
        return False
    return True
