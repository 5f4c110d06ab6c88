"""Reads an actor's timers from outside, through /proc."""

import re
import time
from contextlib import suppress
from pathlib import Path
from statistics import median


def next_wake_up_s(process):
    """Returns the typical time until the process's next timer fires. Ray's own quickest fires every 10 ms."""
    samples = []
    for _ in range(25):
        waits = []
        for path in Path(f"/proc/{process.pid}/fdinfo").iterdir():
            with suppress(FileNotFoundError):
                if match := re.search(r"it_value: \((\d+), (\d+)\)", path.read_text()):
                    waits.append(int(match[1]) + int(match[2]) / 1e9)
        samples.append(min(filter(None, waits), default=0))
        time.sleep(0.043)
    return median(samples)
