"""Writes --trace, a line of JSON for each event. docs/reference/metrics.md lists the events."""

import logging
import os
import time
from typing import Any

import msgspec

from warmslot.errors import StartupError

log = logging.getLogger("warmslot.trace")

VERSION = 1


class TraceFile:
    def __init__(self, path: str) -> None:
        """Opens the file. Without a path, nothing is written."""
        self._descriptor: int | None = None
        try:
            if path:
                self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        except OSError as error:
            raise StartupError(f"--trace: cannot write {path!r}: {error.strerror}") from None

    @property
    def is_on(self) -> bool:
        return self._descriptor is not None

    def write(self, event: str, request_id: str, **details: Any) -> None:
        if self.is_on:
            line = {"version": VERSION, "time": round(time.time(), 3), "event": event, "request": request_id} | details
            self.append(msgspec.json.encode(line) + b"\n")

    def append(self, line: bytes) -> None:
        if (descriptor := self._descriptor) is None:
            return
        try:
            os.write(descriptor, line)
        except OSError as error:
            self._descriptor = None
            log.warning("the trace ends here: %s", error.strerror)
