"""Ends Ray and removes its folder when the front end closes our stdin, or dies. Closes stdout if Ray dies first.

The head replaces itself with this script: it keeps its children, and sheds the memory that importing Ray took.
"""

import os
import shutil
import signal
import sys
import threading
from contextlib import suppress

import psutil


def report_first_death() -> None:
    """Orphans, such as the stages of a dead device, become our children too, but Ray goes on without them."""
    rays_own = {child.pid for child in psutil.Process().children()}
    with suppress(ChildProcessError):
        while os.wait()[0] not in rays_own:
            pass
    os.close(sys.stdout.fileno())


def end_descendants() -> None:
    """Kills in rounds, because the raylet may start an actor at the last moment."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=report_first_death, daemon=True).start()
    with suppress(KeyboardInterrupt):
        sys.stdin.read()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_descendants()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
