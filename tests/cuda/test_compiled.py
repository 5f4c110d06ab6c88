"""These run in processes of their own, without the simulator."""

import subprocess
import sys
from pathlib import Path

from warmslot.kernels.cuda.compile_check import shipped_kernels


def require_success(*arguments):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_kernel_assembles_without_spills_or_float64():
    """Of those with a variant for each type of weight or KV, only a few. Without --kernels the doctor takes all."""
    typed = ("embed", "unpack", "matmul", "expert_matmul", "attend_compact")
    names = [kernel.name for kernel in shipped_kernels() if kernel.function.__name__ not in typed]
    names += ["* q4_0*", "matmul f16 *", "matmul bf16 8", "matmul q8_0 8", "matmul nl4 128", "matmul q6_h 8"]
    names += ["attend_compact q4_0 kvarn7 bf16 64 *"]
    require_success("warmslot", "doctor", "--compile-for", "sm_80", "sm_89", "sm_90", "sm_120", "--kernels", *names)


def test_compiled_kernels_on_an_emulated_gpu():
    require_success("tests.cuda.emulator", "pytest", "-q", "tests/cuda/emulator/checks.py")
