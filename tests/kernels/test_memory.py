"""What a runner takes of memory."""

from contextlib import closing

import numpy as np
import psutil

from tests.kernels.parts import floats
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.weights import Weight


def resident_bytes():
    return psutil.Process().memory_info().rss


def test_loading_holds_little_beyond_the_packed_weights():
    """A model's largest matrix comes last, and is half of this one."""
    samples = []

    def read(rows):
        data = np.ones((rows, 576), np.uint8)
        samples.append(resident_bytes() + data.nbytes)  # once it is copied to its place
        return data

    weights = [Weight("iq4_nl", rows, 1024, lambda rows=rows: read(rows)) for rows in [2048] * 32 + [65536]]
    x, total = ops.Buffer(1024), sum(weight.nbytes for weight in weights)
    runner, before = [ops.Matmul(x, (weight,), ops.Buffer(weight.rows)) for weight in weights], resident_bytes()
    CpuRunner(runner, KvShape.uniform(1, 1, 16), EngineLimits(1, 1, 64, 1), 1).close()
    assert max(samples) - before < 1.15 * total


def test_a_runner_beside_another_packs_only_the_weights_that_it_adds():
    reads, rng = [], np.random.default_rng(0)
    data = [floats(rng, 32, 32).view(np.uint8) for _ in range(2)]
    weights = [Weight("f32", 32, 32, lambda i=i: reads.append(i) or data[i]) for i in range(2)]
    x, out, shape = ops.Buffer(32), ops.Buffer(32), (KvShape.uniform(1, 1, 16), EngineLimits(32, 1, 64, 1), 2)
    op_list = [ops.Matmul(x, (weight,), out, residual=True) for weight in weights]
    with closing(CpuRunner(op_list[:1], *shape)) as first, closing(CpuRunner(op_list, *shape, beside=first)) as both:
        both.write(x, np.eye(32, dtype=np.float32))
        both.run([SequenceChunk([0] * 32, 0, [0])])
        np.testing.assert_array_equal(both.read(out, 32).T, data[0].view(np.float32) + data[1].view(np.float32))
    assert reads == [0, 1]


def test_states_take_memory_only_once_they_are_used():
    kv = KvShape.uniform(1, 8, 64, 12, 128, RecurrentShape(4, 16, 128, 48, 128, 4))
    CpuRunner([], kv, EngineLimits(64, 1, 64, 1), 1).close()  # compiles
    before = resident_bytes()
    with closing(CpuRunner([], kv, EngineLimits(64, 1, 64, 1, states=40), 1)) as runner:
        runner.copy_state(0, 7, 100)
        assert resident_bytes() - before < 2 * kv.state_blob_bytes(100)
