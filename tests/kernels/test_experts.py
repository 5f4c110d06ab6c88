"""Mixtures of experts: against their reference, and with the same bits in any batch."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.parts import floats
from warmslot.kernels import ops
from warmslot.kernels.cpu.moe.experts import HostExperts
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.reference.comparisons.backend import random_weight
from warmslot.kernels.reference.runner import ReferenceRunner

KV, ROWS = KvShape.uniform(1, 1, 16), 150
CASES = {
    "plain": (("q4_0", "q4_0", "q8_0"), 7, 3, {}),
    "mixed": (("q5_1", "iq4_nl", "nvfp4"), 256, 8, {"renormalises": False}),
    "superblocks": (("q4_k", "iq2_xxs", "q6_k"), 5, 2, {}, 256, 512),
    "clamped": (("f16", "q8_0", "f16"), 4, 4, {"limit": 0.7, "alpha": 1.702}),
    "one": (("f32", "f32", "f32"), 19, 1, {"renormalises": False}),
}


def random_experts(rng, kinds, count, used, options, hidden=64, width=96):
    shapes = (count * width, hidden), (count * width, hidden), (count * hidden, width)
    weights = [random_weight(rng, kind, *shape) for kind, shape in zip(kinds, shapes, strict=True)]
    biases = tuple(floats(rng, rows) for rows, _ in shapes) if "limit" in options else None
    return ops.Experts(ops.Buffer(hidden), ops.Buffer(count), used, *weights, ops.Buffer(hidden), biases, **options)


@pytest.fixture(params=CASES, scope="module")
def case(request):
    """The operation, and rows for its x, scores and out. Many scores are equal."""
    rng = np.random.default_rng(0)
    op = random_experts(rng, *CASES[request.param])
    x, scores, out = (floats(rng, ROWS, buffer.width) for buffer in (op.x, op.scores, op.out))
    return op, (x, scores.round(1), out)


def on_cpu(op, threads):
    return closing(CpuRunner([op], KV, EngineLimits(ROWS, 1, ROWS, 3), threads))


def run(runner, op, inputs, rows=slice(None)):
    for buffer, values in zip((op.x, op.scores, op.out), inputs, strict=True):
        runner.write(buffer, values[rows])
    runner.run([SequenceChunk([0] * len(values[rows]), 0, range(3))])
    return runner.read(op.out, len(values[rows]))


def test_experts_match_their_reference(case):
    """An activation that differs in its last bit may round to another int8, which moves its row a little."""
    with on_cpu(case[0], 3) as cpu:
        reference = ReferenceRunner(case[:1], KV, has_short_sums=cpu.has_short_sums)
        errors = np.abs(run(cpu, *case) - run(reference, *case)).max(1)
    assert np.quantile(errors, 0.9) < 2e-5 and errors.max() < 2e-2


@pytest.mark.parametrize("threads", [1, 2, 5], ids="{}threads".format)
def test_rows_ignore_their_batch_and_the_threads(case, threads):
    rng = np.random.default_rng(threads)
    with on_cpu(case[0], 1) as alone, on_cpu(case[0], threads) as runner:
        expected = np.concatenate([run(alone, *case, [row]) for row in range(ROWS)])
        for count in ROWS, 1, 2, 5, 33:
            rows = rng.permutation(ROWS)[:count]
            assert run(runner, *case, rows).tobytes() == expected[rows].tobytes()


def test_a_row_without_finite_scores_harms_no_other(case):
    op, (x, scores, out) = case
    broken = scores.copy()
    broken[0], broken[1], broken[2, ::2] = np.nan, -np.inf, np.nan
    with on_cpu(op, 2) as runner:
        assert run(runner, op, (x, broken, out))[3:].tobytes() == run(runner, *case)[3:].tobytes()


def test_host_experts_return_what_each_operation_adds(case):
    first, (x, scores, out) = case
    second = replace(first, gate=first.up, up=first.gate)
    with closing(HostExperts([first, second], ROWS, 2)) as host:
        for op, count in (second, ROWS), (first, 1), (first, 9):
            with on_cpu(op, 1) as runner:
                expected = run(runner, op, (x, scores, np.zeros_like(out)), slice(count))
            assert host.compute(op, x[:count], scores[:count]).tobytes() == expected.tobytes()
        assert host.compute(first, x[:0], scores[:0]).shape == (0, first.out.width)
        with pytest.raises(ValueError, match="300 rows"):
            host.compute(first, np.tile(x, (2, 1)), np.tile(scores, (2, 1)))
