"""How much of this machine a server may use, also inside a container."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _limits(name: str) -> list[int]:
    """The numbers in a cgroup file; none where there is no limit."""
    path = CGROUP / name
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]


def usable_cores() -> int:
    """Physical ones: a core's second thread adds nothing to kernels that already fill it."""
    cores = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        cores.append(len(os.sched_getaffinity(0)))
    if quota := _limits("cpu.max"):
        cores.append(math.ceil(quota[0] / quota[1]))
    return min(cores)


def available_memory_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit - _used_bytes() for limit in _limits("memory.max"))])


def _used_bytes() -> int:
    """By the cgroup, without the page cache, which gives way."""
    path = CGROUP / "memory.stat"
    lines = path.read_text().splitlines() if path.exists() else []
    return sum(int(count) for name, count in map(str.split, lines) if name in ("anon", "shmem"))
