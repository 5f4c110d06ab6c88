"""Remembers which kernels passed their check, and how they were tuned, for each fingerprint of a GPU and its software.

A fingerprint's file holds it as a JSON object. "features" lists the groups of comparisons that passed, "tuned" has a
digest for each model that has had its turn with the tuner, and "choices" has what that found.
"""

import hashlib
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from warmslot.kernels import interface
from warmslot.kernels.cache_files import cache_home
from warmslot.kernels.cuda.runtime import switches
from warmslot.kernels.cuda.runtime.choices import Choice, Choices
from warmslot.loading.gpu import driver_release

if TYPE_CHECKING:
    from warmslot.kernels.cuda.runtime.device import DeviceInfo

log = logging.getLogger("warmslot.doctor")

FORMAT_VERSION = 4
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
        "switches": list(switches.all_set()),
        "sources": sources.hexdigest(),
    }


def with_fallbacks(own: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the fingerprint with none of `switches.FALLBACKS` added, then with one more of them at a time."""
    names = switches.FALLBACKS
    return [
        own | {"switches": [name for name in names if name in names[:count] or name in own["switches"]]}
        for count in range(len(names) + 1)
    ]


class Record(NamedTuple):
    features: set[str]
    tuned: set[str]
    choices: dict[str, Choice]


def read(fingerprint: dict[str, Any]) -> Record:
    """A record that is missing or damaged reads as an empty one."""
    try:
        found = json.loads(_path(fingerprint).read_bytes())
        features, tuned, choices = map(found.pop, Record._fields)
        choices = {name: Choice(tuple(plan), float(a), float(b)) for name, (plan, a, b) in choices.items()}
        if found == fingerprint:
            return Record(set(features), set(tuned), choices)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return Record(set(), set(), {})


def add(
    fingerprint: dict[str, Any], features: Iterable[str] = (), tuned: Iterable[str] = (), choices: Choices | None = None
) -> None:
    old = read(fingerprint)
    content = {"features": sorted(old.features.union(features)), "tuned": sorted(old.tuned.union(tuned))}
    try:
        (path := _path(fingerprint)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(fingerprint | content | {"choices": {**old.choices, **(choices or {})}}) + "\n")
    except OSError as error:
        log.warning("the check will run again at the next start, as it cannot be recorded: %s", error)


def forget(fingerprint: dict[str, Any]) -> None:
    with suppress(FileNotFoundError):
        _path(fingerprint).unlink()


def _path(fingerprint: dict[str, Any]) -> Path:
    name = hashlib.sha256(json.dumps(fingerprint).encode()).hexdigest()[:16]
    return cache_home() / "checked" / f"{name}.json"
