"""Runs the CPU kernel and its reference on rows of logits."""

import numpy as np
import torch

from warmslot.engine.sampling.sampler import RequestSampler
from warmslot.kernels.cpu.sampling.sampler import Sampler
from warmslot.kernels.reference.sampling import sample
from warmslot.requests import EngineRequest, SamplingParams


def request_draw(vocab_size, tokens=(0,), request=None, mask=None, **settings):
    """`request` holds fields of the `EngineRequest`, and `settings` those of its `SamplingParams`."""
    request = EngineRequest(0, list(tokens), SamplingParams(**{"seed": 0} | settings), **request or {})
    return RequestSampler(request, vocab_size).draw(request.prompt, mask=mask)


def padded(rows):
    """The columns past the vocabulary would win if they were read."""
    count, vocab_size = np.shape(rows)
    logits = np.full((count, -(-vocab_size // 32) * 32), 1e9, np.float32)
    logits[:, :vocab_size] = rows
    return logits


def run_kernel(bound, first, last, thread):
    bound.kernel.as_function(first, last, thread, *bound.arguments)()


def on_kernel(rows, draws):
    logits = padded(rows)
    sampler = Sampler(logits, len(rows[0]), threads=1)
    sampler.load(draws)
    run_kernel(sampler.kernel, 0, len(draws), 0)
    assert logits.tobytes() == padded(rows).tobytes()
    return sampler.results(len(draws))


def on_reference(rows, draws):
    return [sample(torch.tensor(row, dtype=torch.float32), draw) for row, draw in zip(rows, draws, strict=True)]
