"""The steps that the program has been given and has not answered yet."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.cache.paged.pool import PagePool
from warmslot.engine.batch_scheduler import StepPlan
from warmslot.engine.sequence import Run
from warmslot.engine.step_budget import Pacer
from warmslot.kernels.interface import Program, Segment
from warmslot.kernels.sampler_io import Drawn

Result = tuple[Run, Segment, list[Drawn], NDArray[np.float32] | None]
"""What a step did for one run: with its draws, and its hidden states if any run wanted that step's."""


class _Step(NamedTuple):
    number: int
    plan: StepPlan
    batch: list[Segment]
    read_hidden: Callable[[], NDArray[np.float32]] | None


class Pipeline:
    def __init__(self, program: Program, pool: PagePool, pacer: Pacer) -> None:
        self._program = program
        self._pool = pool
        self._pacer = pacer
        self._in_flight: deque[_Step] = deque()
        self.submitted_steps = 0
        self.stepped_runs = 0  # summed over those steps

    @property
    def is_empty(self) -> bool:
        return not self._in_flight

    @property
    def has_room(self) -> bool:
        """Nothing builds on a step with drafts, as it is not known where that leaves its runs."""
        steps = self._in_flight
        return len(steps) < self._program.steps_in_flight and not (self.is_overlapped and steps[-1].plan.drafts)

    @property
    def is_overlapped(self) -> bool:
        """Whether the next step would build on tokens that the host has not seen."""
        return bool(self._in_flight) and not self._program.is_staged

    def submit(self, plan: StepPlan) -> None:
        self.submitted_steps += 1
        self.stepped_runs += len(plan.lengths)
        batch, draws = [], 0
        wants_hidden = any(run.pooler.wants(run.position, n) for run, n in plan.lengths.items() if run.pooler)
        for run, length in plan.lengths.items():
            run.region.last_step = self.submitted_steps
            batch.append(segment := run.advance(length, draws, plan.drafts.get(run, [])))
            draws += len(segment.draws)
        self._program.submit(batch)
        self._in_flight.append(step := _Step(self.submitted_steps, plan, batch, None))
        # The rest comes only now, so that the step is collected even if it raises.
        if wants_hidden:
            self._in_flight[-1] = step._replace(read_hidden=self._program.fetch_states())
        for run, length in plan.lengths.items():
            if run.state:
                run.state.copy_if_due(length)

    def collect(self) -> list[Result]:
        """Waits for the oldest step."""
        step = self._in_flight.popleft()
        drawn = iter(self._program.collect())
        self._pool.finish_step(step.number)
        if step.plan.prefill_work:
            self._pacer.observe(step.plan.prefill_work, self._program.last_step_s)
        else:
            self._pacer.decoding.observe(step.plan.rows, self._program.last_step_s)
        hidden = step.read_hidden() if step.read_hidden else None
        results, end_row = [], 0
        for run, segment in zip(step.plan.lengths, step.batch, strict=True):
            rows = slice(end_row, end_row := end_row + len(segment.tokens))
            answers = list(islice(drawn, len(segment.draws)))
            results.append((run, segment, answers, None if hidden is None else hidden[rows]))
        return results

    def abandon(self) -> None:
        while self._in_flight:
            self._in_flight.popleft()
            with suppress(Exception):  # it may have been built on the step that failed
                self._program.collect()
        self._pool.finish_step(self.submitted_steps)
