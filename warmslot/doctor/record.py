"""Remembers which kernels passed their check: there is a file for each fingerprint of a GPU and its software.

The file holds the fingerprint as a JSON object, and under "features" the groups of comparisons that passed.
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
    """Returns the versions of the libraries that bear on what a kernel computes."""
    found = {package.name or "": package.version for package in distributions()}
    return {name: found[name] for name in sorted(found) if name.startswith(_LIBRARY_PREFIXES)}


def fingerprint(gpu: "DeviceInfo") -> dict[str, Any]:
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


def passed(fingerprint: dict[str, Any]) -> set[str]:
    try:
        found = json.loads(_path(fingerprint).read_bytes())
        return set(found["features"]) if found == fingerprint | {"features": found["features"]} else set()
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def note_pass(fingerprint: dict[str, Any], features: Iterable[str]) -> None:
    content = fingerprint | {"features": sorted(passed(fingerprint).union(features))}
    try:
        (path := _path(fingerprint)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        log.warning("the check will run again at the next start, as it cannot be recorded: %s", error)


def forget(fingerprint: dict[str, Any]) -> None:
    with suppress(FileNotFoundError):
        _path(fingerprint).unlink()


def _path(fingerprint: dict[str, Any]) -> Path:
    name = hashlib.sha256(json.dumps(fingerprint).encode()).hexdigest()[:16]
    return cache_home() / "checked" / f"{name}.json"
