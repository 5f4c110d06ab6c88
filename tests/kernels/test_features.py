"""The doctor's comparisons for the operations that only some families have."""

from functools import partial

import pytest

from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.reference.comparisons import comparisons

FEATURES = ["mamba and sigmoid gates", "streams", "history", "latent", "sparse", "relative", "sigmoid routing"]
FEATURES += [f"heads in {kind}" for kind in ("f16", "q8_0", "q4_k")]
CHECKS = dict(comparisons(partial(CpuRunner, threads=3), "cpu", "quick", FEATURES))


@pytest.mark.parametrize("name", CHECKS)
def test_comparisons(name):
    CHECKS[name]()
