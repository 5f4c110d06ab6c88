"""This process's connection to a Ray."""

import asyncio
import logging
import os
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmslot.errors import StartupError
from warmslot.scheduling.seats import Resources

T = TypeVar("T")

CONNECT_TIMEOUT_S = 10


class Driver(ABC):
    _in_use = False

    def __init__(self) -> None:
        if Driver._in_use or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            raise StartupError("this process is already connected to a Ray, so it cannot start a server of its own")
        Driver._in_use = True
        self._thread = ThreadPoolExecutor(1, "ray-driver")

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def lost(self) -> None:
        """Returns if Ray itself has died."""

    @abstractmethod
    def listen(self) -> socket.socket:
        """Where this Ray's actors can reach it."""

    @abstractmethod
    def nodes(self) -> list[Resources]:
        """What replicas may take. It can block."""

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For Ray's blocking calls. There is one thread, so closing waits for a call whose caller was cancelled."""
        return await asyncio.wrap_future(self._thread.submit(work))

    async def close(self) -> None:
        """Ray then ends every actor and placement group that this process has made."""
        try:
            if ray := sys.modules.get("ray"):
                await self.in_thread(lambda: ray.shutdown())
        finally:
            self._thread.shutdown()
            Driver._in_use = False


class JoinedRay(Driver):
    """The user's cluster, of which this machine is a node."""

    def __init__(self, address: str, token_port: int) -> None:
        super().__init__()
        self._address, self._token_port = address, token_port

    async def start(self) -> None:
        await self.in_thread(self._connect)

    async def lost(self) -> None:
        """Ray ends a driver whose head stays away."""
        await asyncio.Future()

    def listen(self) -> socket.socket:
        from ray.util import get_node_ip_address

        host = get_node_ip_address()
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, self._token_port), family=family)
        except OSError as error:
            raise StartupError(f"cannot listen on --token-port {self._token_port}: {error.strerror}") from error

    def nodes(self) -> list[Resources]:
        import ray

        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def _connect(self) -> None:
        os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # of calls to actors that have been replaced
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
