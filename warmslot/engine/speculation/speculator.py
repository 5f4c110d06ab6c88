"""Adds drafts to the steps that have been planned. docs/speculation.md has the rules."""

import time
from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING

from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.batch_scheduler import StepPlan
from warmslot.engine.sequence import Run
from warmslot.engine.speculation.draft_lengths import Offer, choose_lengths, draft_limits
from warmslot.engine.step_budget import QUICK_S, DecodeCosts
from warmslot.kernels.interface import MAX_STEP_DRAFTS, Capacity
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.settings import DraftSettings
from warmslot.speculative.hit_rates import HitRate
from warmslot.speculative.ngrams import NgramDrafter

if TYPE_CHECKING:
    from warmslot.structured.manager import Guides

FIRST_MODEL_RATE = 0.7
PROBE_STEPS = 64
"""A model's rate is known only from its drafts, so this often it drafts a token even where that does not pay."""

_NO_OFFER = Offer(())


class _Drafters:
    """What is known of one run's."""

    def __init__(self, ngrams: NgramDrafter | None) -> None:
        self.ngrams = ngrams
        self.model_rate = HitRate(FIRST_MODEL_RATE)
        self.proposal: tuple[int, list[int]] | None = None  # the model's last, with its place in the history

    def follow(self, history: list[int]) -> None:
        """A model that has declined to draft has cost time for nothing, like one that was wrong."""
        if self.ngrams:
            self.ngrams.follow(history)
        if self.proposal and len(history) > self.proposal[0]:
            (start, draft), self.proposal = self.proposal, None
            for guess, token in zip(draft or [-1], history[start:], strict=False):
                self.model_rate.observe(guess == token)
                if guess != token:
                    break


class Speculator:
    def __init__(
        self, settings: DraftSettings, capacity: Capacity, cache: PageCache, costs: DecodeCosts, guides: "Guides | None"
    ) -> None:
        self._settings, self._capacity, self._cache, self._costs, self._guides = (
            settings,
            capacity,
            cache,
            costs,
            guides,
        )
        self._ngram_tokens, self._model_tokens = (min(capacity.draft_tokens, most) for most in draft_limits(settings))
        self._steps_to_probe = PROBE_STEPS
        self._drafters: dict[Run, _Drafters] = {}

    def forget(self, run: Run) -> None:
        self._drafters.pop(run, None)

    def wants_to_draft(self, runs: Iterable[Run]) -> bool:
        """Whether the next step should wait for the one in flight, as a draft follows a token that the host knows."""
        decoding = [run for run in runs if run.pending_tokens == 1 and not run.waits_for_receiver]
        return bool(self._choose(decoding, MAX_STEP_DRAFTS))

    def add_drafts(self, plan: StepPlan, is_overlapped: bool) -> None:
        """A run whose grammar takes too long over its draft leaves the plan."""
        self._steps_to_probe -= 1
        if is_overlapped:
            return
        capacity, decoding = self._capacity, [run for run in plan.lengths if run.pending_tokens == 1]
        room = min(MAX_STEP_DRAFTS, capacity.draws - len(plan.lengths), capacity.batch_tokens - plan.rows)
        if not (chosen := self._choose(decoding, room)):
            return
        drafts, asked = {}, {}
        for run, (length, is_of_model) in chosen.items():
            if not (length := self._reserve(run, length)):
                continue
            if is_of_model:
                asked[run] = length
            elif ngrams := self._drafters[run].ngrams:
                drafts[run] = ngrams.draft(length)
        if asked:
            drafts |= self._propose(asked)
        drafts = {run: _before_stop(draft, run.job.stop_tokens) for run, draft in drafts.items()}
        self._guide(drafts, plan)
        for run, draft in drafts.items():
            if len(draft) >= max(1, self._settings.min_tokens):
                plan.drafts[run] = draft
            run.region.unreserve(run.position + 1 + len(plan.drafts.get(run, ())))

    def _choose(self, decoding: list[Run], room: int) -> dict[Run, tuple[int, bool]]:
        """For those that should draft: how many tokens, and whether the model drafts them."""
        room = min(room, self._costs.affordable_drafts(len(decoding)))
        offers = {run: offer for run in decoding if room > 0 and (offer := self._offer(run)).chances}
        if not offers:
            return {}
        lengths, _ = choose_lengths(list(offers.values()), len(decoding), room, self._costs)
        chosen, spare = {}, room - sum(lengths)
        for (run, offer), length in zip(offers.items(), lengths, strict=True):
            is_probed = offer.is_of_model and self._steps_to_probe <= 0
            if length or is_probed:
                wanted = max(length, self._settings.min_tokens, 1)
                if wanted <= min(len(offer.chances), length + spare):
                    chosen[run], spare = (wanted, offer.is_of_model), spare - (wanted - length)
                    if not length:
                        self._drafters[run].model_rate.doubt()
        return chosen

    def _offer(self, run: Run) -> Offer:
        """That of the drafter which promises more."""
        if (room := run.draft_room) <= 0 or (run.guide and not run.guide.can_look_ahead(QUICK_S)):
            return _NO_OFFER
        if (drafters := self._drafters.get(run)) is None:
            ngrams = NgramDrafter(run.history, self._settings.ngram_match_tokens) if self._ngram_tokens else None
            drafters = self._drafters[run] = _Drafters(ngrams)
        drafters.follow(run.history)
        copied = Offer(drafters.ngrams.chances(min(room, self._ngram_tokens))) if drafters.ngrams else _NO_OFFER
        if not self._model_tokens:
            return copied
        modelled = Offer([drafters.model_rate.value] * min(room, self._model_tokens), is_of_model=True)
        if not copied.chances:
            return modelled
        return max(modelled, copied, key=lambda offer: choose_lengths([offer], 1, room, self._costs).gain)

    def _reserve(self, run: Run, length: int) -> int:
        """As much of a draft as the pool has pages for. It takes none from another sequence."""
        region, cache, start = run.region, self._cache, run.position + 1
        while cache.pool.free_count < region.missing_pages(start + length):
            if not cache.evict():
                length = (len(region.pages) + cache.pool.free_count) * PAGE_TOKENS - start
        region.reserve(start + length)
        return length

    def _propose(self, lengths: dict[Run, int]) -> dict[Run, list[int]]:
        if self._steps_to_probe <= 0:
            self._steps_to_probe = PROBE_STEPS
        heads, started_at = [run.head() for run in lengths], time.perf_counter()
        drafts = self._cache.program.propose(heads, list(lengths.values()))
        rounds = min(max(lengths.values()), max(map(len, drafts)) + 1)  # an unlikely token is drafted and left out
        self._costs.observe_round((time.perf_counter() - started_at) / rounds)
        for run, draft in zip(lengths, drafts, strict=True):
            self._drafters[run].proposal = len(run.history), draft
        return dict(zip(lengths, drafts, strict=True))

    def _guide(self, drafts: dict[Run, list[int]], plan: StepPlan) -> None:
        """Cuts each draft to what its guide allows and has masks for."""
        guided = {run.guide: run for run, draft in drafts.items() if run.guide and draft}
        if not guided or not self._guides:
            return
        for guide, run in guided.items():
            guide.look_ahead(drafts[run])
        self._guides.settle(guided)
        for guide, run in guided.items():
            drafts[run] = [] if guide.is_busy else drafts[run][: len(guide.masks_ahead)]
            if guide.is_busy:
                del plan.lengths[run]


def _before_stop(draft: list[int], stop_tokens: frozenset[int]) -> list[int]:
    """A stop token is drawn, and never computed."""
    return list(takewhile(lambda token: token not in stop_tokens, draft))
