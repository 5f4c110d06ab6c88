"""`python -m tests.cuda.emulator MODULE [ARGUMENTS]` runs a module on the emulated GPU."""

import os
import runpy
import sys

os.environ["NUMBA_ENABLE_CUDASIM"] = "0"

from tests.cuda.emulator.gpu import Gpu

Gpu().install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
