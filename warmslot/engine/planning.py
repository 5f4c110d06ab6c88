"""Chooses what the next step computes, and finds the pages for it."""

from dataclasses import dataclass, field

from warmslot.cache.pages import PagePool
from warmslot.cache.region import Region
from warmslot.engine.pacing import Pacer
from warmslot.engine.run import Run

MAX_PASSED_OVER_STEPS = 3
"""After that many steps of shorter prompts alone, the oldest prompt leads one."""


@dataclass
class StepPlan:
    lengths: dict[Run, int] = field(default_factory=dict)
    prefill_work: int = 0


def plan_step(runs: list[Run], idle: list[Region], pool: PagePool, pacer: Pacer, batch_tokens: int) -> StepPlan:
    """Every run that can decode does. Prefill fills the rest of the step's time, shortest first.

    `runs` is oldest first, and `idle` least recently used first. The plan is empty if it depends on the step in flight:
    a run that sat this step out would decode at half speed, whereas waiting costs only the host's share of a step.
    """
    plan, prompts = StepPlan(), []
    for run, pending_tokens in _seat(runs, idle, pool).items():
        if run.needs_token_in_flight:
            return StepPlan()
        if pending_tokens == 1:
            plan.lengths[run] = 1
        else:
            prompts.append(run)
    if prompts:
        _add_prefill(plan, prompts, pacer, batch_tokens - len(plan.lengths))
    return plan


def _add_prefill(plan: StepPlan, prompts: list[Run], pacer: Pacer, room: int) -> None:
    oldest = prompts[0]
    overdue = oldest if oldest.passed_over_steps >= MAX_PASSED_OVER_STEPS else None
    for run in sorted(prompts, key=lambda run: 0 if run is overdue else run.pending_tokens):
        length = min(run.pending_tokens, room, pacer.affordable_tokens(run.position, plan.prefill_work))
        if not length:
            break
        plan.lengths[run] = length
        plan.prefill_work += length * pacer.token_work(run.position)
        room -= length
    oldest.passed_over_steps = 0 if oldest in plan.lengths else oldest.passed_over_steps + 1


def _seat(runs: list[Run], idle: list[Region], pool: PagePool) -> dict[Run, int]:
    """The runs that can go on and have pages for all their tokens, each with the count of its pending ones.

    A full pool takes pages from idle regions, then from runs whose receiver lags, then from the youngest runs. Those
    wait, and later recompute what they lost, which gives the same bits. The oldest run that can go on always fits, so
    all finish. Younger runs may pass one that does not fit, since it can take their pages as soon as that is enough.
    """
    ready = [run for run in runs if not run.waits_for_receiver]
    seated = {}
    for age, run in enumerate(ready):
        if not (pending_tokens := run.pending_tokens):
            continue
        if missing := run.region.missing_pages(run.length):
            if missing > pool.free_count:
                rivals = ready[age + 1 :] + [other for other in runs if other.waits_for_receiver]
                donors = idle + [other.region for other in reversed(rivals)]
                if missing > pool.free_count + pool.held_count + sum(len(donor.pages) for donor in donors):
                    continue
                if not _free_pages(missing, donors, pool):
                    return {}
            run.region.reserve(run.length)
        seated[run] = pending_tokens
    return seated


def _free_pages(count: int, donors: list[Region], pool: PagePool) -> bool:
    """False if some are in use by the step in flight. Waiting for them beats taking those of a later donor."""
    for donor in donors:
        short = count - pool.free_count - pool.held_count
        if short > 0 and donor.pages:
            if donor.is_in_flight:
                return False
            donor.give_up_pages(short)
    return pool.free_count >= count
