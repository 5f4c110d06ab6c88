"""Sets the format of a server's log in each of its processes, and limits how often a warning repeats."""

import logging
import time

WARNING_INTERVAL_S = 60


def start_logging(verbose: bool) -> logging.Logger:
    """Sends the log to the stream that `sys.stderr` is now."""
    logging.basicConfig(format="%(asctime)s %(levelname).1s %(message)s", datefmt="%H:%M:%S")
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
