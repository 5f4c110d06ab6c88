"""Writes what a bug report needs as one JSON file. It holds no prompt, and no path of the user's machine."""

import json
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmslot.doctor import record
from warmslot.errors import WarmslotError
from warmslot.machine import available_memory_bytes, is_simulated, usable_cores
from warmslot.version import VERSION

if TYPE_CHECKING:
    from warmslot.kernels.cuda.runtime.device import DeviceInfo

FORMAT_VERSION = 1

_MATRIX = 32768, 8192
"""Bandwidth is measured on a matrix of this shape, which is larger than any L2 cache even at four bits a weight."""

_PATH = re.compile(r"""(?<=['"])~?/[^'"]*|(?<![\w)\]])~?/\S+""")


class Report:
    """The file is written again after each part, so that a check which kills the process still leaves one."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        cpu = {"machine": platform.machine(), "cores": usable_cores(), "available_bytes": available_memory_bytes()}
        self._content: dict[str, Any] = {"version": FORMAT_VERSION, "warmslot": VERSION, "cpu": cpu, "checks": []}
        self._add(python=platform.python_version(), system=platform.system(), libraries=record.libraries())

    def add_gpu(self, gpu: "DeviceInfo") -> None:
        fingerprint = record.fingerprint(gpu)
        earlier = {}  # what servers have found, by the switches that they fell back to
        for each in record.with_fallbacks(fingerprint):
            features, _, choices = record.read(each)
            tuned = {name: choice._asdict() for name, choice in choices.items()}
            earlier[tuple(each["switches"])] = {
                "switches": each["switches"],
                "passed": sorted(features),
                "choices": tuned,
            }
        facts = {name: fingerprint[name] for name in ("driver", "switches", "sources")}
        self._add(gpu=gpu._asdict() | facts, records=[each for each in earlier.values() if each["passed"]])

    def add_unusable_gpu(self, reason: str) -> None:
        self._add(gpu={"fault": _without_paths(reason)})

    def add_check(self, name: str, fault: str) -> None:
        self._add(checks=[*self._content["checks"], {"name": name, "fault": _without_paths(fault)}])

    def add_bandwidths(self) -> Mapping[str, float]:
        """Measures them only if there is a file to write, and returns them."""
        if not self._path:
            return {}
        from warmslot.kernels.cuda.tuning import bandwidths

        try:
            found = bandwidths(*((16, 256) if is_simulated() else _MATRIX))
        except RuntimeError as error:  # the GPU is full, or a check has spoiled its context
            self._add(bytes_per_second={"fault": _without_paths(str(error).partition("\n")[0])})
            return {}
        self._add(bytes_per_second=found)
        return found

    def _add(self, **fields: object) -> None:
        self._content |= fields
        try:
            if self._path:
                self._path.write_text(json.dumps(self._content, indent=2) + "\n")
        except OSError as error:
            raise WarmslotError(f"cannot write the report to {self._path}: {error.strerror}") from error


def _without_paths(text: str) -> str:
    return _PATH.sub("<path>", text)
