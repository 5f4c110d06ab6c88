"""Runs the comparisons of a device's kernels with their references in torch."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain
from typing import Literal, get_args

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
    checks = comparisons(build, device, "tiny" if is_slow else "full" if thorough else "quick", features)
    for name, check in chain(checks, _plan_checks(features) if device == "cuda" and not is_slow else ()):
        try:
            check()
        except Exception as error:  # a kernel that does not compile or launch has failed too
            yield name, " ".join(f"{type(error).__name__}: {error}".split())[:MAX_FAULT_CHARS]
        else:
            yield name, ""


def _plan_checks(features: Collection[str] | None) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each matrix has whole tiles of every size, an edge, and four splits."""
    import numpy as np

    from warmslot.kernels.cuda.tuning import require_equal_plans
    from warmslot.kernels.layouts import WeightType
    from warmslot.kernels.reference.comparisons.backend import random_weight

    for kind in get_args(WeightType):
        if features is None or kind in features:
            weight = random_weight(np.random.default_rng(0), kind, 333, 1024)
            yield f"every plan of the matmul, {kind}", partial(require_equal_plans, weight, 200)
