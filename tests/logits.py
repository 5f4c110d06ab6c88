"""A model's logits at every position, from the CPU kernels."""

from contextlib import closing

import numpy as np

from warmslot.engine.sampling.sampler import JobSampler
from warmslot.kernels.cpu.runner import CpuProgram
from warmslot.kernels.interface import Capacity, Segment
from warmslot.kernels.paging import pages_for
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.requests import Job, Sampling

ROWS = 32


def any_draw(vocab_size):
    return JobSampler(Job(0, [0], Sampling(seed=0, temperature=0)), vocab_size).draw([0])


def logits_of(weights, tokens):
    """Each token is a segment of its own, so that each is sampled. A step stores all its KV before it attends."""
    *ops, sample = build_ops(weights)
    pages, draw = list(range(pages_for(len(tokens)))), any_draw(weights.config.vocab_size)
    segments = [Segment([token], position, pages, draw) for position, token in enumerate(tokens)]
    logits = []
    with closing(
        CpuProgram(ops, kv_shape(weights.config), Capacity(ROWS, ROWS, len(tokens), len(pages)), 1)
    ) as program:
        for first in range(0, len(tokens), ROWS):
            batch = segments[first : first + ROWS]
            program.run(batch)
            logits.append(program.read(sample.logits, len(batch)))
    return np.concatenate(logits)
