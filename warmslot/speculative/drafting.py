"""The loop in which any kind of model drafts for its target, token by token."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import KvStore, ModelRunner, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput, SamplerParams
from warmslot.kernels.split import JoinedRunner
from warmslot.speculative.backlog import DeferredChunk

Rows = NDArray[np.float32]


class DraftingRunner(JoinedRunner):
    """Runs a target and its drafter as one runner. `parts` lists those of the two that hold KV."""

    steps_in_flight = 1

    def __init__(
        self,
        target: ModelRunner,
        drafter: ModelRunner,
        parts: Sequence[tuple[KvStore, KvShape]],
        min_probability: float,
    ) -> None:
        super().__init__(parts, target)
        self._target, self._drafter = target, drafter
        self._min_logprob = math.log(min_probability) if min_probability > 0 else None
        self.has_short_sums = target.has_short_sums

    def propose(self, chunks: Sequence[SequenceChunk], lengths: Sequence[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in chunks]
        live = [index for index, length in enumerate(lengths) if length > 0]
        if not live:
            return drafts
        step = self._first_step([chunks[index] for index in live])
        while live:
            outputs = self._run(step)
            rows = zip(live, step[-len(live) :], outputs, self._carried(len(live)), strict=True)
            live, step = [], []
            for index, last, drawn, hidden in rows:
                if self._min_logprob is not None and (drawn.logprob or 0) < self._min_logprob:
                    continue
                drafts[index].append(drawn.token)
                if len(drafts[index]) < lengths[index]:
                    following = self._following(last.chunk, chunks[index].pages)
                    live.append(index)
                    step.append(DeferredChunk(following._replace(tokens=[drawn.token], draw=_next(last.chunk)), hidden))
        return drafts

    def close(self) -> None:
        self._drafter.close()
        self._target.close()

    @abstractmethod
    def _first_step(self, chunks: list[SequenceChunk]) -> list[DeferredChunk]:
        """Returns a draft's first step, which ends with one chunk for each of the given ones."""

    @abstractmethod
    def _following(self, last: SequenceChunk, pages: Sequence[int]) -> SequenceChunk:
        """Says where a draft's next token goes. The result's tokens and draw do not matter."""

    def _run(self, step: list[DeferredChunk]) -> list[SamplerOutput]:
        return self._drafter.run([each.chunk for each in step])

    def _carried(self, draws: int) -> Sequence[Rows | None]:
        """Returns the hidden state that goes with each token of the last step's draws, if the drafter reads any."""
        return [None] * draws

    def _draw_like(self, chunk: SequenceChunk) -> SamplerInput:
        """Keeps the target's sampler and random number, with which similar distributions tend to give one token."""
        draw = chunk.draw or SamplerInput()
        return draw._replace(params=_reporting(draw.params, self._min_logprob is not None))


@lru_cache(256)
def _reporting(params: SamplerParams, has_logprob: bool) -> SamplerParams:
    return replace(params, top_logprobs=0 if has_logprob else -1, post_sampling=False)


def _next(last: SequenceChunk) -> SamplerInput:
    """Returns a draft's next draw. It drops the mask, which holds for one token, and reuses the first penalties."""
    assert last.draw
    return last.draw._replace(position=last.draw.position + 1, mask=None)
