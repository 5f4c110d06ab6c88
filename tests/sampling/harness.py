"""Runs the CPU kernel and its twin on rows of logits."""

import numpy as np
import torch

from warmslot.engine.sampling.sampler import JobSampler
from warmslot.kernels.cpu.sampling.sampler import Sampler
from warmslot.kernels.reference.sampling import sample
from warmslot.requests import Job, Sampling


def job_draw(vocab_size, tokens=(0,), job=None, mask=None, **settings):
    """`job` holds fields of the `Job`, and `settings` those of its `Sampling`."""
    job = Job(0, list(tokens), Sampling(**{"seed": 0} | settings), **job or {})
    return JobSampler(job, vocab_size).draw(job.prompt, mask=mask)


def padded(rows):
    """The columns past the vocabulary would win if they were read."""
    count, vocab_size = np.shape(rows)
    logits = np.full((count, -(-vocab_size // 32) * 32), 1e9, np.float32)
    logits[:, :vocab_size] = rows
    return logits


def run_stage(stage, first, last, thread):
    stage.kernel.bind(first, last, thread, *stage.arguments)()


def on_kernel(rows, draws):
    logits = padded(rows)
    sampler = Sampler(logits, len(rows[0]), threads=1)
    sampler.load(draws)
    run_stage(sampler.stage, 0, len(draws), 0)
    assert logits.tobytes() == padded(rows).tobytes()
    return sampler.results(len(draws))


def on_twin(rows, draws):
    return [sample(torch.tensor(row, dtype=torch.float32), draw) for row, draw in zip(rows, draws, strict=True)]
