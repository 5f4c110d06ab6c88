"""The CPU's kernels for an assistant: attention over another runner's KV, and logits by clusters."""

from dataclasses import replace
from functools import partial

import pytest

from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.reference.comparisons import comparisons

CHECKS = dict(comparisons(partial(CpuRunner, threads=2), "cpu", "quick", ["borrowed kv", "clusters"]))


@pytest.mark.parametrize("name", CHECKS)
def test_against_the_reference(name):
    CHECKS[name]()


@pytest.mark.parametrize("forgotten", ["window", "format"])
def test_the_check_fails_if_a_borrower_sees_one_token_too_many(monkeypatch, forgotten):
    borrowed = KvShape.borrowed
    monkeypatch.setattr(KvShape, "borrowed", lambda kv: replace(borrowed(kv), **{forgotten: getattr(kv, forgotten)}))
    with pytest.raises(AssertionError, match="values are off"):
        CHECKS["borrowed KV in q4_0 with 64 tokens of bf16"]()
