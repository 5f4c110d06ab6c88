"""These run in processes of their own, without the simulator."""

import subprocess
import sys
from pathlib import Path


def require_success(*arguments):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_kernel_assembles_without_spills_or_float64():
    require_success("warmslot", "doctor", "--compile-for", "sm_80", "sm_89", "sm_90", "sm_120")


def test_compiled_kernels_on_an_emulated_gpu():
    require_success("tests.cuda.emulator", "pytest", "-q", "tests/cuda/emulator/checks.py")
