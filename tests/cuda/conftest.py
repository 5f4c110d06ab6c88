"""These tests run on the GPU if there is one, and else in the simulator. NUMBA_ENABLE_CUDASIM overrides that.

They import only `gpu_check.PACKAGES`. Those with "quick" in their names also run under compute-sanitizer.
"""

import importlib
import os
from unittest.mock import patch

import torch
from numba.core import config

# numba.cuda reads the variable once, as it is imported. The servers that other tests start must not inherit it.
_CHOICE = os.environ.get("NUMBA_ENABLE_CUDASIM", "0" if torch.cuda.is_available() else "1")
with patch.dict(os.environ, NUMBA_ENABLE_CUDASIM=_CHOICE):
    config.reload_config()
    importlib.import_module("warmslot.kernels.cuda.runtime.compiler")
