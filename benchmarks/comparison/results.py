"""The JSON file that the comparisons add their figures to, and the ratios that follow from them."""

import json
import platform
import subprocess
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from warmslot.bench.endpoint import BenchError
from warmslot.kernels.cpu.isa.choice import ISA

VERSION = 1
OURS = "Warmslot"

Rates = dict[str, list[float]]
"""Each run's tokens/s, by contestant. That is `OURS`, or a peer's name followed by its flags."""

Results = dict[str, dict[str, dict[str, Any]]]
"""Entries by section, and by model or type. Each has its `figures`, and the `setup` that they were measured on."""


class Lead(NamedTuple):
    ratio: float  # our median over that of the fastest peer
    low: float  # our slowest run over that peer's fastest
    high: float
    peer: str

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f} to {self.high:.2f})"


def fastest(rates: Rates, peer: str | None = None) -> str | None:
    """Returns the fastest contestant of one peer, or of all peers."""
    labels = [label for label in rates if label != OURS and peer in (None, label.split()[0])]
    return max(labels, key=lambda label: median(rates[label]), default=None)


def lead(rates: Rates) -> Lead | None:
    if not (peer := fastest(rates)):
        return None
    ours, theirs = rates[OURS], rates[peer]
    return Lead(median(ours) / median(theirs), min(ours) / max(theirs), max(ours) / min(theirs), peer)


def read_results(path: Path) -> Results:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_text())
    except ValueError as error:
        raise BenchError(f"{path} is not JSON: {error}") from error
    if not isinstance(stored, dict) or stored.get("version") != VERSION:
        raise BenchError(f"{path} is not a file of results of version {VERSION}")
    return stored["sections"]


def add_result(path: Path, section: str, name: str, figures: dict[str, Any], threads: int) -> None:
    """Replaces an earlier entry of that name. Writing each entry at once lets an interrupted run keep what it has."""
    results = read_results(path)
    setup = f"commit {_commit()}, {_cpu_name()} ({ISA.name}), {threads} threads"
    results.setdefault(section, {})[name] = {"setup": setup, "figures": figures}
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"version": VERSION, "sections": results}, indent=1))
    partial.replace(path)


def _commit() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        command = "git", "describe", "--always", "--dirty"
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
    return "unknown"


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
