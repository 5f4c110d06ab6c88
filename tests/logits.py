"""A model's logits at every position, from the CPU kernels."""

from contextlib import closing

import numpy as np

from warmslot.engine.sampling.sampler import RequestSampler
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import pages_for
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.requests import EngineRequest, SamplingParams

ROWS = 32


def any_draw(vocab_size):
    return RequestSampler(EngineRequest(0, [0], SamplingParams(seed=0, temperature=0)), vocab_size).draw([0])


def logits_of(weights, tokens):
    """Each token is a chunk of its own, so that each is sampled. A step stores all its KV before it attends."""
    *ops, sample = build_ops(weights)
    pages, draw = list(range(pages_for(len(tokens)))), any_draw(weights.spec.vocab_size)
    chunks = [SequenceChunk([token], position, pages, draw) for position, token in enumerate(tokens)]
    logits = []
    with closing(
        CpuRunner(ops, kv_shape(weights.spec), EngineLimits(ROWS, ROWS, len(tokens), len(pages)), 1)
    ) as runner:
        for first in range(0, len(tokens), ROWS):
            batch = chunks[first : first + ROWS]
            runner.run(batch)
            logits.append(runner.read(sample.logits, len(batch)))
    return np.concatenate(logits)
