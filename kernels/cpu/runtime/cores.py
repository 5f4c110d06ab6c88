"""Finds the physical cores that this process may use, how fast each one is, and where the kernels' threads belong."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from warmslot.kernels.cpu.runtime import darwin

DEVICES = Path("/sys/devices")

# Estimates of a core's speed in vector code, as a share of the fastest kind's, where the system gives none that fits.
INTEL_WIDE_EFFICIENCY, INTEL_EFFICIENCY, INTEL_LOW_POWER = 0.75, 0.33, 0.15
APPLE_SECOND_LEVEL, APPLE_EFFICIENCY = 0.7, 0.25

EVEN_SPEEDS = 0.85
"""Cores count as alike if the slowest has this share of the fastest one's speed."""


class Core(NamedTuple):
    speed: float  # only its ratio to another core's has a meaning
    cpus: tuple[int, ...] = ()  # its hardware threads that we may use; empty where the system cannot pin


class Placement(NamedTuple):
    cpus: list[list[int]]  # for each thread, the CPUs that it is kept on; empty if the system places them
    is_uneven: bool  # whether some threads run on much slower cores than others


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def allowed_cores() -> list[Core]:
    """Returns the fastest first."""
    cpus = allowed_cpus()
    if cores := _linux_cores(cpus) or _apple_cores():
        return sorted(cores, key=lambda core: -core.speed)
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return [Core(1)] * min(count, len(cpus) or count)


def useful_count(cores: list[Core]) -> int:
    """Returns how many of the fastest cores should have a thread.

    A phase ends with its slowest thread. So slower cores are used only if there are so many that they would gain even
    if every thread ran at their pace.
    """
    return max(range(1, len(cores) + 1), key=lambda count: count * cores[count - 1].speed)


def place(threads: int) -> Placement:
    """Binds only a pool that fills its cores. A smaller one may be one of several, which must not choose the same."""
    cores, allowed = allowed_cores(), allowed_cpus()
    used = cores[:threads]
    is_uneven = used[-1].speed < EVEN_SPEEDS * used[0].speed
    fastest_first = [cpu for core in cores for cpu in core.cpus] or allowed
    cpus = [cpu for core in used for cpu in core.cpus] if threads == useful_count(cores) < len(cores) else fastest_first
    # With no CPU to spare, Linux tends to wake a helper on its leader's, and leaves the two there for milliseconds.
    if len(cpus) == threads > 1:
        return Placement([[cpu] for cpu in cpus], is_uneven)
    return Placement([cpus] * threads if len(cpus) < len(allowed) else [], is_uneven)


def _linux_cores(cpus: list[int]) -> list[Core]:
    by_core = defaultdict(list)
    for cpu in cpus:
        by_core[_read(_folder(cpu) / "topology/thread_siblings_list")].append(cpu)
    if "" in by_core:
        return []
    atoms = _cpu_list(_read(DEVICES / "cpu_atom/cpus"))
    return [Core(_speed(own[0], atoms), tuple(own)) for own in by_core.values()]


def _speed(cpu: int, atoms: set[int]) -> float:
    """`atoms` are Intel's efficiency cores, whose `cpu_capacity` does not tell that their vector units are narrow."""
    if cpu in atoms:
        if not (_folder(cpu) / "cache/index3").exists():
            return INTEL_LOW_POWER
        return INTEL_WIDE_EFFICIENCY if _has_wide_atoms() else INTEL_EFFICIENCY
    return 1 if atoms else int(_read(_folder(cpu) / "cpu_capacity") or 1024)


def _has_wide_atoms() -> bool:
    """Arrow Lake's efficiency cores multiply nearly as fast as its others. AVX-VNNI-INT8 came with them."""
    from llvmlite.binding import get_host_cpu_features  # here, since it is large and few machines get this far

    return bool(get_host_cpu_features().get("avxvnniint8"))


def _apple_cores() -> list[Core]:
    cores = []
    for level in range(darwin.sysctl_number("hw.nperflevels")):
        is_efficient = darwin.sysctl(f"hw.perflevel{level}.name")[:1] in (b"E", b"")  # macOS 12 has no names
        speed = 1 if level == 0 else APPLE_EFFICIENCY if is_efficient else APPLE_SECOND_LEVEL
        cores += [Core(speed)] * darwin.sysctl_number(f"hw.perflevel{level}.physicalcpu")
    return cores


def _cpu_list(text: str) -> set[int]:
    """Parses a list such as `0-3,8`."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _folder(cpu: int) -> Path:
    return DEVICES / f"system/cpu/cpu{cpu}"


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
