"""Runs an encoder, whose tokens all see each other and which keeps nothing between steps.

An input is often far less work than the calls that bring a request to its device. So one request packs many inputs,
and comes as one chunk whose first coordinate starts again from 0 at each of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from warmslot.kernels.interface import EngineLimits, ModelRunner, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import pages_for
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.kernels.split import JoinedRunner

MAX_STEP_INPUTS = 512
"""The requests of all slots together may have this many inputs."""


def encoder_limits(limits: EngineLimits) -> EngineLimits:
    """Returns what the backend's runner is built for. To that, each input is a sequence."""
    return replace(limits, sequences=min(MAX_STEP_INPUTS, limits.batch_tokens))


class EncoderRunner(JoinedRunner):
    """Gives each input pages of its own for the length of a step, whichever pages its chunk lists."""

    def __init__(self, runner: ModelRunner, kv: KvShape) -> None:
        super().__init__([(runner, kv)], runner)
        self.numerics, self.steps_in_flight = runner.numerics, runner.steps_in_flight

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        inputs, page = list[SequenceChunk](), 0
        for chunk in (each for packed in batch for each in _inputs(packed)):
            pages = range(page, page := page + pages_for(chunk.end))
            inputs.append(chunk._replace(pages=list(pages), state=len(inputs)))
        self.last.submit(inputs)

    def collect(self) -> list[SamplerOutput]:
        outputs = self.last.collect()
        self.last_step_s = self.last.last_step_s
        return outputs

    def close(self) -> None:
        self.last.close()


def _inputs(chunk: SequenceChunk) -> Iterator[SequenceChunk]:
    if (coordinates := chunk.coordinates) is None:
        yield chunk
        return
    for start, end in pairwise([*np.flatnonzero(coordinates[:, 0] == 0).tolist(), len(coordinates)]):
        yield chunk._replace(
            tokens=chunk.tokens[start:end], coordinates=coordinates[start:end], two_way_end=end - start
        )
