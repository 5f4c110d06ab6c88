"""The GPU's kernels for adapters and for encoders, and prompt logprobs through its sampler."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.gpu_models import llama, random_weights
from tests.cuda.parts import CUDA
from warmslot.engine.sampling.scoring import PromptScorer
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.reference.comparisons import adapters, encoders
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams, Step
from warmslot.models.architecture import build_ops, kv_shape


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_quick_adapters(kind):
    adapters.adapters(CUDA, kind, 64, (128, 6, 26), 3)


@pytest.mark.slow
def test_adapters_after_split_and_whole_products():
    adapters.adapters(CUDA, "f16", 2080, (32, 6, 26), 70)


def test_quick_encoder_operations():
    encoders.rows(CUDA, 160)
    encoders.symmetric_window(CUDA, Heads(1, 1, 16, 3), 20)


def test_quick_scores_are_the_bits_of_generation():
    weights, tokens, reported = random_weights(spec := llama(1, 32, 64, 2, 1, 16, 50), "q4_0"), [7], []
    params = SamplerParams((Step.TOP_K, Step.TEMPERATURE), top_k=20, temperature=2.0, top_logprobs=2)
    with closing(CudaRunner(build_ops(weights), kv_shape(spec), EngineLimits(8, 1, 64, 2, scored_tokens=4))) as runner:
        for position in range(3):
            (drawn,) = runner.run([SequenceChunk(tokens[-1:], position, [0], SamplerInput(params, position))])
            tokens.append(drawn.token)
            reported.append(drawn)
        *scoring, last = PromptScorer(tokens, 2).draws(0, 3)
        scored = runner.run([SequenceChunk(tokens[:3], 0, [1], last, scoring=scoring)])
    assert [each[:3] for each in scored] == [each[:3] for each in reported] and np.isfinite(scored[0].logprob)
