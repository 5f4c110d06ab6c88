"""Waits for the front end to close our stdin, which its death does too, then ends Ray and removes Ray's folder.

The head replaces itself with this script: it keeps its children, and sheds the memory that importing Ray took.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress

import psutil


def end_descendants() -> None:
    """In rounds, because the raylet may start an actor at the last moment."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        sys.stdin.read()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_descendants()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
