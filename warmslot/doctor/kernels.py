"""Runs the comparisons of a device's kernels with their references in torch."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Literal

from warmslot.loading.builder import build_runner
from warmslot.machine import is_simulated
from warmslot.settings import Settings

MAX_FAULT_CHARS = 300


def compare_kernels(
    device: Literal["cpu", "cuda"], thorough: bool, features: Collection[str] | None = None
) -> Iterator[tuple[str, str]]:
    """Yields each comparison's name with its fault in one line, which is empty if it passed."""
    from warmslot.kernels.reference.comparisons import comparisons

    build = partial(build_runner, settings=Settings.of(device=device))
    is_slow = device == "cuda" and is_simulated()
    for name, check in comparisons(build, device, "tiny" if is_slow else "full" if thorough else "quick", features):
        try:
            check()
        except Exception as error:  # a kernel that does not compile or launch has failed too
            yield name, " ".join(f"{type(error).__name__}: {error}".split())[:MAX_FAULT_CHARS]
        else:
            yield name, ""
