"""Remembers which kernels passed their check: a file for each combination of GPU, driver, libraries, switches and
sources.

It holds those facts as a JSON object, with the names of the groups of comparisons that passed under "features".
"""

import hashlib
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmslot.kernels import interface
from warmslot.kernels.cache_files import cache_home
from warmslot.kernels.cuda.runtime import switches
from warmslot.loading.gpu import driver_release

if TYPE_CHECKING:
    from warmslot.kernels.cuda.runtime.device import DeviceInfo

log = logging.getLogger("warmslot.doctor")

FORMAT_VERSION = 3
_LIBRARY_PREFIXES = ("cuda-", "llvmlite", "numba", "nvidia-", "torch")


def libraries() -> dict[str, str]:
    """The versions of those that have a hand in what a kernel computes."""
    found = {package.name or "": package.version for package in distributions()}
    return {name: found[name] for name in sorted(found) if name.startswith(_LIBRARY_PREFIXES)}


def facts(gpu: "DeviceInfo") -> dict[str, Any]:
    kernels, sources = Path(interface.__file__).parent, hashlib.sha256()
    for source in sorted([*kernels.glob("*.py"), *kernels.glob("cuda/**/*.py"), *kernels.glob("reference/**/*.py")]):
        sources.update(source.read_bytes())
    return {
        "version": FORMAT_VERSION,
        "gpu": gpu.name,
        "capability": list(gpu.capability),
        "driver": driver_release(),
        "libraries": libraries(),
        "switches": switches.all_set(),
        "sources": sources.hexdigest(),
    }


def passed(facts: dict[str, Any]) -> set[str]:
    try:
        found = json.loads(_path(facts).read_bytes())
        return set(found["features"]) if found == facts | {"features": found["features"]} else set()
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def note_pass(facts: dict[str, Any], features: Iterable[str]) -> None:
    content = facts | {"features": sorted(passed(facts).union(features))}
    try:
        (path := _path(facts)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        log.warning("the check will run again at the next start, as it cannot be recorded: %s", error)


def forget(facts: dict[str, Any]) -> None:
    with suppress(FileNotFoundError):
        _path(facts).unlink()


def _path(facts: dict[str, Any]) -> Path:
    name = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
    return cache_home() / "checked" / f"{name}.json"
