"""Connects this process to a Ray as its driver, and gives every wait for Ray a deadline."""

import asyncio
import logging
import os
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from warmslot.actors.supervision.resources import Resources
from warmslot.actors.transport.token_server import listen_for_devices
from warmslot.errors import StartupError

logger = logging.getLogger("warmslot.runtime")

T = TypeVar("T")

CONNECT_TIMEOUT_S = 10
START_TIMEOUT_S = 300
ANSWER_TIMEOUT_S = 60
CLOSE_TIMEOUT_S = 20
LAST_TIMEOUT_S = 10
"""Leaving Ray may take this much longer after its processes have been ended, if they are ours."""

EXIT_DELAY_S = 3
"""A server that cannot leave its Ray gets this long to report why it stops."""

KEY_VARIABLES = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY")
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


async def within(timeout_s: int, work: Awaitable[T], cause: str) -> T:
    """Awaits the work or times out. It counts ticks, so time for which this process was stopped does not count."""
    task = asyncio.ensure_future(work)
    try:
        for _ in range(timeout_s):
            if (await asyncio.wait([task], timeout=1))[0]:
                return task.result()
        raise StartupError(f"{cause} within {timeout_s} s")
    finally:
        task.cancel()
        await asyncio.wait([task])


async def unless_lost(call: Awaitable[T], loss: asyncio.Future[str], error: type[Exception]) -> T:
    """Awaits the call. If `loss` gets a cause first, it cancels the call and raises `error` with that cause."""
    task = asyncio.ensure_future(call)
    either: list[asyncio.Future[Any]] = [task, loss]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise error(loss.result())
        return task.result()
    finally:
        task.cancel()


class Driver(ABC):
    """A connection to a private Ray or to the user's cluster. A process can have only one at a time."""

    _in_use = False

    def __init__(self) -> None:
        if Driver._in_use or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            raise StartupError("this process is already connected to a Ray, so it cannot start a server of its own")
        Driver._in_use = True
        self._thread = ThreadPoolExecutor(1, "ray-driver")

    def begin_early(self, work: Callable[[], None]) -> None:  # noqa: B027 - a joined cluster starts its own workers
        """Asks, before `start`, that the first actor's process call `work` while Ray starts. A Ray may decline."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def lost(self) -> None:
        """Waits until Ray itself dies."""

    @abstractmethod
    def listen(self) -> socket.socket:
        """Returns a listening socket that this Ray's actors can reach."""

    @abstractmethod
    def nodes(self) -> list[Resources]:
        """Returns each node's resources that replicas may reserve. It can block."""

    @abstractmethod
    def prepare_actor(self, may_download: bool) -> dict[str, Any]:
        """Readies Ray for a new actor, and returns the options that keep secrets out of that actor's environment."""

    async def ask(self, work: Callable[[], T]) -> T:
        """Makes a blocking call to Ray's head, for which Ray itself would wait forever."""
        return await within(ANSWER_TIMEOUT_S, self.in_thread(work), "the head of Ray did not answer")

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Runs a blocking call to Ray. There is one thread, so closing waits for a call whose caller was cancelled."""
        return await asyncio.wrap_future(self._thread.submit(work))

    async def close(self) -> None:
        """Leaves Ray, which then ends every actor and placement group that this process has made."""
        leaving = asyncio.wrap_future(self._thread.submit(_leave_ray))
        try:
            with suppress(StartupError):
                await within(CLOSE_TIMEOUT_S, asyncio.shield(leaving), "")
        finally:
            await self._end_processes()  # this also frees a call that waits for a frozen process
            self._thread.shutdown(wait=False)
            Driver._in_use = False
        try:
            await within(LAST_TIMEOUT_S, leaving, "Ray did not let this process leave")
        except StartupError as error:  # a normal exit would wait for it too
            logger.warning("%s", error)
            threading.Timer(EXIT_DELAY_S, os._exit, [1]).start()

    async def _end_processes(self) -> None:  # noqa: B027 - a joined cluster's processes are not ours
        """Ends Ray's own processes."""


def skip_foreign_serializers() -> None:
    """Ray would import pydantic, starlette and pyarrow into each process, to send types that we never send."""
    from ray.util import serialization_addons

    serialization_addons.apply = lambda serialization_context: None


def _leave_ray() -> None:
    if ray := sys.modules.get("ray"):
        ray.shutdown()


class JoinedRay(Driver):
    """The user's cluster, of which this machine is a node."""

    def __init__(self, address: str, token_port: int) -> None:
        super().__init__()
        self._address, self._token_port = address, token_port

    async def start(self) -> None:
        await within(START_TIMEOUT_S, self.in_thread(self._connect), f"cannot join the Ray cluster at {self._address}")

    async def lost(self) -> None:
        """Never returns, since Ray itself ends a driver whose head stays away."""
        await asyncio.Future()

    def listen(self) -> socket.socket:
        from ray.util import get_node_ip_address

        return listen_for_devices(get_node_ip_address(), self._token_port)

    def nodes(self) -> list[Resources]:
        import ray

        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def prepare_actor(self, may_download: bool) -> dict[str, Any]:
        """An actor would inherit the variables of its job and its node. Ray can override them, but not remove them."""
        names = KEY_VARIABLES if may_download else KEY_VARIABLES + TOKEN_VARIABLES
        return {"runtime_env": {"env_vars": dict.fromkeys(names, "")}}

    def _connect(self) -> None:
        os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # calls to replaced actors fail unread
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it would print a stack on SIGTERM
        import ray

        host, _, port = self._address.rpartition(":")
        try:
            if host:  # Ray would try for minutes
                socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
            ray.init(self._address, logging_level=logging.ERROR)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise StartupError(f"cannot join the Ray cluster at {self._address}: {cause}") from error
