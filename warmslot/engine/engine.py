"""Runs batched steps for all the regions of one device. It is not thread-safe: one thread commands and steps it."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from warmslot.cache.pages import PagePool
from warmslot.cache.prefix import common_prefix_length
from warmslot.cache.region import Region
from warmslot.engine.leases import Lease, StaleLeaseError
from warmslot.engine.pacing import Pacer
from warmslot.engine.planning import StepPlan, plan_step
from warmslot.engine.run import Run
from warmslot.jobs import Job, Output
from warmslot.kernels.draws import Drawn
from warmslot.kernels.interface import Capacity, Program, Segment


class RegionStatus(NamedTuple):
    cached_tokens: int
    pages: tuple[int, ...]
    decoded_tokens: int  # of the job running in it, or 0


@dataclass
class _Tenancy:
    region: Region
    lease: Lease  # the newest seen
    is_open: bool = False


class _Step(NamedTuple):
    number: int
    plan: StepPlan
    batch: list[Segment]


class Engine:
    """A job's life: `begin`, steps until an output has a `finish` (or `halt`), then `end`."""

    def __init__(self, program: Program, capacity: Capacity, vocab_size: int, pacer: Pacer) -> None:
        self._program = program
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._pacer = pacer
        self.pool = PagePool(capacity.pages)
        self._tenancies = [_Tenancy(Region(self.pool), Lease(i, -1, 0)) for i in range(capacity.sequences)]
        self._runs: dict[int, Run] = {}  # by job id, oldest first
        self._idle = [tenancy.region for tenancy in self._tenancies]  # with no run, least recently used first
        self._in_flight: deque[_Step] = deque()
        self._submitted_steps = 0

    def begin(self, lease: Lease, job: Job, keep_tokens: int) -> int:
        """Opens a lease, which ends any older one, and starts a job under it.

        Up to `keep_tokens` of the region are kept. That is a hint: the answer is how many really match the prompt.
        """
        tenancy = self._tenancies[lease.slot_id]
        if lease <= tenancy.lease:
            raise StaleLeaseError(lease)
        region = tenancy.region
        found = common_prefix_length(region.tokens, job.prompt)
        self._close(tenancy, lease, min(keep_tokens, found, len(job.prompt) - 1))
        tenancy.is_open = True
        context_tokens = self._capacity.context_tokens
        self._runs[job.id] = Run(job, lease.slot_id, region, self._vocab_size, context_tokens, time.perf_counter())
        self._idle.remove(region)
        return len(region.tokens)

    def end(self, lease: Lease, keep_tokens: int) -> list[int]:
        """Ends a lease, stopping its job in silence, and answers with the tokens that stay cached: 0 clears the region.

        A lease may end before it has begun; the late `begin` is then refused.
        """
        tenancy = self._tenancies[lease.slot_id]
        if lease < tenancy.lease or (lease == tenancy.lease and not tenancy.is_open):
            raise StaleLeaseError(lease)
        self._close(tenancy, lease, keep_tokens)
        return list(tenancy.region.tokens)

    def reap(self, slot_id: int, incarnation: int) -> None:
        """Clears the region of a dead slot actor, and refuses its commands that are still on their way."""
        tenancy = self._tenancies[slot_id]
        if incarnation >= tenancy.lease.incarnation:
            self._close(tenancy, Lease(slot_id, incarnation + 1, -1), 0)

    def halt(self, job_id: int) -> Output | None:
        """Stops computing for a receiver that has hung up. The region keeps its tokens until the lease ends."""
        run = self._runs.get(job_id)
        if run is None:
            return None
        self._retire(run)
        return run.output(time.perf_counter(), None, "halted")

    def acknowledge(self, job_id: int, decoded_tokens: int) -> None:
        """The receiver has taken this many tokens, so the job may run `MAX_LEAD_TOKENS` past them."""
        if run := self._runs.get(job_id):
            run.acknowledged_tokens = decoded_tokens

    def step(self) -> list[Output]:
        """One output for each job that advanced. None at all means that nothing can until the next command.

        Where the program allows it, the next step is submitted before this one is awaited, and is still in flight on
        return. After an exception none is, and each job stands at its last output.
        """
        outputs: list[Output] = []
        try:
            while not outputs:
                while len(self._in_flight) < self._program.steps_in_flight and (plan := self._plan()).lengths:
                    self._submit(plan)
                if not self._in_flight:
                    break
                outputs = self._commit(self._in_flight.popleft(), self._program.collect())
        except Exception:
            self._abandon_steps()
            raise
        return outputs

    def regions(self) -> list[RegionStatus]:
        decoded = {run.slot_id: run.decoded_tokens for run in self._runs.values()}
        return [
            RegionStatus(len(tenancy.region.tokens), tuple(tenancy.region.pages), decoded.get(slot_id, 0))
            for slot_id, tenancy in enumerate(self._tenancies)
        ]

    def close(self) -> None:
        self._abandon_steps()
        self._program.close()

    def _plan(self) -> StepPlan:
        return plan_step(list(self._runs.values()), self._idle, self.pool, self._pacer, self._capacity.batch_tokens)

    def _submit(self, plan: StepPlan) -> None:
        self._submitted_steps += 1
        batch, draws = [], 0
        for run, length in plan.lengths.items():
            run.region.last_step = self._submitted_steps
            batch.append(segment := run.advance(length, draws))
            draws += segment.draw is not None
        self._program.submit(batch)
        self._in_flight.append(_Step(self._submitted_steps, plan, batch))

    def _commit(self, step: _Step, answers: list[Drawn]) -> list[Output]:
        """What the step did for a run that has ended meanwhile is dropped. That KV lies past its region's tokens."""
        now, drawn = time.perf_counter(), iter(answers)
        self.pool.finish_step(step.number)
        if step.plan.prefill_work:
            self._pacer.observe(step.plan.prefill_work, self._program.last_step_s)
        outputs = []
        for run, segment in zip(step.plan.lengths, step.batch, strict=True):
            answer = next(drawn) if segment.draw else None
            if not run.is_over:
                outputs.append(output := run.commit(segment, answer, now))
                if output.finish:
                    self._retire(run)
        return outputs

    def _abandon_steps(self) -> None:
        while self._in_flight:
            self._in_flight.popleft()
            with suppress(Exception):  # it may have been built on the step that failed
                self._program.collect()
        self.pool.finish_step(self._submitted_steps)
        for run in self._runs.values():
            run.abandon_steps()

    def _close(self, tenancy: _Tenancy, lease: Lease, keep_tokens: int) -> None:
        for run in [run for run in self._runs.values() if run.region is tenancy.region]:
            self._retire(run)
        tenancy.region.truncate(keep_tokens)
        tenancy.lease, tenancy.is_open = lease, False

    def _retire(self, run: Run) -> None:
        del self._runs[run.job.id]
        run.is_over = True
        run.region.truncate(len(run.region.tokens))  # gives back the pages reserved beyond them
        self._idle.append(run.region)
