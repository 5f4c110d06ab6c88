"""Chooses what the next step computes, and finds the pages for it."""

from dataclasses import dataclass, field

from warmslot.cache.pages import PagePool
from warmslot.cache.region import Region
from warmslot.engine.pacing import Pacer
from warmslot.engine.run import Run


@dataclass
class StepPlan:
    lengths: dict[Run, int] = field(default_factory=dict)
    prefill_work: int = 0


def plan_step(runs: list[Run], idle: list[Region], pool: PagePool, pacer: Pacer, batch_tokens: int) -> StepPlan:
    """Every run that can decode does. Prefill fills the rest of the step's time, shortest first.

    `runs` is oldest first, and `idle` least recently used first.
    """
    ready = [run for run in _seat(runs, idle, pool) if not run.waits_for_receiver]
    plan = StepPlan({run: 1 for run in ready if run.pending_tokens == 1})
    room = batch_tokens - len(plan.lengths)
    for run in sorted((run for run in ready if run.pending_tokens > 1), key=lambda run: run.pending_tokens):
        position = len(run.region.tokens)
        length = min(run.pending_tokens, room, pacer.affordable_tokens(position, plan.prefill_work))
        if not length:
            break
        plan.lengths[run] = length
        plan.prefill_work += length * pacer.token_work(position)
        room -= length
    return plan


def _seat(runs: list[Run], idle: list[Region], pool: PagePool) -> list[Run]:
    """The runs that have pages for all their tokens.

    A full pool takes pages from idle regions, then from the youngest runs. Those wait, and later recompute what they
    lost, which gives the same bits. The oldest run always fits, so all finish.
    """
    for age, run in enumerate(runs):
        missing = run.region.missing_pages(len(run.tokens))
        if not missing:
            continue
        younger = [other.region for other in reversed(runs[age + 1 :])]
        if missing > pool.free_count + sum(len(region.pages) for region in idle + younger):
            return runs[:age]
        for donor in idle + younger:
            if missing > pool.free_count:
                donor.give_up_pages(missing - pool.free_count)
        run.region.reserve(len(run.tokens))
    return runs
