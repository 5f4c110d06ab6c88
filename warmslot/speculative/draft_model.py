"""Runs a model and the smaller one that drafts for it as one runner."""

import time
from collections.abc import Sequence

from warmslot.kernels.drafted_kv import DraftedKv, state_parts
from warmslot.kernels.interface import EngineLimits, KvBlob, KvStore, ModelRunner, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import pages_for
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput
from warmslot.speculative.backlog import DeferredChunk, is_due, merged
from warmslot.speculative.drafting import DraftingRunner, Rows


class DraftModelRunner(DraftingRunner):
    """Both models have every page and state under the same numbers, so the cache treats them as one."""

    def __init__(
        self, target: ModelRunner, drafter: ModelRunner, kv: DraftedKv, limits: EngineLimits, min_probability: float
    ) -> None:
        super().__init__(target, drafter, [(target, kv.target), (drafter, kv.drafter)], min_probability)
        self._kv, self._limits = kv, limits
        self._backlog: list[DeferredChunk] = []
        self.numerics = f"{target.numerics}, drafted by {drafter.numerics} with kv={kv.drafter.format}"

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        self._started_at = time.perf_counter()
        self._defer([self._deferred(chunk._replace(inserted=None)) for chunk in batch])
        self._target.submit(batch)

    def collect(self) -> list[SamplerOutput]:
        outputs = self._target.collect()
        self.last_step_s = time.perf_counter() - self._started_at
        return outputs

    def read_state(self, state: int, position: int) -> bytes:
        return b"".join([runner.read_state(state, position) for runner, _ in self._for_states()])

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        if len(blob) != (size := self._kv.state_blob_bytes(position)):
            raise ValueError(f"a state after {position} tokens has {size} bytes, not {len(blob)}")
        parts = [part for part in state_parts(self._kv, blob, position)[0] if part.kv.has_state]
        for (runner, _), part in zip(self._for_states(), parts, strict=True):
            runner.write_state(state, position, part.blob)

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
        own = chunk._replace(tokens=list(chunk.tokens), pages=pages, draw=draw, checks=(), scoring=())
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
        """A drafter with states drafts on copies."""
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

    def _following(self, last: SequenceChunk, pages: Sequence[int]) -> SequenceChunk:
        coordinates = None if last.coordinates is None else last.coordinates[-1:] + 1
        return SequenceChunk([], last.end, pages, state=last.state, coordinates=coordinates)

    def _hidden_at(self, state: int, position: int) -> Rows | None:
        return None


def _with_drafts(chunk: SequenceChunk, drafts: int) -> SequenceChunk:
    return chunk._replace(draw=SamplerInput(), checks=[SamplerInput()] * drafts) if drafts else chunk
