"""Tests that compile one kernel of each kind. ../test_compiled.py runs them in a process without the simulator."""

import numpy as np
import pytest
import torch
from cuda.bindings import driver

from benchmarks.gpu_models import llama, random_weights
from tests.cuda.parts import CUDA, FAST
from warmslot.kernels.cuda import fast_prefill, rows, tuning
from warmslot.kernels.cuda.runtime import compile_check, switches
from warmslot.kernels.cuda.runtime.compiler import registers
from warmslot.kernels.cuda.runtime.kernel import DECLARED, Floats, kernel
from warmslot.kernels.cuda.runtime.primitives import thread_index
from warmslot.kernels.cuda.runtime.work_list import list_work
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import RecurrentShape
from warmslot.kernels.reference.comparisons import (
    act_order,
    adapters,
    assistant,
    attention_kinds,
    decoder,
    drafts,
    encoders,
    history,
    kv_quant,
    mixed_kv,
    moe,
    operations,
    overlap,
    parts,
    states,
    two_way,
    wide_rows,
)
from warmslot.kernels.reference.comparisons.backend import random_weight
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.moe import Mixture
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.models.architecture import build_ops, kv_shape

SHAPE = Shape("q4_0", Heads(2, 1, 48, window=40), 32, 32, layers=1)
QUANTISED = KvFormat.of("q4_0", "kvarn7", tail_type="bf16")


def test_a_decoder_matches_its_reference():
    decoder.matches_reference(CUDA, SHAPE, 66)


def test_a_matmul_with_a_codebook_and_parts_of_superblocks():
    operations.matmul(CUDA, [("iq1_m", 19)], 512, [9])


def test_every_plan_of_a_matmul():
    tuning.require_equal_plans(random_weight(np.random.default_rng(0), "q4_0", 260, 288), 128)


def test_the_tuner():
    model = build_ops(random_weights(spec := llama(1, 32, 32, 1, 1, 32, 32), "q4_0")), kv_shape(spec)
    assert all(each.seconds > 0 for each in tuning.tune(*model, EngineLimits(2, 1, 4, 1), repeats=1).values())


def test_wide_heads_and_16_bit_floats():
    operations.attention(CUDA, Heads(2, 1, 256), [(65,), (1,)])
    operations.matmul(CUDA, [("bf16", 19)], 64, [2])


def test_act_order_and_row_factors():
    act_order.matmul(CUDA, "q4_0", 64, [2])
    moe.experts(CUDA, Mixture(("q4_0", "q4_0", "q4_0"), 3, 2, 64, 32, has_act_order=True), [2])


def test_a_decoder_is_exact():
    decoder.is_exact(CUDA, SHAPE, [66], [(1, 1), (60, 0), (5, 1)])


def test_a_hybrid_with_experts_matches_its_reference():
    heads = Heads(2, 1, 48, 5, sliding=True, has_sinks=True, rotated=16)
    mixture = Mixture(("q4_0", "q4_0", "q4_0"), 3, 2, 32, 32, is_clamped=True)
    decoder.matches_reference(CUDA, Shape("q4_0", heads, 32, 32, 2, RecurrentShape(1, 1, 48, 2, 16, 4), mixture), 7)


def test_quantised_kv():
    """In the second step some queries see group 1 in pages, and others in the tail."""
    kv_quant.attention(CUDA, Heads(2, 1, 64), QUANTISED, 380, [2, 66])
    kv_quant.packing(CUDA, Heads(1, 1, 64), QUANTISED)


def test_quantised_kv_is_exact():
    kv_quant.is_exact(CUDA, Heads(1, 1, 64), QUANTISED, 382, [65], [1, 3, 61])


def test_two_way_attention():
    two_way.attention(CUDA, Heads(2, 1, 48, 5, sliding=True), KvFormat(), 60, 68)
    two_way.attention(CUDA, Heads(1, 1, 64), QUANTISED, 380, 388)


def test_adapters():
    adapters.adapters(CUDA, "bf16", 64, (128, 6, 26), 3)


def test_what_an_encoder_needs():
    encoders.rows(CUDA, 160)
    encoders.symmetric_window(CUDA, Heads(1, 1, 16, 3), 20)


def test_a_group_that_a_wrong_draft_completed_is_packed_again():
    drafts.leave_no_trace(CUDA, SHAPE._replace(heads=Heads(1, 1, 64), format=QUANTISED), 254, [(0, 1), (0, 0)])


def test_general_operations():
    operations.general_ops(CUDA, 160)
    operations.attention(CUDA, Heads(2, 1, 64, is_normed=True, norms_values=True), [(2,)])
    wide_rows.parts_of_rows(CUDA, 160)
    wide_rows.stand_in(CUDA, "q4_0")


def test_layers_with_their_own_heads_and_shared_kv():
    layers = Heads(2, 1, 64), Heads(3, 1, 16, 40, sliding=True), Heads(2, 2, 64, rotated=16)
    mixed_kv.matches_single_layers(CUDA, layers, QUANTISED, [66, 1])


def test_what_an_assistant_needs():
    assistant.clustered_logits(CUDA, "q4_0", 35, 64, [2])
    assistant.borrowed_kv(CUDA, QUANTISED, 3, [3])


def test_residual_streams_and_the_history():
    parts.streams(CUDA, 160)
    history.looking_back(CUDA, 32, [(1, 9), (7, 1)])


def test_mamba_and_sigmoid_routing():
    states.linear_attention(CUDA, RecurrentShape(1, 1, 48, 2, 16, 4, is_mamba=True), [(5, 1), (1, 1)])
    moe.experts(CUDA, Mixture(("q4_0",) * 3, 36, 3, 32, 32, groups=4, is_capped=True), [2])
    moe.experts(CUDA, Mixture(("q4_0",) * 3, 4, 2, 32, 32, groups=1, is_gated=False), [2])


def test_latent_attention():
    attention_kinds.latent(CUDA, 2, 512, 64, [66, 1])
    parts.matmul_by_head(CUDA, "q4_0", 2, 32, 64, [1, 70])


def test_sparse_and_relative_attention():
    attention_kinds.sparse(CUDA, Heads(2, 1, 48), 3, [66, 1])
    attention_kinds.sparse(CUDA, Heads(1, 1, 64), 3, [40, 1], QUANTISED)
    attention_kinds.relative(CUDA, Heads(2, 1, 48, 40, sliding=True), 21, [66, 1])


def test_experts_in_both_tiles():
    moe.experts(CUDA, Mixture(("q4_0", "q4_0", "q4_0"), 3, 2, 32, 32), [2, 70])
    moe.experts(CUDA, Mixture(("q4_0", "q4_0", "q4_0"), 3, 2, 32, 32, is_gelu=True), [2])
    moe.experts(CUDA, Mixture(("q4_0", "q4_0", "q4_0"), 16, 5, 32, 32, is_clamped=True), [2])


@pytest.mark.parametrize("kind", ["q5_1", "mxfp4", "nvfp4", "q8_z", "fp8", "q5_k", "iq4_xs", "iq3_xxs"])
def test_each_way_to_unpack(kind):
    operations.embed(CUDA, kind, 256)


def test_fast_prefill(monkeypatch):
    monkeypatch.setattr(fast_prefill, "LEAST_ROWS", 66)
    decoder.matches_reference(FAST, SHAPE._replace(heads=Heads(2, 1, 48)), 66)


def test_pages_past_2_to_the_32_elements():
    operations.moving_pages(CUDA, Heads(2, 1, 16), first_page=1 << 20)


def test_sampling():
    operations.sampling(CUDA, 259)
    overlap.sampling_ahead(CUDA, 259, 40)


def test_the_switches_turn_off_graphs_and_dependent_launch(monkeypatch):
    def observe():
        replays, early = [], []
        launch, replay = driver.cuLaunchKernelEx, torch.cuda.CUDAGraph.replay
        with monkeypatch.context() as patches:
            for each in rows.act_and_mul, list_work:
                patches.delitem(vars(each), "loaded", raising=False)
            patches.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
            patches.setattr(driver, "cuLaunchKernelEx", lambda *args: early.append(args[0].numAttrs) or launch(*args))
            decoder.passes_tokens_on(CUDA, SHAPE, 2)
            early.clear()
            operations.act_and_mul(CUDA, 32)
        return bool(replays), any(early)

    assert observe() == (True, True)
    monkeypatch.setenv(switches.NO_GRAPHS, "1")
    assert observe() == (False, True)
    monkeypatch.setenv(switches.NO_DEPENDENT_LAUNCH, "1")
    assert observe() == (False, False)


def test_a_variant_of_every_kernel_has_run():
    ran = {kernel.function.__name__ for kernel in DECLARED if "loaded" in vars(kernel)}
    assert ran == {kernel.function.__name__ for kernel in compile_check.shipped_kernels()}


def test_the_compile_check_finds_both_faults():
    @kernel(32)
    def in_float64(out: Floats, count: int):
        for index in range(count):
            out[index] = out[index] * 0.1

    @kernel(32)
    def in_local_memory(out: Floats, index: int):
        values = registers(64, np.float32(1))
        values[thread_index()] = out[0]
        out[1] = values[index]

    reports = list(compile_check.check([80, 120], [in_float64, in_local_memory]))
    assert [(bool(r.hot_float64), bool(r.spilled_bytes), len(r.faults)) for r in reports[::2]] == [(1, 0, 1), (0, 1, 1)]
    assert [report.architecture for report in reports if report.faults] == [80, 120, 80, 120]
