"""Starts the front ends, watches them, and replaces any that dies or freezes."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from warmslot.api.app_state import AppState, SharedState
from warmslot.api.front_ends.calls import PROCESS_MODULE, FrontEndCalls, Start, Welcome
from warmslot.api.front_ends.driver import DriverCalls, ask_each
from warmslot.api.front_ends.link import Link, LinkLostError
from warmslot.api.http.site import Site
from warmslot.api.monitoring.activity import Overview
from warmslot.api.monitoring.trace_file import TraceFile
from warmslot.api.router.manager import ModelManager
from warmslot.errors import StartupError, WarmslotError

log = logging.getLogger("warmslot.serve")

START_TIMEOUT_S = 660
"""A front end may be silent for this long before its first word, since Ray may have to install a job's packages."""

CLOSE_TIMEOUT_S = 5
MAX_BACKOFF_S = 10


class DriverState(SharedState):
    """The shared state in a driver that has front ends."""

    def __init__(self, trace: TraceFile) -> None:
        super().__init__(trace)
        self.front_ends: set[DriverCalls] = set()

    async def gather_metrics(self) -> None:
        await ask_each(self.front_ends, lambda each: each.link.ask(FrontEndCalls.report_metrics))

    async def activities(self, app: AppState, tenant: bytes) -> list[Overview]:
        async def part(front_end: DriverCalls) -> Overview | None:
            key = front_end.key_of(app)
            return None if key is None else await front_end.link.ask(FrontEndCalls.overview, key, tenant)

        return [*await super().activities(app, tenant), *filter(None, await ask_each(self.front_ends, part))]


class FrontEndPool:
    def __init__(
        self, models: ModelManager, state: DriverState, site: Site, listeners: Sequence[socket.socket]
    ) -> None:
        """Front ends on this machine share the listeners, so no client is refused while one is down."""
        self._models, self._running, self._site, self._listeners = models, state.front_ends, site, listeners
        self._settings, wanted = models.settings, models.settings.http.front_ends
        self._nodes = [""] * wanted if isinstance(wanted, int) else list(wanted)
        self._tasks: list[asyncio.Task[None]] = []
        self._is_closing = False

    async def start(self) -> list[str]:
        """Returns the URLs of those that listen on their own. Raises if any cannot start."""
        started = [asyncio.get_running_loop().create_future() for _ in self._nodes]
        self._tasks = [asyncio.create_task(self._keep_alive(at + 1, each)) for at, each in enumerate(started)]
        return [url for urls in await asyncio.gather(*started) for url in urls]

    async def drain(self) -> None:
        self._is_closing = True
        await asyncio.gather(*(each.link.ask(FrontEndCalls.drain) for each in self._running), return_exceptions=True)

    async def close(self) -> None:
        self._is_closing = True
        if closings := [each.link.ask(FrontEndCalls.close) for each in self._running]:
            await asyncio.wait(closings, timeout=CLOSE_TIMEOUT_S)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_alive(self, number: int, first_start: asyncio.Future[list[str]]) -> None:
        node, failed_starts = self._nodes[number - 1], 0
        name = f"front end {number}" + f" on node {node}" * bool(node)
        while not self._is_closing:
            front_end = DriverCalls(number, self._models, self._site, self._running)
            try:
                async with self._launched(front_end.link, node) as token_host:
                    self._running.add(front_end)
                    watching = asyncio.create_task(self._watch(front_end.link))
                    try:
                        welcome = Welcome(self._settings.updated(hf_token=""), number, token_host)
                        urls = await front_end.link.ask(FrontEndCalls.start, welcome)
                        if first_start.done():
                            log.info("%s is ready", name)
                        else:
                            first_start.set_result(urls)
                        failed_starts = -1
                        cause = await watching
                    finally:
                        watching.cancel()
                        self._running.discard(front_end)
                        front_end.end()
            except (WarmslotError, OSError) as error:
                cause = "it died as it started" if isinstance(error, LinkLostError) else str(error)
            if not first_start.done():
                first_start.set_exception(StartupError(f"{name}: {cause}"))
                return
            if not self._is_closing:
                log.warning("%s is lost: %s; starting another", name, cause)
            failed_starts += 1
            await asyncio.sleep(min(2**failed_starts - 1, MAX_BACKOFF_S))

    async def _watch(self, link: Link) -> str:
        """Returns why the front end was lost. Its probe also fetches the metrics, so few are lost with it."""
        device_timeout_s, silent_s, probe = self._settings.hardware.device_timeout_s, 0, None
        timeout_s = START_TIMEOUT_S
        while not (await asyncio.wait([link.lost], timeout=1))[0]:
            if link.has_heard:
                link.has_heard, silent_s, timeout_s = False, 0, device_timeout_s
            elif 0 < timeout_s <= (silent_s := silent_s + 1):
                link.close()
                return f"it has not answered for {timeout_s} s (see --device-timeout)"
            if not probe or probe.done():
                probe = link.ask(FrontEndCalls.report_metrics)
        return "its process died"

    def _launched(self, link: Link, node: str) -> AbstractAsyncContextManager[str]:
        """Runs a front end's process within the block, which gets the address at which devices can reach it."""
        return self._on_node(link, node) if node else self._on_this_machine(link)

    @asynccontextmanager
    async def _on_this_machine(self, link: Link) -> AsyncIterator[str]:
        from ray.util import get_node_ip_address

        from warmslot.actors.front_end import FrontEndProcess

        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: link, ours)
        with theirs:
            start = Start(theirs.fileno(), tuple(each.fileno() for each in self._listeners))
            process = FrontEndProcess(PROCESS_MODULE, start, [theirs.fileno(), *start.listeners])
        try:
            yield get_node_ip_address() if self._settings.cluster.ray_address else "127.0.0.1"
        finally:
            process.kill()

    @asynccontextmanager
    async def _on_node(self, link: Link, name: str) -> AsyncIterator[str]:
        from warmslot.actors.front_end import run_on_node

        host = self._models.host
        assert host
        credentials, revoke = host.token_server.issue(link)
        try:
            async with run_on_node(host.driver, name, PROCESS_MODULE, Start(credentials), link.close) as address:
                yield address
        finally:
            revoke()
