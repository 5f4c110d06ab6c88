"""Finds how many cores and how much memory a server may use, also inside a container or a systemd unit."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from warmslot.kernels.cpu.runtime.cores import allowed_cores, useful_count

PROC = Path("/proc/self")


def usable_cores() -> int:
    """Counts physical cores, since a core's second thread adds nothing to kernels that already fill it.

    Efficiency cores count only where they would gain. A quota is rounded down: threads that exceed it are all throttled
    until its next period.
    """
    cores = allowed_cores()
    for group in _cgroups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # no limit is "max" in v2, and -1 in v1
                cores = cores[: max(1, int(quota) // int(period))]
    return useful_count(cores)


def available_memory_bytes() -> int:
    """Returns the least room under any limit. The page cache counts as room, since it gives way."""
    rooms = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        counters = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")  # v1's names, or v2's
        used = sum(int(stat.get(name, 0)) for name in counters)
        # Above memory.high a group is not killed, but it is slowed to a crawl.
        limits = [*_words(group / "memory.max"), *_words(group / "memory.high")]
        limits += [*_words(group / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit", "")]
        rooms += [max(0, int(limit) - used) for limit in limits if limit.isdigit()]
    return min(rooms)


def _cgroups(controller: str) -> list[Path]:
    """Returns the folder of this process's cgroup, and those of all its visible parents, whose limits apply too."""
    paths: dict[str, str] = {}
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)  # v2's line names no controller
    own = PurePosixPath(paths.get(controller) or paths.get("", "/"))
    folders = []
    for root, mount_point in _mounts(controller if controller in paths else None):
        if own.is_relative_to(root) and ".." not in (inner := own.relative_to(root)).parts:
            folders += [mount_point / group for group in (inner, *inner.parents)]
    return folders


def _mounts(v1_controller: str | None) -> Iterator[tuple[str, Path]]:
    """Yields the group that each mount of a hierarchy shows as its top, and where it is mounted."""
    for line in _read(PROC / "mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        kind, options = filesystem[0], filesystem[-1].split(",")
        if (kind == "cgroup" and v1_controller in options) if v1_controller else kind == "cgroup2":
            root, mount_point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), at) for at in mount[3:5])
            yield root, Path(mount_point)


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def is_simulated() -> bool:
    """Returns whether numba's simulator would run the kernels."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")
