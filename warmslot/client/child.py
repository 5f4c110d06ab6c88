"""Runs `warmslot serve` as a child process, which keeps Ray out of the caller's."""

import asyncio
import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from warmslot.actors.ray_host.job import JOB_VARIABLE
from warmslot.errors import ERROR_PREFIX, StartupError

log = logging.getLogger("warmslot.server")

_STOP_TIMEOUT_S = 30
_READY = re.compile(r"[\d:]+ I listening on ((?:https?|unix)://.+)")


class ChildServer:
    """A server that stops when its standard input closes, so it cannot outlive this process."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "warmslot", "serve", "--stop-on-eof", "--port", "0", *flags],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            # Even inside a Ray job it has a Ray of its own, unless a flag says otherwise.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), JOB_VARIABLE: ""},
            start_new_session=True,  # what Ctrl-C means is up to the caller
        )
        self._url: Future[str] = Future()
        self._url.set_running_or_notify_cancel()
        # A thread reads the log, so that a caller who blocks the event loop does not block the server on a full pipe.
        threading.Thread(target=self._relay_log, daemon=True).start()

    async def url(self) -> str:
        """Waits until the server is ready."""
        return await asyncio.wrap_future(self._url)

    async def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._process.terminate()
        await asyncio.to_thread(self._reap)

    def _reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_TIMEOUT_S)
        self._process.kill()
        self._process.wait()

    def _relay_log(self) -> None:
        assert self._process.stderr
        line = cause = ""
        with self._process.stderr as lines:
            for line in filter(None, map(str.strip, lines)):
                log.info("%s", line)
                if line.startswith(ERROR_PREFIX):
                    cause = line.removeprefix(ERROR_PREFIX)
                elif (ready := _READY.search(line)) and not self._url.done():
                    self._url.set_result(ready[1])
        if not self._url.done():
            cause = cause or f"the server exited with status {self._process.wait()}: {line}"
            self._url.set_exception(StartupError(cause))
