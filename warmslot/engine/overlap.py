"""Overlaps the host's work with the device's, by keeping steps in flight that the runner has not answered yet."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.cache.paged.pool import PagePool
from warmslot.engine.batch_scheduler import ScheduledBatch
from warmslot.engine.sequence import LATE_DRAW, ActiveSequence
from warmslot.engine.step_budget import StepBudget
from warmslot.kernels.interface import ModelRunner, SequenceChunk
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput

ChunkResult = tuple[ActiveSequence, SequenceChunk, list[SamplerOutput], NDArray[np.float32] | None]
"""What a step did for one sequence: its chunk, its draws, and its hidden states if any sequence wanted that step's."""


class _Step(NamedTuple):
    number: int
    batch: ScheduledBatch
    chunks: list[SequenceChunk]
    read_hidden: Callable[[], NDArray[np.float32]] | None
    dropped: set[ActiveSequence]  # those whose mask was not ready for their late draw


class StepOverlap:
    """Submits batches to the runner, and collects their results in the same order.

    A grammar's mask depends on the token before it. A step with such a draw is computed while the host finds the mask,
    and only its sampling waits.
    """

    def __init__(self, runner: ModelRunner, pool: PagePool, budget: StepBudget) -> None:
        self.runner = runner
        self._pool = pool
        self._budget = budget
        self._in_flight: deque[_Step] = deque()
        self._unsampled: _Step | None = None
        self._two_way_tokens = 0
        self.on_two_way_tokens: Callable[[int], None] = lambda count: None
        self.submitted_steps = 0
        self.stepped_sequences = 0  # the batch sizes of those steps, summed

    @property
    def is_empty(self) -> bool:
        return not self._in_flight

    @property
    def has_room(self) -> bool:
        """Nothing builds on a step with drafts, as it is not known where that leaves its sequences."""
        steps = self._in_flight
        return len(steps) < self.runner.steps_in_flight and not (self.is_overlapped and steps[-1].batch.drafts)

    @property
    def is_overlapped(self) -> bool:
        """Whether the next step would build on tokens that the host has not seen."""
        return bool(self._in_flight) and not self.runner.is_pipeline_parallel

    def submit(self, batch: ScheduledBatch) -> None:
        self.submitted_steps += 1
        self.stepped_sequences += len(batch.lengths)
        chunks, draws = [], 0
        wants_hidden = any(seq.pooler.wants(seq.position, n) for seq, n in batch.lengths.items() if seq.pooler)
        for seq, length in batch.lengths.items():
            seq.region.last_step = self.submitted_steps
            chunks.append(chunk := seq.advance(length, draws, batch.drafts.get(seq)))
            draws += 1 + len(chunk.checks) + len(chunk.scoring) if chunk.draw else 0
        self._report_two_way_tokens(chunks)
        is_late = any(chunk.draw is LATE_DRAW for chunk in chunks)
        (self.runner.submit_forward if is_late else self.runner.submit)(chunks)
        self._in_flight.append(step := _Step(self.submitted_steps, batch, chunks, None, set()))
        self._unsampled = step if is_late else None
        # The rest comes only now, so that the step is collected even if it raises.
        if wants_hidden:
            self._in_flight[-1] = step._replace(read_hidden=self.runner.fetch_states())
        for seq, length in batch.lengths.items():
            seq.state.copy_if_due(length)

    def submit_late_draws(self) -> None:
        """Completes a step whose draws waited for the one before. A sequence without a mask does its part again."""
        step, self._unsampled = self._unsampled, None
        if step is None:
            return
        draws: list[SamplerInput] = []
        for seq, chunk in zip(step.batch.lengths, step.chunks, strict=True):
            if chunk.draw is not LATE_DRAW or seq.is_over:
                draws += chunk.draws
            elif seq.waits_for_mask:
                draws.append(LATE_DRAW)
                step.dropped.add(seq)
                seq.abandon_steps()
            else:
                draws.append(seq.next_draw())
        self.runner.submit_draws(draws)

    def collect(self) -> list[ChunkResult]:
        """Waits for the oldest step."""
        step = self._in_flight.popleft()
        drawn = self.runner.collect()
        self._report_two_way_tokens([])
        self._pool.finish_step(step.number)
        if step.batch.prefill_work:
            self._budget.observe(step.batch.prefill_work, self.runner.last_step_s)
        else:
            self._budget.decoding.observe(step.batch.rows, self.runner.last_step_s)
        hidden = step.read_hidden() if step.read_hidden else None
        results, row, draw = [], 0, 0
        for seq, chunk in zip(step.batch.lengths, step.chunks, strict=True):
            states = None if hidden is None else hidden[row : (row := row + len(chunk.tokens))]
            answers = drawn[draw : (draw := draw + 1 + len(chunk.checks) + len(chunk.scoring))] if chunk.draw else []
            if seq not in step.dropped:
                results.append((seq, chunk, answers, states))
        return results

    def abandon(self) -> None:
        self._unsampled = None
        while self._in_flight:
            self._in_flight.popleft()
            with suppress(Exception):  # it may have been built on the step that failed
                self.runner.collect()
        self._pool.finish_step(self.submitted_steps)
        self._report_two_way_tokens([])

    def _report_two_way_tokens(self, submitting: list[SequenceChunk]) -> None:
        chunks = chain(submitting, *(step.chunks for step in self._in_flight))
        count = sum(chunk.two_way_end - chunk.position for chunk in chunks if chunk.two_way_end)
        if count != self._two_way_tokens:
            self._two_way_tokens = count
            self.on_two_way_tokens(count)
