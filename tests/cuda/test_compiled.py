"""Compiles the kernels for real, in processes that run without the simulator."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from warmslot.kernels.cuda.runtime.compile_check import shipped_kernels

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ARCHITECTURES = "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120"


def require_success(*arguments, cwd=ROOT, **variables):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_kernel_assembles_without_spills_or_float64():
    """Takes only a few of the variants for weight and KV types. Without --kernels the doctor takes all."""
    typed = ("embed", "unpack", "matmul", "expert_matmul", "attend_quantised")
    names = [kernel.name for kernel in shipped_kernels() if kernel.function.__name__ not in typed]
    names += ["* q4_0*", "matmul bf16 8", "matmul q6_k 128", "matmul iq1_m 32"]
    names += ["attend_quantised q4_0 kvarn7 bf16 64 *"]
    require_success("warmslot", "doctor", "--compile-for", *ARCHITECTURES, "--kernels", *names)


def test_compiled_kernels_on_an_emulated_gpu():
    require_success("tests.cuda.emulator", "pytest", "-q", "tests/cuda/emulator/checks.py")


def test_the_simulators_tests_of_families_pass_when_compiled():
    """numba's types exist only there, and can change what the same Python computes."""
    files = [f"tests/cuda/test_{name}.py" for name in ("experts", "families", "features", "runner", "states")]
    require_success("tests.cuda.emulator", "pytest", "-q", *files)


def test_the_stand_ins_for_sm_75_on_an_emulated_t4():
    chosen = "a_decoder or every_plan or wide_heads or quantised_kv or experts_in_both"
    require_success(
        "tests.cuda.emulator", "pytest", "-q", "tests/cuda/emulator/checks.py", "-k", chosen, EMULATED_GPU="T4"
    )


def test_kernels_compiled_in_one_checkout_load_in_another_without_compiling(tmp_path):
    shutil.copytree(ROOT / "warmslot", tmp_path / "warmslot", ignore=shutil.ignore_patterns("__pycache__"))
    compile_ = "warmslot", "doctor", "--compile-for", "sm_90", "--kernels", "act_and_mul"
    require_success(*compile_, XDG_CACHE_HOME=str(tmp_path / "made"))
    (tmp_path / "made").rename(tmp_path / "brought")
    (tmp_path / "load.py").write_text(
        "from warmslot.kernels.cuda import rows\n"
        "from warmslot.kernels.cuda.runtime import compiler, toolchain\n"
        f"assert rows.__file__.startswith({str(tmp_path)!r})\n"
        "compiler.to_ptx = toolchain.assemble = lambda *_: exit(1)\n"
        "assert toolchain.cached_cubin('act_and_mul', rows.act_and_mul.to_ptx(), 90).startswith(b'\\x7fELF')\n"
    )
    require_success("load", cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / "brought"), NUMBA_ENABLE_CUDASIM="0")
