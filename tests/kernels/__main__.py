"""Every kernel test on every other path that this CPU has, where the suite takes a sample. It lasts a few minutes."""

from tests.kernels.test_instruction_sets import LESSER, RUN, SUITE, python_for

for isa in LESSER:
    python_for(isa, RUN, isa, *SUITE)
    print(f"{isa}: passed")
