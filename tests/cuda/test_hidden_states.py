from contextlib import closing

import numpy as np

from benchmarks.gpu_models import llama, random_weights
from warmslot.kernels.cuda.runner import CudaProgram
from warmslot.kernels.interface import Capacity, Segment
from warmslot.kernels.reference.runner import ReferenceProgram
from warmslot.kernels.sampler_io import Draw, Recipe, Step, mask_of
from warmslot.models.architecture import build_ops, kv_shape

CONFIG = llama(1, 32, 64, 2, 1, 16, 50)
OPS = build_ops(random_weights(CONFIG, "q4_0"), hidden_states=True)
TEXT = [7, 30, 2, 11, 45]


def submitted(program, *batch):
    program.submit(batch)
    return program.fetch_states()


def test_quick_states_match_the_twin_and_ignore_chunks_neighbours_and_steps_in_flight():
    twin = ReferenceProgram(OPS, kv_shape(CONFIG))
    expected = submitted(twin, Segment(TEXT, 0, [0]))()
    with closing(CudaProgram(OPS, kv_shape(CONFIG), Capacity(8, 2, 64, 3))) as program:
        read = submitted(program, Segment(TEXT, 0, [0]))
        program.collect()
        whole = read()
        assert whole.shape == expected.shape and np.abs(whole - expected).max() < 0.05 * expected.std()

        masked = Draw(Recipe((Step.BIAS, Step.TEMPERATURE)), mask=mask_of([33], CONFIG.vocab_size))
        first = submitted(program, Segment([3], 0, [1], masked), Segment(TEXT[:2], 0, [2]))
        second = submitted(program, Segment(TEXT[2:], 2, [2]))
        assert [drawn.token for drawn in program.collect() + program.collect()] == [33]
        assert np.array_equal(np.concatenate([first()[1:], second()]), whole)
