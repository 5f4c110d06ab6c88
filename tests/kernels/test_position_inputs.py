"""Query scales and the further columns of inserted rows. tests/cuda/test_position_inputs.py has the same for a GPU."""

import pytest

from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.reference.comparisons import operations
from warmslot.kernels.reference.comparisons.backend import Backend
from warmslot.kernels.reference.comparisons.operations import Heads

CPU = Backend(lambda op_list, kv, limits: CpuRunner(op_list, kv, limits, 1), "cpu")


@pytest.mark.parametrize("heads", [Heads(2, 1, 16), Heads(4, 2, 48, is_normed=True, rotated=16)], ids=str)
def test_query_scales(heads):
    operations.query_scales(CPU, heads)


def test_inserted_columns():
    operations.inserted_columns(CPU, 96)
