"""The one format of a server's log, whichever process writes it."""

import logging


def start_logging(verbose: bool) -> logging.Logger:
    """To `sys.stderr` as it is now."""
    logging.basicConfig(format="%(asctime)s %(levelname).1s %(message)s", datefmt="%H:%M:%S")
    log = logging.getLogger("warmslot")
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    return log
