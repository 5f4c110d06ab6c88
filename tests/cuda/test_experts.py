"""Mixtures of experts, on the device and on the host."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.cuda.parts import CUDA
from warmslot.kernels.cuda.moe import expert_matmul, experts
from warmslot.kernels.cuda.runner import CudaRunner, device_bytes
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons import decoder, moe
from warmslot.kernels.reference.comparisons.backend import floats
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.moe import Mixture, experts_op
from warmslot.kernels.reference.comparisons.operations import Heads

SMALL, NO_KV, ROOM = Mixture(("f16", "f16", "f16"), 3, 2, 32, 32), KvShape.uniform(1, 1, 16), EngineLimits(4, 1, 4, 1)


def lone_op(shape):
    buffers = Buffer(shape.hidden_size), Buffer(shape.experts), Buffer(shape.hidden_size)
    return experts_op(np.random.default_rng(0), shape, *buffers)


@pytest.mark.parametrize(
    ("shape", "token_counts"),
    [
        (SMALL._replace(is_clamped=True), [1, 9, 10]),  # a second small tile, then a large one
        (Mixture(("q4_1", "bf16", "q5_0"), 37, 5, 32, 32, renormalises=False), [1]),
        (Mixture(("iq1_m", "iq1_m", "q4_0"), 2, 1, 256, 32), [1, 13]),  # a codebook and a head, in both tiles
        (Mixture(("f16", "f16", "f16"), 1, 1, 544, 96), [1]),
        (Mixture(("f16", "f16", "f16"), 1, 1, 32, 32), [65, 1]),
    ],
    ids=str,
)
def test_quick_experts_match_their_reference_in_any_batch(shape, token_counts):
    moe.experts(CUDA, shape, token_counts)


def test_rows_that_pad_a_graph_or_score_nan_are_routed_within_bounds(monkeypatch):
    monkeypatch.setattr(device, "capture", lambda launches: launches)
    op, seen = lone_op(SMALL), []
    with closing(CudaRunner([op], NO_KV, ROOM)) as runner:
        monkeypatch.setattr(expert_matmul, "multiply", lambda _, __, groups, ___: seen.append(groups.counts.clone()))
        runner.write(op.scores, np.array([[np.nan] * 3, [-np.inf, np.inf, np.nan], [0, 1, 2], [0, 1, 2]], "f"))
        runner.run([SequenceChunk([0] * 3, 0, [0])])
    assert seen[0].cpu().numpy().view(np.int32).tolist() == [3, 2, 3, 1]


def test_a_step_that_fails_midway_leaves_no_routes_behind(monkeypatch):
    monkeypatch.setattr(device, "capture", lambda launches: launches)
    op, rng = lone_op(SMALL), np.random.default_rng(0)
    inputs = {buffer: floats(rng, 1, buffer.width) for buffer in (op.x, op.scores, op.out)}
    with CUDA.references([op], replace(ROOM, batch_tokens=1)) as references:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(experts.activate_pairs, "launch", lambda *_, **__: 1 / 0)
            references.tested.run([SequenceChunk([0], 0, [0])])
        references.compare([SequenceChunk([0], 0, [0])], inputs, op.out, 8e-3)


def test_experts_on_the_host_match_their_reference_alone_and_in_a_decoder():
    shape = SMALL._replace(is_clamped=True, on_host=True)
    moe.experts(CUDA, shape, [1, 3])
    decoder.matches_reference(CUDA, Shape("f16", Heads(1, 1, 32), 32, 32, 1, mixture=shape), 3)


def test_experts_on_the_host_take_no_device_memory_and_name_their_place():
    op = lone_op(SMALL._replace(experts=64))
    on_host = replace(op, on_host=True)
    weight_bytes = op.gate.nbytes + op.up.nbytes + op.down.nbytes
    assert device_bytes([on_host], NO_KV, ROOM) < weight_bytes / 10 < weight_bytes < device_bytes([op], NO_KV, ROOM)

    def numerics(*op_list):
        with closing(CudaRunner(op_list, NO_KV, replace(ROOM, batch_tokens=1), host_threads=2)) as tested:
            return tested.numerics

    plain, first, second = numerics(), numerics(on_host, op), numerics(op, on_host)
    assert numerics(op) == plain and first != second and first.startswith(plain) and "cpu/" in first


def test_too_many_experts_are_refused():
    with pytest.raises(ValueError, match="at most 1024 experts, not 1025"):
        device_bytes([lone_op(SMALL._replace(experts=1025))], NO_KV, ROOM)
