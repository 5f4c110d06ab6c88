"""Starts a private Ray on this machine's loopback, and connects this process to it."""

import asyncio
import fcntl
import logging
import os
import pickle
import secrets
import shutil
import signal
import site
import socket
import stat
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from warmslot.actors.ray_host.driver import (
    KEY_VARIABLES,
    START_TIMEOUT_S,
    TOKEN_VARIABLES,
    Driver,
    skip_foreign_serializers,
    within,
)
from warmslot.actors.ray_host.fork_client import EARLY_WORK_FILE, SOCKET_FILE
from warmslot.actors.ray_host.timers import OWN_RAY_VARIABLE
from warmslot.actors.supervision.resources import Resources
from warmslot.actors.transport.token_server import STDERR
from warmslot.errors import StartupError

logger = logging.getLogger("warmslot.runtime")

MAX_TEMP_PATH_BYTES = 64
"""This limit leaves room for our folder and a name in the 104 bytes that a Unix socket's path may have."""

HEAD_EXIT_TIMEOUT_S = 20

BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
"""Ray does not probe for cloud metadata if its home folder holds a file of this name."""

CACHE_VARIABLES = ("LLAMA_CACHE", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
"""These variables may hold a path that starts with `~`, which in an actor would name Ray's home."""


class LocalRay(Driver):
    """A Ray whose head runs in a session of its own, out of Ctrl-C's reach, and ends it all when its stdin closes."""

    folder: Path  # private to the user, and removed on closing

    def __init__(self, cpus: int = 0, gpus: Sequence[str] = (), store_bytes: int = 0) -> None:
        """Ray may assign these CPUs and GPUs to replicas."""
        self.folder = _private_folder()
        try:
            super().__init__()
        except StartupError:
            shutil.rmtree(self.folder)
            raise
        self._cpus, self._gpus = cpus, gpus
        self._resources = [str(count) for count in (cpus, len(gpus), store_bytes)]
        self._head: asyncio.subprocess.Process | None = None
        self._users_variables = _replace_ray_variables(_driver_variables())
        self._descriptors = ExitStack()
        self._sockets: dict[Path, str] = {}  # each socket's second path, which works after the first is deleted

    def begin_early(self, work: Callable[[], None]) -> None:
        if sys.platform == "linux":
            with suppress(OSError):  # if the folder is full, Ray's own start reports it
                (partial := self.folder / f"{EARLY_WORK_FILE}.part").write_bytes(pickle.dumps(work))
                partial.replace(self.folder / EARLY_WORK_FILE)

    async def start(self) -> None:
        await within(START_TIMEOUT_S, self._start(), "Ray did not start")
        self._logs = (self.folder / "ray/session_latest/logs").resolve()
        self._hold_socket(self.folder / "ray/raylet")
        self._hold_socket(self.folder / "ray/store")
        if sys.platform == "linux":
            self._hold_socket(self.folder / SOCKET_FILE)
        self._lock_folder()

    async def _start(self) -> None:
        shown = {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus)} if self._gpus else {}
        log = self.folder / "head.log"
        with log.open("wb") as stderr, os.fdopen(os.dup(STDERR), "wb") as own_stderr:
            arguments = str(self.folder), str(own_stderr.fileno()), *self._resources
            self._head = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "warmslot.actors.ray_host.head", *arguments),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=stderr,
                env=_head_environment(self.folder) | shown,
                start_new_session=True,
                pass_fds=[own_stderr.fileno()],
            )
        await self.in_thread(_import_ray)
        assert self._head.stdout
        address = (await self._head.stdout.readline()).decode().strip()
        if not address:
            last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise StartupError(f"Ray did not start: {last_words or 'its head was killed'}")
        await self.in_thread(lambda: _connect(address))

    async def lost(self) -> None:
        """Waits until one of Ray's own processes dies. Ray would take that for a slow network, and wait."""
        assert self._head and self._head.stdout
        await self._head.stdout.read()

    def nodes(self) -> list[Resources]:
        return [{"CPU": self._cpus, "GPU": len(self._gpus)}]

    def listen(self) -> socket.socket:
        try:
            listener = socket.create_server(str(path := self.folder / "tokens"), family=socket.AF_UNIX)
        except OSError as error:
            raise StartupError(f"cannot listen in {self.folder}: {error.strerror}") from error
        self._hold_socket(path)
        return listener

    def prepare_actor(self, may_download: bool) -> dict[str, Any]:
        """A new actor finds Ray through the folder, which may have been deleted. It inherits no secrets to hide."""
        try:
            self._restore_folder()
        except OSError as error:
            raise StartupError(f"Ray's folder {self.folder} was deleted, and cannot be restored: {error}") from error
        return {}

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            self._descriptors.close()
            shutil.rmtree(self.folder, ignore_errors=True)
            _replace_ray_variables(self._users_variables)

    async def _end_processes(self) -> None:
        if self._head:
            assert self._head.stdin
            self._head.stdin.close()
            try:
                await asyncio.wait_for(self._head.wait(), HEAD_EXIT_TIMEOUT_S)
            except TimeoutError:
                with suppress(ProcessLookupError):
                    os.killpg(self._head.pid, signal.SIGKILL)
                await self._head.wait()

    def _open(self, path: Path, flags: int) -> int:
        self._descriptors.callback(os.close, descriptor := os.open(path, flags))
        return descriptor

    def _lock_folder(self) -> None:
        """systemd-tmpfiles, which deletes old files in /tmp, leaves a locked folder alone."""
        with suppress(OSError):
            fcntl.flock(self._open(self.folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _hold_socket(self, path: Path) -> None:
        """On Linux a socket whose file is deleted can still be reached through a descriptor of that file."""
        self._sockets[path] = ""
        if sys.platform == "linux":
            with suppress(OSError):
                self._sockets[path] = f"/proc/{os.getpid()}/fd/{self._open(path, os.O_PATH)}"

    def _restore_folder(self) -> None:
        if not self.folder.exists():
            self.folder.mkdir(0o700, parents=True)
            self._lock_folder()
        status = self.folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError("what now has its name is not a private folder of this user")
        if not (bootstrap := self.folder / BOOTSTRAP_FILE).exists():
            bootstrap.write_text("{}\n")
        self._logs.mkdir(parents=True, exist_ok=True)
        if lost := [path for path in self._sockets if not path.exists()]:
            for path in lost:
                if not self._sockets[path]:
                    raise FileNotFoundError(f"its socket {path.name} is gone")
                path.symlink_to(self._sockets[path])
            logger.warning("Ray's folder %s was deleted, and has been restored", self.folder)


def _private_folder() -> Path:
    try:
        parent = tempfile.gettempdir()
        is_short = len(os.fsencode(parent)) <= MAX_TEMP_PATH_BYTES
        folder = Path(tempfile.mkdtemp(prefix="warmslot-", dir=parent if is_short else "/tmp"))
        (folder / BOOTSTRAP_FILE).write_text("{}\n")
    except OSError as error:
        raise StartupError(f"cannot make a temporary folder for Ray: {error}") from error
    return folder


@cache
def _driver_variables() -> dict[str, str]:
    """Ray reads the token once in a process's life, so every Ray that the process starts gets the same."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # selects the loopback, on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the current folder
        "RAY_ENABLE_AUTO_CONNECT": "0",  # a call after closing must not start another Ray
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would print a stack on SIGTERM
        "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # calls to actors that have been replaced fail unread
    }


def _replace_ray_variables(variables: dict[str, str]) -> dict[str, str]:
    """Returns the variables that were set before. A user's are meant for their own cluster, and could lead us to it."""
    replaced = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("RAY_")}
    os.environ.update(variables)
    return replaced


def _head_environment(folder: Path) -> dict[str, str]:
    """Returns what actors inherit. Their home is private, but they must find the user's caches and code."""
    try:
        home = Path.home()
    except RuntimeError:  # a container's user may have none
        home = folder
    return {
        **{name: value for name, value in os.environ.items() if name not in KEY_VARIABLES + TOKEN_VARIABLES},
        **{name: os.path.expanduser(os.environ[name]) for name in CACHE_VARIABLES if name in os.environ},  # noqa: PTH111
        "HOME": str(folder),
        OWN_RAY_VARIABLE: "1",
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(home / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


def _import_ray() -> None:
    hook = sys.excepthook
    from ray._private import ray_constants

    sys.excepthook = hook
    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before its variable was set
    skip_foreign_serializers()


def _connect(address: str) -> None:
    """Off the main thread, `ray.init` leaves the signal handlers alone."""
    import ray
    from ray._private.worker import global_worker
    from ray.job_config import JobConfig

    # Any other kind of Ray job puts the current folder first on its actors' import path.
    job_config = JobConfig(_client_job=True)
    try:
        ray.init(address, job_config=job_config, logging_level=logging.CRITICAL, log_to_driver=False)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot connect to the local Ray: {error!r}") from error
    # Ends the thread that prints Ray's own report of each dead actor.
    global_worker.threads_stopped.set()
    global_worker.gcs_error_subscriber.close()  # type: ignore[attr-defined]
