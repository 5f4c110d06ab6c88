"""Chooses what the next step computes, after taking what it can from the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.preemption import Admission, StepInFlightError
from warmslot.engine.reuse.prefix import Copier, adopt_pages, find_leader
from warmslot.engine.sequence import ActiveSequence
from warmslot.engine.step_budget import StepBudget

MAX_PASSED_OVER_STEPS = 3
"""After that many steps of shorter prompts alone, the oldest prompt leads one."""


@dataclass
class ScheduledBatch:
    lengths: dict[ActiveSequence, int] = field(default_factory=dict)
    drafts: dict[ActiveSequence, list[int]] = field(default_factory=dict)  # to check after those runs' one token
    prefill_work: int = 0
    is_copying: bool = False  # a run has more to take from the cache before it computes

    @property
    def rows(self) -> int:
        return sum(self.lengths.values()) + sum(map(len, self.drafts.values()))


def plan_step(
    seqs: list[ActiveSequence], idle: list[Region], cache: PageCache, budget: StepBudget, batch_tokens: int
) -> ScheduledBatch:
    """Every run that can decode does. Prefill fills the rest of the step's time, shortest first.

    `seqs` is oldest first, and `idle` least recently used first. The plan is empty if it depends on the step in flight:
    a run that sat this step out would decode at half speed, whereas waiting costs only the host's share of a step.

    With stages, the runs decode in as many groups, so that each stage has one to work on.
    """
    behind = [seq for seq in seqs if not seq.tokens_in_flight and _may_skip(seq) and not seq.waits_for_receiver]
    for seq in behind:
        if seq.state:
            seq.state.resume(seq.cache_limit)
        adopt_pages(seq)
    admission, plan = Admission(cache, seqs, idle), ScheduledBatch()
    stages = cache.runner.steps_in_flight if cache.runner.is_pipeline_parallel else 0
    if not stages and any(seq.needs_token_in_flight for seq in admission.seated):
        return plan
    group_size = -(-sum(seq.pending_tokens == 1 for seq in admission.seated) // stages) if stages else len(seqs)
    try:
        urgency = _without_followers(admission.seated, seqs)
        if behind:
            copier = Copier(cache, admission, [*idle, *(seq.region for seq in seqs)])
            for seq in sorted((seq for seq in behind if seq in urgency), key=urgency.__getitem__):
                if not copier.catch_up(seq):
                    plan.is_copying = True
                    del urgency[seq]
        prompts = {}
        for seq, tokens in urgency.items():
            if seq.pending_tokens == 1:
                if len(plan.lengths) < max(1, group_size) and not (stages and seq.has_token_in_flight):
                    plan.lengths[seq] = 1
            elif seq.computable_tokens:
                prompts[seq] = min(tokens, seq.pending_tokens)
        if prompts:
            _add_prefill(plan, prompts, budget, batch_tokens - len(plan.lengths))
        for seq, length in list(plan.lengths.items()):
            admission.reserve(seq.region, seq.position + length)
            if seq.state and not seq.state.prepare(length):
                del plan.lengths[seq]
                plan.prefill_work -= length * budget.token_work(seq.position) if seq in prompts else 0
                plan.is_copying = True
    except StepInFlightError:
        return ScheduledBatch()
    return plan


def _may_skip(seq: ActiveSequence) -> bool:
    return seq.pending_tokens > 1 or not seq.is_in_step


def _without_followers(seated: Sequence[ActiveSequence], seqs: Sequence[ActiveSequence]) -> dict[ActiveSequence, int]:
    """The runs that wait for no other, each with the fewest pending tokens among itself and those that wait for it."""
    urgency = {seq: seq.pending_tokens for seq in seated}
    if followers := [seq for seq in seated if seq.twins and urgency[seq] > 1]:
        working = {seq: age for age, seq in enumerate(seqs) if seq in urgency or seq.tokens_in_flight}
        for seq in followers:
            if leader := find_leader(seq, working):
                tokens = urgency.pop(seq)
                if leader in urgency:
                    urgency[leader] = min(urgency[leader], tokens)
    return urgency


def _add_prefill(plan: ScheduledBatch, prompts: dict[ActiveSequence, int], budget: StepBudget, room: int) -> None:
    oldest = next(iter(prompts))
    overdue = oldest if oldest.passed_over_steps >= MAX_PASSED_OVER_STEPS else None
    for seq in sorted(prompts, key=lambda seq: 0 if seq is overdue else prompts[seq]):
        length = min(seq.computable_tokens, room, budget.affordable_tokens(seq.position, plan.prefill_work))
        if not length:
            break
        plan.lengths[seq] = length
        plan.prefill_work += length * budget.token_work(seq.position)
        room -= length
    oldest.passed_over_steps = 0 if oldest in plan.lengths else oldest.passed_over_steps + 1
