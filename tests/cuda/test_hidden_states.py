from contextlib import closing
from dataclasses import replace

import numpy as np

from benchmarks.gpu_models import llama, random_weights
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.reference.weights import as_floats
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams, Step, mask_of
from warmslot.models.architecture import build_ops, kv_shape

CONFIG = llama(1, 32, 64, 2, 1, 16, 50)
WEIGHTS = random_weights(CONFIG, "q4_0")
OPS = build_ops(WEIGHTS, hidden_states=True)
TEXT = [7, 30, 2, 11, 45]


def submitted(runner, *batch):
    runner.submit(batch)
    return runner.fetch_states()


def test_quick_states_match_the_reference_and_ignore_chunks_neighbours_and_steps_in_flight():
    # With quantised weights the reference would round its inputs to int8, which CUDA does not.
    unrounded = replace(WEIGHTS, matrices={name: as_floats(weight) for name, weight in WEIGHTS.matrices.items()})
    reference = ReferenceRunner(build_ops(unrounded, hidden_states=True), kv_shape(CONFIG))
    expected = submitted(reference, SequenceChunk(TEXT, 0, [0]))()
    with closing(CudaRunner(OPS, kv_shape(CONFIG), EngineLimits(8, 2, 64, 3))) as runner:
        read = submitted(runner, SequenceChunk(TEXT, 0, [0]))
        runner.collect()
        whole = read()
        assert whole.shape == expected.shape and np.abs(whole - expected).max() < 0.01 * expected.std()

        masked = SamplerInput(SamplerParams((Step.BIAS, Step.TEMPERATURE)), mask=mask_of([33], CONFIG.vocab_size))
        first = submitted(runner, SequenceChunk([3], 0, [1], masked), SequenceChunk(TEXT[:2], 0, [2]))
        second = submitted(runner, SequenceChunk(TEXT[2:], 2, [2]))
        assert [drawn.token for drawn in runner.collect() + runner.collect()] == [33]
        assert np.array_equal(np.concatenate([first()[1:], second()]), whole)
