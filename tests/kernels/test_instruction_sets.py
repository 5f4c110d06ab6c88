"""The other kernel tests again, compiled for each other path. Numba picks its target once for each process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from warmslot.kernels.cpu.isa.choice import ISA, choose_isa
from warmslot.kernels.cpu.isa.features import FEATURES, IS_X86, IS_ZEN

pytestmark = pytest.mark.slow

AVX2 = {"avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
TARGETS = {
    "avx512-vnni": ("cascadelake", AVX512 | {"avx512vnni"}, "vpdpbusd.512"),
    "avx512": ("skylake-avx512", AVX512, "pmaddubs.w.512"),
    "avx-vnni": ("alderlake", AVX2 | {"avxvnni"}, "vpdpbusd.256"),
    "avx2": ("haswell", AVX2, "avx2.pmadd.ub.sw"),
    "portable": ("generic", set(), None),
}
SUITE = [f"tests/kernels/test_{name}.py" for name in ("references", "pages", "exactness", "states", "experts")]
SUITE += [MATMULS := "tests/kernels/test_matmul.py", "tests/kernels/test_safetensors_layouts.py"]
SKIPPED = ["1thread", "5thread", "test_embed", "superblocks"]
SKIPPED += ["q5_0", "mxfp4", "q4_z", "q5_k", "q3_k", "tq2_0", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xxs", "iq1_m", "iq1_s"]
"""Those types multiply as others do, and only their bits lie elsewhere."""

ALIKE = {isa: ["test_states.py", "test_experts.py"] for isa in ("avx512", "avx-vnni")}
ALIKE["portable"] = ["test_experts.py"]
"""What has the same code there as on a path that does run it."""

SAMPLING = "tests/sampling/test_kernel.py::test_random_settings"  # its only code by path is the lack of FMA
RUN = """
import sys, pytest
from warmslot.kernels.cpu.isa.choice import ISA
assert ISA.name == sys.argv[1], ISA
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""
COMPILE = """
import sys
from warmslot.kernels.cpu.matmul.gemm import matmul_kernel
from warmslot.kernels.cpu.matmul.round_superblocks import round_superblocks
assert round_superblocks.compiled.address
for kind in "iq4_nl", "q4_k":
    assert sys.argv[1] in matmul_kernel(kind).compiled.inspect_llvm(), kind
"""


@pytest.mark.parametrize(
    ("features", "isa"),
    [
        *((features, isa) for isa, (_, features, _) in TARGETS.items()),
        (AVX2 | {"avx512f"}, "avx2"),
        ({"avx", "f16c"}, "portable"),
        ({"neon"}, "portable"),
        ({"neon", "dotprod"}, "neon-dotprod"),
        ({"neon", "dotprod", "i8mm"}, "neon-i8mm"),
    ],
)
def test_the_path_follows_the_features(features, isa):
    assert choose_isa(features).name == isa


def python_for(isa, *arguments, **variables):
    name, features, _ = TARGETS[isa]
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ",".join(f"+{each}" for each in sorted(features))}
    command, root = [sys.executable, "-c", *arguments], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=os.environ | target | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


OTHERS = [isa for isa in TARGETS if IS_X86 and isa != ISA.name]
LESSER = [isa for isa in OTHERS if TARGETS[isa][1] <= FEATURES]


@pytest.mark.parametrize("isa", LESSER)
def test_kernels_for_a_lesser_cpu_pass_their_tests(isa):
    sample = f"not ({' or '.join(SKIPPED + ALIKE.get(isa, []))})"
    python_for(isa, RUN, isa, "-k", sample, *SUITE, *[SAMPLING] * (isa == "portable"))


@pytest.mark.skipif(ISA.name not in TARGETS.keys() - {"portable"}, reason="only x86's paths depend on the CPU's maker")
def test_matmuls_for_the_other_maker_pass_their_tests():
    name = TARGETS[ISA.name][0] if IS_ZEN else "znver1"
    python_for(ISA.name, RUN, ISA.name, "-k", "q8_0 or q4_k", MATMULS, NUMBA_CPU_NAME=name)


@pytest.mark.parametrize("isa", [isa for isa in OTHERS if isa not in LESSER])
def test_kernels_for_a_better_cpu_assemble(isa, tmp_path):
    """A kernel from the cache has no IR to look at."""
    python_for(isa, COMPILE, TARGETS[isa][2], XDG_CACHE_HOME=str(tmp_path))
