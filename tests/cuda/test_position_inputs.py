"""Query scales and the further columns of inserted rows."""

from tests.cuda.parts import CUDA
from warmslot.kernels.reference.comparisons import operations


def test_quick_query_scales():
    operations.query_scales(CUDA, operations.Heads(2, 1, 32, rotated=16))


def test_quick_inserted_columns():
    operations.inserted_columns(CUDA, 32)
