"""Sets the format of a server's log in each of its processes, and limits how often a warning repeats."""

import logging
import os
import time
from logging.handlers import WatchedFileHandler

WARNING_INTERVAL_S = 60
LOG_FILE_VARIABLE = "WARMSLOT_LOG_FILE"
"""The processes that a server starts learn of its --log-file through this variable."""


def start_logging(verbose: bool) -> logging.Logger:
    """Sends the log to the stream that `sys.stderr` is now, and to the server's log file if it has one."""
    if not logging.root.handlers:
        files = [WatchedFileHandler(path, encoding="utf-8")] if (path := os.environ.get(LOG_FILE_VARIABLE)) else []
        handlers: list[logging.Handler] = [logging.StreamHandler(), *files]
        logging.basicConfig(format="%(asctime)s %(levelname).1s %(message)s", datefmt="%H:%M:%S", handlers=handlers)
    log = logging.getLogger("warmslot")
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    return log


class Throttle:
    """Limits a warning to one a minute, as its cause may recur with every request."""

    def __init__(self) -> None:
        self._quiet_until_s = 0.0

    def admits(self) -> bool:
        if is_due := (now_s := time.monotonic()) >= self._quiet_until_s:
            self._quiet_until_s = now_s + WARNING_INTERVAL_S
        return is_due
