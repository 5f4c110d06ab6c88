"""The CPU's kernels for the layers' inputs, for the norm on values, and for experts with GELU."""

from functools import partial

import pytest

from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.reference.comparisons import comparisons

CHECKS = dict(
    comparisons(partial(CpuRunner, threads=2), "cpu", "quick", ["layer inputs", "mixed kv", "experts in q8_0"])
)


@pytest.mark.parametrize("name", [name for name in CHECKS if "shared KV" not in name])
def test_against_the_reference(name):
    CHECKS[name]()
