"""Chooses what the next step computes, after taking what it can from the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.preemption import Seating, StepInFlightError
from warmslot.engine.reuse.prefix import Copier, adopt_pages, find_leader
from warmslot.engine.sequence import Run
from warmslot.engine.step_budget import Pacer

MAX_PASSED_OVER_STEPS = 3
"""After that many steps of shorter prompts alone, the oldest prompt leads one."""


@dataclass
class StepPlan:
    lengths: dict[Run, int] = field(default_factory=dict)
    drafts: dict[Run, list[int]] = field(default_factory=dict)  # to check after those runs' one token
    prefill_work: int = 0
    is_copying: bool = False  # a run has more to take from the cache before it computes

    @property
    def rows(self) -> int:
        return sum(self.lengths.values()) + sum(map(len, self.drafts.values()))


def plan_step(runs: list[Run], idle: list[Region], cache: PageCache, pacer: Pacer, batch_tokens: int) -> StepPlan:
    """Every run that can decode does. Prefill fills the rest of the step's time, shortest first.

    `runs` is oldest first, and `idle` least recently used first. The plan is empty if it depends on the step in flight:
    a run that sat this step out would decode at half speed, whereas waiting costs only the host's share of a step.

    With stages, the runs decode in as many groups, so that each stage has one to work on.
    """
    behind = [run for run in runs if not run.tokens_in_flight and _may_skip(run) and not run.waits_for_receiver]
    for run in behind:
        if run.state:
            run.state.resume(run.cache_limit)
        adopt_pages(run)
    seating, plan = Seating(cache, runs, idle), StepPlan()
    stages = cache.program.steps_in_flight if cache.program.is_staged else 0
    if not stages and any(run.needs_token_in_flight for run in seating.seated):
        return plan
    group_size = -(-sum(run.pending_tokens == 1 for run in seating.seated) // stages) if stages else len(runs)
    try:
        urgency = _without_followers(seating.seated, runs)
        if behind:
            copier = Copier(cache, seating, [*idle, *(run.region for run in runs)])
            for run in sorted((run for run in behind if run in urgency), key=urgency.__getitem__):
                if not copier.catch_up(run):
                    plan.is_copying = True
                    del urgency[run]
        prompts = {}
        for run, tokens in urgency.items():
            if run.pending_tokens == 1:
                if len(plan.lengths) < max(1, group_size) and not (stages and run.has_token_in_flight):
                    plan.lengths[run] = 1
            elif run.computable_tokens:
                prompts[run] = min(tokens, run.pending_tokens)
        if prompts:
            _add_prefill(plan, prompts, pacer, batch_tokens - len(plan.lengths))
        for run, length in list(plan.lengths.items()):
            seating.reserve(run.region, run.position + length)
            if run.state and not run.state.prepare(length):
                del plan.lengths[run]
                plan.prefill_work -= length * pacer.token_work(run.position) if run in prompts else 0
                plan.is_copying = True
    except StepInFlightError:
        return StepPlan()
    return plan


def _may_skip(run: Run) -> bool:
    return run.pending_tokens > 1 or not run.is_in_step


def _without_followers(seated: Sequence[Run], runs: Sequence[Run]) -> dict[Run, int]:
    """The runs that wait for no other, each with the fewest pending tokens among itself and those that wait for it."""
    urgency = {run: run.pending_tokens for run in seated}
    if followers := [run for run in seated if run.twins and urgency[run] > 1]:
        working = {run: age for age, run in enumerate(runs) if run in urgency or run.tokens_in_flight}
        for run in followers:
            if leader := find_leader(run, working):
                tokens = urgency.pop(run)
                if leader in urgency:
                    urgency[leader] = min(urgency[leader], tokens)
    return urgency


def _add_prefill(plan: StepPlan, prompts: dict[Run, int], pacer: Pacer, room: int) -> None:
    oldest = next(iter(prompts))
    overdue = oldest if oldest.passed_over_steps >= MAX_PASSED_OVER_STEPS else None
    for run in sorted(prompts, key=lambda run: 0 if run is overdue else prompts[run]):
        length = min(run.computable_tokens, room, pacer.affordable_tokens(run.position, plan.prefill_work))
        if not length:
            break
        plan.lengths[run] = length
        plan.prefill_work += length * pacer.token_work(run.position)
        room -= length
    oldest.passed_over_steps = 0 if oldest in plan.lengths else oldest.passed_over_steps + 1
