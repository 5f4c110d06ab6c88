import subprocess
import sys
from pathlib import Path


def test_compiled_kernels_on_an_emulated_gpu():
    command = [sys.executable, "-m", "tests.cuda.emulator", "pytest", "-q", "tests/cuda/emulator/checks.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
