"""Simulates the kernels for the row factors and act-order that quantised safetensors need."""

import pytest

from tests.cuda.parts import CUDA, FAST
from warmslot.kernels.cuda import fast_prefill
from warmslot.kernels.reference.comparisons import act_order, moe, operations


def test_quick_matmul_in_act_order():
    act_order.matmul(CUDA, "q4_0", 64, [3])


def test_factors_in_each_tile_and_over_splits():
    operations.matmul(CUDA, [("fp8", 19)], 64, [9, 65])
    operations.matmul(CUDA, [("q8_z", 19)], 544, [2], adds=True)


@pytest.mark.parametrize(("kinds", "has_act_order"), [(("nvfp4", "nvfp4", "fp8"), False), (("q4_z",) * 3, True)])
def test_experts(kinds, has_act_order):
    moe.experts(CUDA, moe.Mixture(kinds, 3, 2, 64, 32, has_act_order=has_act_order), [1, 2])


def test_fast_prefill_keeps_factors_and_order(monkeypatch):
    calls, multiply = [], fast_prefill.multiply
    monkeypatch.setattr(fast_prefill, "LEAST_ROWS", 1)
    monkeypatch.setattr(fast_prefill, "multiply", lambda *arguments: calls.append(multiply(*arguments)))
    act_order.matmul(FAST, "q4_0", 64, [65])
    assert len(calls) == 4
