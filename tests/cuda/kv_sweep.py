"""Every KV type on each side, at awkward head sizes. Too slow for CI: `pytest tests/cuda/kv_sweep.py` runs it.

Packing takes minutes in the simulator, and seconds on the emulator, where each case of attention compiles instead.
"""

from typing import get_args

import pytest

from tests.cuda.parts import CUDA
from warmslot.kernels.cuda.runtime import step_inputs
from warmslot.kernels.kv_format import KvFormat, KvType, is_grouped
from warmslot.kernels.reference.comparisons import kv_quant
from warmslot.kernels.reference.comparisons.operations import Heads

KINDS = get_args(KvType)
GROUPED = [kind for kind in KINDS if is_grouped(kind)]


def pairs(kinds, sizes):
    return [
        (size, kind, kinds[(i + j + 1) % len(kinds)]) for j, size in enumerate(sizes) for i, kind in enumerate(kinds)
    ]


@pytest.mark.parametrize("is_prefill", [False, True])
@pytest.mark.parametrize(
    ("size", "keys", "values"),
    pairs(KINDS, [64, 96, 128, 160, 256, 512]) + pairs(GROUPED, [72]) + pairs(KINDS[:4], [32]),
)
def test_attention(size, keys, values, is_prefill, monkeypatch):
    if is_prefill:
        monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", 1)
    kv_format = KvFormat.of(keys, values, size % 64, "bf16" if size % 3 else "f16")
    kv_quant.attention(CUDA, Heads(1, 1, size, 200), kv_format, 384, [2])
    kv_quant.moving_pages(CUDA, Heads(2, 2, size), kv_format)


@pytest.mark.parametrize(("size", "keys", "values"), pairs(GROUPED, [64, 72, 128, 160, 256, 512]))
def test_packing(size, keys, values):
    kv_quant.packing(CUDA, Heads(2, 2, size), KvFormat.of(keys, values, tail_type="bf16" if size % 3 else "f16"))
