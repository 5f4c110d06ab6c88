import os
import subprocess
import sys
from pathlib import Path

import pytest

from warmslot.doctor.small_model import write_small_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("toy-model"), is_toy=True)


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """The variables of a process that takes the simulator for its GPU, and has checked no kernels before this run."""
    return {"NUMBA_ENABLE_CUDASIM": "1", "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture
def python():
    """Runs a module, and answers with its exit status and all that it printed."""

    def run(*arguments, cwd=ROOT, **variables):
        command, variables = [sys.executable, "-m", *map(str, arguments)], os.environ | variables
        done = subprocess.run(
            command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        return done.returncode, done.stdout

    return run
