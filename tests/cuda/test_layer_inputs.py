"""The GPU's kernels for the layers' inputs, for the norm on values, and for experts with GELU."""

import pytest

from tests.cuda.parts import CUDA
from warmslot.kernels.reference.comparisons import moe, operations, wide_rows


@pytest.mark.parametrize("size", [32, 160])
def test_quick_parts_of_rows(size):
    wide_rows.parts_of_rows(CUDA, size)


def test_quick_stand_in():
    wide_rows.stand_in(CUDA, "q4_0")


@pytest.mark.parametrize("size", [16, 256])
def test_quick_norm_on_values(size):
    operations.attention(CUDA, operations.Heads(1, 1, size, is_normed=True, norms_values=True), [(2,)])


@pytest.mark.parametrize("on_host", [False, True])
def test_quick_experts_with_gelu_and_scales(on_host):
    moe.experts(CUDA, moe.Mixture(("f16",) * 3, 3, 2, 32, 32, on_host=on_host, is_gelu=True), [1, 2])
