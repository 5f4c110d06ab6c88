"""Every kernel test and the doctor on every other path that this CPU has, where the suite takes a sample."""

from tests.kernels.test_instruction_sets import LESSER, RUN, SUITE, python_for

for isa in LESSER:
    python_for(isa, RUN, isa, *SUITE)
    python_for(isa, "from warmslot.doctor.command import doctor; doctor(['--device', 'cpu'])")
    print(f"{isa}: passed")
