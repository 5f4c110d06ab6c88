"""Quantised KV. The emulator's checks pack groups, and kv_sweep.py takes every type."""

from dataclasses import replace

import pytest

from benchmarks.gpu_models import llama, random_weights
from tests.cuda.parts import CUDA, FAST
from warmslot.doctor.preflight import used_features
from warmslot.kernels.cuda import fast_prefill
from warmslot.kernels.cuda.runner import CudaRunner, device_bytes
from warmslot.kernels.cuda.runtime import step_inputs
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.reference.comparisons import comparisons, decoder, kv_quant
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.models.architecture import with_kv_format
from warmslot.settings import DraftSettings, Settings


@pytest.mark.parametrize(
    ("heads", "kv_format", "start", "sizes"),
    [
        (Heads(2, 1, 32), KvFormat.of("q8_0", "q4_0"), 62, [3]),
        (Heads(1, 1, 96, 40, has_sinks=True), KvFormat.of("q4_0", "bf16", 64), 126, [3]),
        (Heads(1, 1, 64), KvFormat.of("kvarn4", "kvarn3"), 384, [1]),
        (Heads(1, 1, 144, 130), KvFormat.of("kvarn6", "kvarn2"), 384, [1]),
        (Heads(1, 1, 512), KvFormat.of("q8_0", "q4_0"), 0, [2]),
    ],
    ids=str,
)
def test_quick_attention(heads, kv_format, start, sizes):
    kv_quant.attention(CUDA, heads, kv_format, start, sizes)


def test_fast_prefill_leaves_attention_to_the_exact_kernel(monkeypatch):
    monkeypatch.setattr(fast_prefill, "LEAST_ROWS", 3)
    monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", 2)
    decoder.matches_reference(
        FAST, Shape("f16", Heads(1, 1, 32), 32, 32, 1, format=KvFormat.of("q8_0", "q8_0", 1, "f16")), 3
    )


def test_a_runner_prepares_only_its_own_format_and_counts_its_tail(monkeypatch):
    prepared, kv_format = [], KvFormat.of("kvarn4", "q8_0", 1024)
    monkeypatch.setattr(Kernel, "prepare", lambda kernel: prepared.append(kernel.name))
    monkeypatch.setattr(Kernel, "launch", lambda *_, **__: None)
    op_list, kv, _ = decoder.decoder_ops(Shape("f16", Heads(2, 1, 256), 32, 32, format=kv_format))
    limits = EngineLimits(8, 2, 4096, 7, 2)
    CudaRunner(op_list, kv, limits).close()
    assert [name for name in prepared if name.startswith("attend")] == [
        f"attend_quantised kvarn4 q8_0 f16 256 {kind}" for kind in ("decode", "prefill")
    ]
    assert {"store_quantised", "pack_groups", "undo_hadamard"} < set(prepared)
    larger = replace(limits, pages=70, states=5)
    added = device_bytes(op_list, kv, larger) - device_bytes(op_list, kv, limits)
    assert added == kv.states_bytes(larger) - kv.states_bytes(limits) > 0


def test_a_server_checks_the_formats_and_drafts_that_it_uses():
    weights = random_weights(llama(1, 64, 64, 1, 1, 64, 32), "bf16")
    drafted = replace(weights, drafter=with_kv_format(weights, KvFormat.of("q4_0", "q4_0")))
    settings = Settings.of(draft=DraftSettings(("draft-simple",)))
    used = used_features(with_kv_format(drafted, KvFormat.of("kvarn3", "bf16", 1024)), settings)
    added = used - used_features(weights, Settings())
    assert added == {"drafts", "kv 64 kvarn3 bf16 f16", "kv 64 q4_0 q4_0"}
    names = [name for name, _ in comparisons(CudaRunner, "cuda", "quick", added)]
    assert "packing kvarn3/bf16 with 128 tokens of f16, heads of 64" in names


@pytest.mark.parametrize("types", [("q4_0", "q8_0"), ("bf16", "f16"), ("kvarn5", "kvarn2"), ("q8_0", "kvarn8")])
def test_quick_moving_pages(types):
    kv_quant.moving_pages(CUDA, Heads(2, 2, 160, rotated=32), KvFormat.of(*types))
