from contextlib import closing

import pytest

from tests.arm import sysroot
from tests.arm.emulator import Emulator

CPUS = {"portable": "cortex-a72", "neon-dotprod": "neoverse-n1", "neon-i8mm": "max,sve=off,pauth=off"}
"""For each instruction set, a CPU of qemu's that has it and nothing better."""


@pytest.fixture(scope="session")
def installed():
    sysroot.install()


@pytest.fixture(scope="session", params=CPUS)
def isa(request):
    return request.param


@pytest.fixture(scope="session")
def arm(installed, isa):
    with closing(Emulator(CPUS[isa])) as emulator:
        yield emulator
