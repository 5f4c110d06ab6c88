"""Slows the timers that Ray runs in every actor's process, and that no setting reaches.

One looks for signals every 10 ms, another for lost objects every 100 ms. No call waits on them. Slowing them takes an
idle server from 5.3% of a core to 2.5% with 4 slots, and from 13.5% to 4.7% with 16.
"""

import ctypes
import os
import struct
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

OWN_RAY_VARIABLE = "WARMSLOT_OWN_RAY"
"""Only the actors of a Ray that we started inherit this. The timers of a user's cluster are not ours to change."""

PERIOD_S = 1
AWAKE_S = 0.005
"""The timers are let go for this long: enough for what is overdue to run, and too short for it to fall due again."""


def slow_ray_timers() -> None:
    """Each actor's constructor calls this first, before anything but Ray can have made a timer."""
    if sys.platform == "linux" and OWN_RAY_VARIABLE in os.environ:
        threading.Thread(target=_keep_postponing, args=(_timer_descriptors(),), name="timers", daemon=True).start()


def _timer_descriptors() -> list[int]:
    timers = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.fspath(link.readlink()) == "anon_inode:[timerfd]":
                timers.append(int(link.name))
    return timers


def _keep_postponing(timers: list[int]) -> None:
    """An event loop sets its timer again each time that it fires, so it has to be pushed back each time."""
    set_timer = ctypes.CDLL(None).timerfd_settime
    once_in_a_period = struct.pack("4l", 0, 0, PERIOD_S, 0)
    while True:
        for timer in timers:
            set_timer(timer, 0, once_in_a_period, None)
        time.sleep(PERIOD_S + AWAKE_S)
