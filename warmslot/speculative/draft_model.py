"""Runs a model and the smaller one that drafts for it as one runner."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.drafted_kv import DraftedKv, state_parts
from warmslot.kernels.interface import EngineLimits, KvBlob, KvStore, ModelRunner, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import pages_for
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput, SamplerParams
from warmslot.kernels.split import JoinedRunner
from warmslot.speculative.backlog import DeferredChunk, is_due, merged

Rows = NDArray[np.float32]


class DraftModelRunner(JoinedRunner):
    """Both models have every page and state under the same numbers, so the cache treats them as one."""

    steps_in_flight = 1

    def __init__(
        self, target: ModelRunner, drafter: ModelRunner, kv: DraftedKv, limits: EngineLimits, min_probability: float
    ) -> None:
        super().__init__([(target, kv.target), (drafter, kv.drafter)], target)
        self._target, self._drafter, self._kv, self._limits = target, drafter, kv, limits
        self._min_logprob = math.log(min_probability) if min_probability > 0 else None
        self._backlog: list[DeferredChunk] = []
        self.numerics = f"{target.numerics}, drafted by {drafter.numerics} with kv={kv.drafter.format}"
        self.has_short_sums = target.has_short_sums

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        self._started_at = time.perf_counter()
        self._defer([self._deferred(chunk._replace(inserted=None)) for chunk in batch])
        self._target.submit(batch)

    def collect(self) -> list[SamplerOutput]:
        outputs = self._target.collect()
        self.last_step_s = time.perf_counter() - self._started_at
        return outputs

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
                    live.append(index)
                    step.append(DeferredChunk(_following(last.chunk, drawn.token, chunks[index].pages), hidden))
        return drafts

    def read_state(self, state: int, position: int) -> bytes:
        return b"".join([runner.read_state(state, position) for runner, _ in self._for_states()])

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        if len(blob) != (size := self._kv.state_blob_bytes(position)):
            raise ValueError(f"a state after {position} tokens has {size} bytes, not {len(blob)}")
        parts = [part for part in state_parts(self._kv, blob, position)[0] if part.kv.has_state]
        for (runner, _), part in zip(self._for_states(), parts, strict=True):
            runner.write_state(state, position, part.blob)

    def close(self) -> None:
        self._drafter.close()
        self._target.close()

    def _for_pages(self) -> Sequence[tuple[KvStore, KvShape]]:
        self._catch_up()
        return self._parts

    def _for_states(self) -> Sequence[tuple[KvStore, KvShape]]:
        if self._kv.drafter.has_state:
            self._catch_up()
        return self._stateful

    def _deferred(
        self, chunk: SequenceChunk, hidden: Rows | None = None, draw: SamplerInput | None = None
    ) -> DeferredChunk:
        pages = list(chunk.pages[: pages_for(chunk.end)])
        own = chunk._replace(tokens=list(chunk.tokens), pages=pages, draw=draw, checks=())
        return DeferredChunk(own, hidden, len(chunk.checks))

    def _defer(self, batch: list[DeferredChunk]) -> None:
        self._backlog = self._after_backlog(batch)
        if is_due(self._backlog):
            self._catch_up()

    def _after_backlog(self, batch: list[DeferredChunk]) -> list[DeferredChunk]:
        """Empties the backlog, by merging it into the step that this returns or else by computing it."""
        if step := merged(self._backlog, batch, self._limits.batch_tokens):
            self._backlog = []
            return step
        self._catch_up()
        return batch

    def _catch_up(self) -> None:
        step, self._backlog = self._backlog, []
        if self._kv.drafter.has_state:  # a state can rewind only to a draft, and a draft needs a draw
            step = [DeferredChunk(_with_drafts(each.chunk, each.drafts)) for each in step]
        if step:
            self._run(step)

    def _first_step(self, chunks: list[SequenceChunk]) -> list[DeferredChunk]:
        """Returns a draft's first step, which ends with the given chunks. A drafter with states drafts on copies."""
        step = [
            self._deferred(chunk, self._hidden_at(chunk.state, chunk.position), self._draw_like(chunk))
            for chunk in chunks
        ]
        if not self._kv.drafter.has_state:
            return self._after_backlog(step)
        self._catch_up()
        for spare, chunk in enumerate(chunks, self._limits.states):
            self._drafter.copy_state(chunk.state, spare, chunk.position)
        return [DeferredChunk(each.chunk._replace(state=spare)) for spare, each in enumerate(step, self._limits.states)]

    def _draw_like(self, chunk: SequenceChunk) -> SamplerInput:
        """Keeps the target's sampler and random number, with which similar distributions tend to give one token."""
        draw = chunk.draw or SamplerInput()
        return draw._replace(params=_reporting(draw.params, self._min_logprob is not None))

    def _run(self, step: list[DeferredChunk]) -> list[SamplerOutput]:
        return self._drafter.run([each.chunk for each in step])

    def _hidden_at(self, state: int, position: int) -> Rows | None:
        return None

    def _carried(self, draws: int) -> Sequence[Rows | None]:
        """Returns the hidden state that goes with each token of the last step's draws. Only an MTP head has any."""
        return [None] * draws


@lru_cache(256)
def _reporting(params: SamplerParams, has_logprob: bool) -> SamplerParams:
    return replace(params, top_logprobs=0 if has_logprob else -1, post_sampling=False)


def _with_drafts(chunk: SequenceChunk, drafts: int) -> SequenceChunk:
    return chunk._replace(draw=SamplerInput(), checks=[SamplerInput()] * drafts) if drafts else chunk


def _following(last: SequenceChunk, token: int, pages: Sequence[int]) -> SequenceChunk:
    """Returns a draft's next chunk. It drops the mask, which holds for one token, and reuses the first penalties."""
    assert last.draw
    draw = last.draw._replace(position=last.draw.position + 1, mask=None)
    coordinates = None if last.coordinates is None else last.coordinates[-1:] + 1
    return SequenceChunk([token], last.end, pages, draw, last.state, coordinates=coordinates)
