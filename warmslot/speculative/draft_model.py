"""A model and the smaller one that drafts for it, as one program."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import Capacity, Image, KvShape, Program, Segment
from warmslot.kernels.ops import Buffer
from warmslot.kernels.paging import pages_for
from warmslot.kernels.sampler_io import Draw, Drawn, Recipe
from warmslot.kernels.split import side_by_side
from warmslot.speculative.backlog import Owed, is_due, merged
from warmslot.speculative.layout import DraftedKv, row_parts, state_parts

Rows = NDArray[np.float32]


class DraftingProgram(Program):
    """Both have every page and state, under the same numbers, so what the cache does to one it does to the other."""

    steps_in_flight = 1

    def __init__(
        self, target: Program, drafter: Program, kv: DraftedKv, capacity: Capacity, min_probability: float
    ) -> None:
        self._target, self._drafter, self._kv, self._capacity = target, drafter, kv, capacity
        self._min_logprob = math.log(min_probability) if min_probability > 0 else None
        self._backlog: list[Owed] = []
        self.numerics = f"{target.numerics}, drafted by {drafter.numerics} with kv={kv.drafter.format}"
        self.has_short_sums = target.has_short_sums

    def submit(self, batch: Sequence[Segment]) -> None:
        self._started_at = time.perf_counter()
        self._owe([self._owed(segment._replace(inserted=None)) for segment in batch])
        self._target.submit(batch)

    def check(self) -> None:
        self._target.check()

    def fetch_states(self) -> Callable[[], Rows]:
        return self._target.fetch_states()

    def collect(self) -> list[Drawn]:
        answers = self._target.collect()
        self.last_step_s = time.perf_counter() - self._started_at
        return answers

    def propose(self, heads: Sequence[Segment], lengths: Sequence[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in heads]
        live = [index for index, length in enumerate(lengths) if length > 0]
        if not live:
            return drafts
        step = self._first_step([heads[index] for index in live])
        while live:
            answers = self._run(step)
            rows = zip(live, step[-len(live) :], answers, self._carried(len(live)), strict=True)
            live, step = [], []
            for index, last, drawn, hidden in rows:
                if self._min_logprob is not None and (drawn.logprob or 0) < self._min_logprob:
                    continue
                drafts[index].append(drawn.token)
                if len(drafts[index]) < lengths[index]:
                    live.append(index)
                    step.append(Owed(_following(last, drawn.token, heads[index].pages), hidden))
        return drafts

    def copy_page(self, source: int, target: int) -> None:
        for program in self._for_pages():
            program.copy_page(source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return side_by_side([program.read_rows(page, count) for program in self._for_pages()], count)

    def write_rows(self, page: int, offset: int, image: Image, shift: int = 0) -> None:
        for program, part in zip(self._for_pages(), row_parts(self._kv, image), strict=True):
            program.write_rows(page, offset, part.image, shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        for program, _ in self._for_states():
            program.copy_state(source, target, position)

    def read_state(self, state: int, position: int) -> bytes:
        return b"".join([program.read_state(state, position) for program, _ in self._for_states()])

    def write_state(self, state: int, position: int, image: Image) -> None:
        if len(image) != (size := self._kv.state_image_bytes(position)):
            raise ValueError(f"a state after {position} tokens has {size} bytes, not {len(image)}")
        parts = [part for part in state_parts(self._kv, image, position)[0] if part.kv.has_state]
        for (program, _), part in zip(self._for_states(), parts, strict=True):
            program.write_state(state, position, part.image)

    def read(self, buffer: Buffer, rows: int) -> Rows:
        return self._target.read(buffer, rows)

    def write(self, buffer: Buffer, values: Rows) -> None:
        self._target.write(buffer, values)

    def close(self) -> None:
        self._drafter.close()
        self._target.close()

    def _for_pages(self) -> tuple[Program, Program]:
        self._catch_up()
        return self._target, self._drafter

    def _for_states(self) -> list[tuple[Program, KvShape]]:
        if self._kv.drafter.has_state:
            self._catch_up()
        both = (self._target, self._kv.target), (self._drafter, self._kv.drafter)
        return [(program, kv) for program, kv in both if kv.has_state]

    def _owed(self, segment: Segment, hidden: Rows | None = None, draw: Draw | None = None) -> Owed:
        pages = list(segment.pages[: pages_for(segment.position + len(segment.tokens))])
        own = segment._replace(tokens=list(segment.tokens), pages=pages, draw=draw, checks=())
        return Owed(own, hidden, len(segment.checks))

    def _owe(self, batch: list[Owed]) -> None:
        self._backlog = self._after_backlog(batch)
        if is_due(self._backlog):
            self._catch_up()

    def _after_backlog(self, batch: list[Owed]) -> list[Owed]:
        """Empties the backlog: into the step that it answers with, or else by computing it."""
        if step := merged(self._backlog, batch, self._capacity.batch_tokens):
            self._backlog = []
            return step
        self._catch_up()
        return batch

    def _catch_up(self) -> None:
        step, self._backlog = self._backlog, []
        if self._kv.drafter.has_state:  # which can go back only to a draft, and a draft has a draw
            step = [Owed(_with_drafts(each.segment, each.drafts)) for each in step]
        if step:
            self._run(step)

    def _first_step(self, heads: list[Segment]) -> list[Owed]:
        """Its last segments end in the heads. A drafter with a state drafts on a copy of it."""
        step = [self._owed(head, self._hidden_before(head), self._draw_like(head.draw or Draw())) for head in heads]
        if not self._kv.drafter.has_state:
            return self._after_backlog(step)
        self._catch_up()
        for spare, head in enumerate(heads, self._capacity.states):
            self._drafter.copy_state(head.state, spare, head.position)
        return [Owed(each.segment._replace(state=spare)) for spare, each in enumerate(step, self._capacity.states)]

    def _draw_like(self, draw: Draw) -> Draw:
        """With the target's sampler and random number, two similar distributions tend to give the same token."""
        return draw._replace(recipe=_reporting(draw.recipe, self._min_logprob is not None))

    def _run(self, step: list[Owed]) -> list[Drawn]:
        return self._drafter.run([each.segment for each in step])

    def _hidden_before(self, segment: Segment) -> Rows | None:
        return None

    def _carried(self, draws: int) -> Sequence[Rows | None]:
        """What the token of each of the last step's draws takes along."""
        return [None] * draws


@lru_cache(256)
def _reporting(recipe: Recipe, has_logprob: bool) -> Recipe:
    return replace(recipe, top_logprobs=0 if has_logprob else -1, post_sampling=False)


def _with_drafts(segment: Segment, drafts: int) -> Segment:
    return segment._replace(draw=Draw(), checks=[Draw()] * drafts) if drafts else segment


def _following(last: Owed, token: int, pages: Sequence[int]) -> Segment:
    """A grammar's mask holds for one token. The first draw's penalties will do for the later ones."""
    draw, coordinates = last.segment.draw, last.segment.coordinates
    assert draw
    draw = draw._replace(position=draw.position + 1, mask=None)
    coordinates = None if coordinates is None else coordinates[-1:] + 1
    return Segment([token], last.end, pages, draw, last.segment.state, coordinates=coordinates)
