"""The other kernel tests again, compiled for each lesser CPU. Numba picks its target once for each process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from warmslot.kernels.cpu.isa import IS_X86, ISA, choose_isa

AVX2 = {"avx", "avx2", "fma", "f16c"}
TARGETS = {"avx2": ("haswell", ",".join(f"+{feature}" for feature in sorted(AVX2))), "portable": ("generic", "")}
SUITE = ["tests/kernels/test_twins.py", "tests/kernels/test_exactness.py", "tests/sampling/test_kernel.py"]
RUN = """
import sys, pytest
from warmslot.kernels.cpu.isa import ISA
assert ISA == sys.argv[1], ISA
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.parametrize(
    ("features", "isa"),
    [
        (AVX2 | {"avx512f", "avx512bw", "avx512vnni"}, "avx512-vnni"),
        (AVX2 | {"avx512f", "avx512bw"}, "avx2"),
        (AVX2, "avx2"),
        ({"avx", "f16c"}, "portable"),
        ({"neon", "dotprod"}, "portable"),
    ],
)
def test_the_path_follows_the_features(features, isa):
    assert choose_isa(features) == isa


@pytest.mark.parametrize("isa", TARGETS)
def test_kernels_on_a_lesser_cpu(isa):
    if ISA in (isa, "portable") or not IS_X86:
        pytest.skip(f"this CPU's best path is {ISA}, which the other tests run")
    name, features = TARGETS[isa]
    result = subprocess.run(
        [sys.executable, "-c", RUN, isa, *SUITE],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
