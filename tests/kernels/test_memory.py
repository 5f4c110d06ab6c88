"""What a program takes of memory."""

from contextlib import closing

import numpy as np
import psutil

from warmslot.kernels import ops
from warmslot.kernels.cpu.program import CpuProgram
from warmslot.kernels.interface import Capacity, KvShape, RecurrentShape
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

    weights = [Weight("nl4", rows, 1024, lambda rows=rows: read(rows)) for rows in [2048] * 32 + [65536]]
    x, total = ops.Buffer(1024), sum(weight.nbytes for weight in weights)
    program, before = [ops.Matmul(x, (weight,), ops.Buffer(weight.rows)) for weight in weights], resident_bytes()
    CpuProgram(program, KvShape(1, 1, 16), Capacity(1, 1, 64, 1), 1).close()
    assert max(samples) - before < 1.15 * total


def test_states_take_memory_only_once_they_are_used():
    kv = KvShape(1, 8, 64, 12, 128, RecurrentShape(4, 16, 128, 48, 128, 4))
    CpuProgram([], kv, Capacity(64, 1, 64, 1), 1).close()  # compiles
    before = resident_bytes()
    with closing(CpuProgram([], kv, Capacity(64, 1, 64, 1, states=40), 1)) as program:
        program.copy_state(0, 7, 100)
        assert resident_bytes() - before < 2 * kv.state_bytes(64)
