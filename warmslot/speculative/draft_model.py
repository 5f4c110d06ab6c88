"""Runs a model and the smaller one that drafts for it as one runner."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.drafted_kv import DraftedKv, row_parts, state_parts
from warmslot.kernels.interface import EngineLimits, KvBlob, ModelRunner, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.paging import pages_for
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput, SamplerParams
from warmslot.kernels.split import join_layers
from warmslot.speculative.backlog import DeferredChunk, is_due, merged

Rows = NDArray[np.float32]


class DraftModelRunner(ModelRunner):
    """Both models have every page and state under the same numbers, so the cache treats them as one."""

    steps_in_flight = 1

    def __init__(
        self, target: ModelRunner, drafter: ModelRunner, kv: DraftedKv, limits: EngineLimits, min_probability: float
    ) -> None:
        self._target, self._drafter, self._kv, self._limits = target, drafter, kv, limits
        self._min_logprob = math.log(min_probability) if min_probability > 0 else None
        self._backlog: list[DeferredChunk] = []
        self.numerics = f"{target.numerics}, drafted by {drafter.numerics} with kv={kv.drafter.format}"
        self.has_short_sums = target.has_short_sums

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        self._started_at = time.perf_counter()
        self._defer([self._deferred(chunk._replace(inserted=None)) for chunk in batch])
        self._target.submit(batch)

    def check(self) -> None:
        self._target.check()

    def fetch_states(self) -> Callable[[], Rows]:
        return self._target.fetch_states()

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
                    step.append(DeferredChunk(_following(last, drawn.token, chunks[index].pages), hidden))
        return drafts

    def copy_page(self, source: int, target: int) -> None:
        for runner in self._for_pages():
            runner.copy_page(source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return join_layers([runner.read_rows(page, count) for runner in self._for_pages()], count)

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        for runner, part in zip(self._for_pages(), row_parts(self._kv, blob), strict=True):
            runner.write_rows(page, offset, part.blob, shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        for runner, _ in self._for_states():
            runner.copy_state(source, target, position)

    def read_state(self, state: int, position: int) -> bytes:
        return b"".join([runner.read_state(state, position) for runner, _ in self._for_states()])

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        if len(blob) != (size := self._kv.state_blob_bytes(position)):
            raise ValueError(f"a state after {position} tokens has {size} bytes, not {len(blob)}")
        parts = [part for part in state_parts(self._kv, blob, position)[0] if part.kv.has_state]
        for (runner, _), part in zip(self._for_states(), parts, strict=True):
            runner.write_state(state, position, part.blob)

    def read(self, buffer: Buffer, rows: int) -> Rows:
        return self._target.read(buffer, rows)

    def write(self, buffer: Buffer, values: Rows) -> None:
        self._target.write(buffer, values)

    def close(self) -> None:
        self._drafter.close()
        self._target.close()

    def _for_pages(self) -> tuple[ModelRunner, ModelRunner]:
        self._catch_up()
        return self._target, self._drafter

    def _for_states(self) -> list[tuple[ModelRunner, KvShape]]:
        if self._kv.drafter.has_state:
            self._catch_up()
        both = (self._target, self._kv.target), (self._drafter, self._kv.drafter)
        return [(runner, kv) for runner, kv in both if kv.has_state]

    def _deferred(
        self, chunk: SequenceChunk, hidden: Rows | None = None, draw: SamplerInput | None = None
    ) -> DeferredChunk:
        pages = list(chunk.pages[: pages_for(chunk.position + len(chunk.tokens))])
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
            self._deferred(chunk, self._hidden_before(chunk), self._draw_like(chunk.draw or SamplerInput()))
            for chunk in chunks
        ]
        if not self._kv.drafter.has_state:
            return self._after_backlog(step)
        self._catch_up()
        for spare, chunk in enumerate(chunks, self._limits.states):
            self._drafter.copy_state(chunk.state, spare, chunk.position)
        return [DeferredChunk(each.chunk._replace(state=spare)) for spare, each in enumerate(step, self._limits.states)]

    def _draw_like(self, draw: SamplerInput) -> SamplerInput:
        """Keeps the target's sampler and random number, with which similar distributions tend to give one token."""
        return draw._replace(params=_reporting(draw.params, self._min_logprob is not None))

    def _run(self, step: list[DeferredChunk]) -> list[SamplerOutput]:
        return self._drafter.run([each.chunk for each in step])

    def _hidden_before(self, chunk: SequenceChunk) -> Rows | None:
        return None

    def _carried(self, draws: int) -> Sequence[Rows | None]:
        """Returns the hidden state that goes with each token of the last step's draws. Only an MTP head has any."""
        return [None] * draws


@lru_cache(256)
def _reporting(params: SamplerParams, has_logprob: bool) -> SamplerParams:
    return replace(params, top_logprobs=0 if has_logprob else -1, post_sampling=False)


def _with_drafts(chunk: SequenceChunk, drafts: int) -> SequenceChunk:
    return chunk._replace(draw=SamplerInput(), checks=[SamplerInput()] * drafts) if drafts else chunk


def _following(last: DeferredChunk, token: int, pages: Sequence[int]) -> SequenceChunk:
    """Returns a draft's next chunk. It drops the mask, which holds for one token, and reuses the first penalties."""
    draw, coordinates = last.chunk.draw, last.chunk.coordinates
    assert draw
    draw = draw._replace(position=draw.position + 1, mask=None)
    coordinates = None if coordinates is None else coordinates[-1:] + 1
    return SequenceChunk([token], last.end, pages, draw, last.chunk.state, coordinates=coordinates)
