"""Compares the CPU's kernels for the layouts, row factors and act-order that quantised safetensors need."""

from functools import partial

import numpy as np
import pytest
import torch

from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.layouts import LAYOUTS
from warmslot.kernels.reference.comparisons import act_order, moe, operations
from warmslot.kernels.reference.comparisons.backend import Backend

CPU = Backend(partial(CpuRunner, threads=2), "cpu")


def test_the_levels_of_fp8_are_those_of_torch():
    expected = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    assert np.array_equal(256 * LAYOUTS["fp8"].levels[~np.isnan(expected)], expected[~np.isnan(expected)])


@pytest.mark.parametrize("kind", ["q8_z", "nvfp4", "fp8"])
def test_rows_with_factors(kind):
    operations.embed(CPU, kind, 96)
    operations.matmul(CPU, [(kind, 333)], 96, [1, 2, 3, 9, 150], adds=True)


@pytest.mark.parametrize("kind", ["q4_0", "q8_z"])
def test_a_matmul_in_act_order(kind):
    act_order.matmul(CPU, kind, 160, [1, 9, 70])


@pytest.mark.parametrize("kinds", [("q4_0", "q4_0", "q4_z"), ("nvfp4", "fp8", "fp8")])
@pytest.mark.parametrize("has_act_order", [False, True])
def test_experts(kinds, has_act_order):
    moe.experts(CPU, moe.Mixture(kinds, 5, 2, 160, 96, has_act_order=has_act_order), [1, 13, 150])
