"""Forks Ray's worker processes from one that has imported Ray and the actors. It runs on Linux only.

A worker that starts anew takes about 0.4 s of CPU and 50 MB to import the same modules again. So the raylet's command
for a worker is `fork_client.py`, which hands its arguments to this server and exits. The raylet knows a worker by the
id in those arguments and by the pid that it registers, so it treats the fork as its own.
"""

import ctypes
import gc
import io
import marshal
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from ray._private.ray_constants import LOG_PREFIX_ACTOR_NAME, LOG_PREFIX_JOB_ID
from ray._private.workers.default_worker import initialize_default_worker

from warmslot.actors.ray_host.driver import skip_foreign_serializers
from warmslot.actors.ray_host.fork_client import EARLY_WORK_FILE, SOCKET_FILE

PR_SET_PDEATHSIG = 1
OOM_SCORE = "1000"
"""The raylet gives its workers this score, so the kernel ends an actor, which is replaced, before any other process."""

SHARED_MODULES = ("warmslot.actors.scheduler", "warmslot.actors.slot", "warmslot.actors.device")


class _ServerLog(io.TextIOWrapper):
    """The server's stderr, without the lines that a worker writes for Ray's log monitor."""

    def write(self, text: str) -> int:
        return len(text) if text.startswith((LOG_PREFIX_JOB_ID, LOG_PREFIX_ACTOR_NAME)) else super().write(text)


def start(folder: Path, stderr: int) -> None:
    """Forks the server. This process must not have started a thread, or connected to Ray.

    If the folder has early work, the first worker begins it at once, and writes its log to the descriptor `stderr`.
    """
    with socket.create_server(str(folder / SOCKET_FILE), family=socket.AF_UNIX) as listener:
        if _fork():
            _serve(listener, folder / EARLY_WORK_FILE, stderr)
    os.close(stderr)


def _serve(listener: socket.socket, early_work: Path, stderr: int) -> NoReturn:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the front end takes the end of the head's stdout for a death
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # or the raylet would take a dead worker's zombie for alive
    for module in SHARED_MODULES:
        import_module(module)
    skip_foreign_serializers()
    gc.freeze()  # a collection writes to each object that it walks, which would copy the shared pages
    early_worker = _fork_early_worker(listener, early_work, stderr) if early_work.exists() else None
    os.close(stderr)
    while True:
        if not (request := _receive(listener.accept()[0])):
            continue
        is_taken, early_worker = early_worker and _hand_over(request, early_worker), None
        if not is_taken and _fork_worker(listener):
            _run_worker(request)


def _fork_early_worker(listener: socket.socket, early_work: Path, stderr: int) -> socket.socket:
    """Returns the socket on which the worker waits for the raylet's first request."""
    ours, theirs = socket.socketpair()
    if _fork_worker(listener):
        ours.close()
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as Ray would, before the work imports numpy
        work = pickle.loads(early_work.read_bytes())
        early_work.unlink()
        sys.stderr = log = _ServerLog(os.fdopen(stderr, "wb"), errors="backslashreplace", line_buffering=True)
        os.set_inheritable(stderr, False)
        work()
        _run_worker(_receive(theirs), log)
    theirs.close()
    return ours


def _hand_over(request: bytes, worker: socket.socket) -> bool:
    """Returns False if the worker has died."""
    with worker, suppress(OSError):
        worker.sendall(request)
        return True
    return False


def _receive(connection: socket.socket) -> bytes:
    with connection, connection.makefile("rb") as file:
        return file.read()


def _fork() -> bool:
    """Returns True in the child, which the kernel ends when its parent dies."""
    parent = os.getpid()
    if os.fork():
        return False
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    return True


def _fork_worker(listener: socket.socket) -> bool:
    """Returns True in the child, after giving it what the raylet gives to a process that it starts."""
    try:
        if not _fork():
            return False
    except OSError as error:  # the raylet asks again, whereas this server's death would end every actor
        print(f"cannot fork a worker: {error}", file=sys.stderr)
        return False
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # the raylet kills a dead worker's whole group
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(OOM_SCORE)
    return True


def _run_worker(request: bytes, log: _ServerLog | None = None) -> NoReturn:
    arguments, variables = marshal.loads(request)
    # Ray finds the room for a process's title from the first variable, so those that are unchanged stay in place.
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
    # The language is meant for Ray's script that sets up a runtime environment, whose place the client has taken.
    _, worker = initialize_default_worker([each for each in arguments if each != "--language=PYTHON"])
    sys.stderr = log or sys.stderr  # Ray has replaced it
    worker.main_loop()
    sys.exit()
