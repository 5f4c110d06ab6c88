"""Continuous batching with chunked prefill: chooses what the next step computes, after taking what is cached."""

import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.preemption import Admission, StepInFlightError
from warmslot.engine.reuse.prefix import PageCopier, adopt_pages, find_leader
from warmslot.engine.sequence import ActiveSequence
from warmslot.engine.step_budget import StepBudget
from warmslot.kernels.interface import EngineLimits

MAX_PASSED_OVER_STEPS = 3
"""The most steps in a row for which shorter prompts may keep the oldest prompt from being computed."""


@dataclass
class ScheduledBatch:
    lengths: dict[ActiveSequence, int] = field(default_factory=dict)
    drafts: dict[ActiveSequence, list[int]] = field(default_factory=dict)  # to check after each sequence's one token
    prefill_work: int = 0
    is_copying: bool = False  # a sequence has more to take from the cache before it computes

    @property
    def rows(self) -> int:
        return sum(self.lengths.values()) + sum(map(len, self.drafts.values()))


def schedule_batch(
    seqs: list[ActiveSequence], idle: list[Region], cache: PageCache, budget: StepBudget, limits: EngineLimits
) -> ScheduledBatch:
    """Every sequence that can decode does. Chunks of prefill fill the rest of the step's time, shortest prompt first.

    `seqs` is oldest first, and `idle` least recently used first. The batch is empty if it depends on the step in
    flight: a sequence that sat this step out would decode at half speed, whereas waiting costs only the host's part
    of a step. Under pipeline parallelism the sequences decode in one group for each stage, so that no stage idles.
    """
    behind = [seq for seq in seqs if not seq.tokens_in_flight and _may_skip(seq) and not seq.waits_for_receiver]
    for seq in behind:
        with _restoring(seq):
            seq.state.resume(seq.cache_limit)
            adopt_pages(seq)
    admission, batch = Admission(cache, seqs, idle), ScheduledBatch()
    stages = cache.runner.steps_in_flight if cache.runner.is_pipeline_parallel else 0
    if not stages and any(seq.needs_token_in_flight for seq in admission.admitted):
        return batch
    group_size = -(-sum(seq.pending_tokens == 1 for seq in admission.admitted) // stages) if stages else len(seqs)
    try:
        urgency = _without_followers(admission.admitted, seqs)
        if behind:
            copier = PageCopier(cache, admission, [*idle, *(seq.region for seq in seqs)])
            for seq in sorted((seq for seq in behind if seq in urgency), key=urgency.__getitem__):
                with _restoring(seq):
                    has_caught_up = copier.catch_up(seq)
                if not has_caught_up:
                    batch.is_copying = True
                    del urgency[seq]
        prompts = {}
        for seq, tokens in urgency.items():
            if seq.pending_tokens == 1:
                must_wait = seq.has_token_in_flight if stages else seq.sits_out
                if len(batch.lengths) < max(1, group_size) and not must_wait:
                    batch.lengths[seq] = 1
            elif seq.computable_tokens:
                prompts[seq] = min(tokens, seq.pending_tokens)
        if prompts:
            is_alone = len(admission.admitted) == 1 and cache.runner.steps_in_flight == 1
            _add_prefill(batch, prompts, budget, limits, is_alone)
            _fit_to_tiles(batch, prompts, budget, cache.runner.step_sizes)
        for seq, length in list(batch.lengths.items()):
            admission.reserve(seq.region, seq.position + length)
            if not seq.state.prepare(length):
                del batch.lengths[seq]
                batch.prefill_work -= length * budget.token_work(seq.position) if seq in prompts else 0
                batch.is_copying = True
    except StepInFlightError:
        return ScheduledBatch()
    return batch


@contextmanager
def _restoring(seq: ActiveSequence) -> Iterator[None]:
    started_at = time.perf_counter()
    yield
    if seq.clock:
        seq.clock.move(time.perf_counter() - started_at, "restoring")


def _may_skip(seq: ActiveSequence) -> bool:
    return seq.pending_tokens > 1 or not seq.is_in_step


def _without_followers(admitted: Sequence[ActiveSequence], seqs: Sequence[ActiveSequence]) -> dict[ActiveSequence, int]:
    """Returns the sequences that wait for no other, each with the fewest pending tokens among it and its followers."""
    urgency = {seq: seq.pending_tokens for seq in admitted}
    if followers := [seq for seq in admitted if seq.prefix_sharers and urgency[seq] > 1]:
        ages = {seq: age for age, seq in enumerate(seqs) if seq in urgency or seq.tokens_in_flight}
        for seq in followers:
            if leader := find_leader(seq, ages):
                tokens = urgency.pop(seq)
                if leader in urgency:
                    urgency[leader] = min(urgency[leader], tokens)
    return urgency


def _add_prefill(
    batch: ScheduledBatch, prompts: dict[ActiveSequence, int], budget: StepBudget, limits: EngineLimits, is_alone: bool
) -> None:
    room, scoring_room = limits.batch_tokens - limits.image_room - len(batch.lengths), limits.scored_tokens
    oldest = next(iter(prompts))
    overdue = oldest if oldest.passed_over_steps >= MAX_PASSED_OVER_STEPS else None
    for seq in sorted(prompts, key=lambda seq: 0 if seq is overdue else prompts[seq]):
        length = min(seq.computable_tokens, room, budget.affordable_tokens(seq.position, batch.prefill_work, is_alone))
        if length < (least := seq.two_way_tokens):
            if batch.prefill_work:
                continue
            length = least  # it takes longer than a step should, and may need the limits' `image_room`
        if length <= 0:
            break
        if seq.scorer:  # its first scored token takes the draw that every sequence has
            unscored = max(0, seq.scorer.next_row - seq.position)
            length = min(length, unscored + max(1, scoring_room))
            scoring_room -= max(0, length - unscored)
        batch.lengths[seq] = length
        batch.prefill_work += length * budget.token_work(seq.position)
        room -= length
    oldest.passed_over_steps = 0 if oldest in batch.lengths else oldest.passed_over_steps + 1


def _fit_to_tiles(
    batch: ScheduledBatch, prompts: dict[ActiveSequence, int], budget: StepBudget, sizes: Sequence[int]
) -> None:
    """Shortens the last chunk of prefill to one of the device's step sizes, if its prompt needs another step anyway."""
    seq, fitting = next(reversed(batch.lengths), None), bisect_right(sizes, batch.rows)
    if not fitting or seq is None or seq not in prompts or seq.two_way_tokens:
        return
    if (excess := batch.rows - sizes[fitting - 1]) < batch.lengths[seq] < seq.computable_tokens:
        batch.lengths[seq] -= excess
        batch.prefill_work -= excess * budget.token_work(seq.position)
