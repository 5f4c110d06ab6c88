"""Adds drafts to the steps that have been planned. docs/guide/speculation.md has the rules."""

import time
from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING

from warmslot.cache.paged.tiers import PageCache
from warmslot.engine.batch_scheduler import ScheduledBatch
from warmslot.engine.sequence import ActiveSequence
from warmslot.engine.speculation.draft_lengths import DraftCandidate, choose_lengths, draft_limits
from warmslot.engine.step_budget import DecodeCosts
from warmslot.kernels.interface import MAX_STEP_DRAFTS, EngineLimits
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.settings import DraftSettings
from warmslot.speculative.hit_rates import HitRate
from warmslot.speculative.ngrams import NgramDrafter

if TYPE_CHECKING:
    from warmslot.structured.manager import GrammarManager

FIRST_MODEL_RATE = 0.7
PROBE_STEPS = 64
"""A model's rate is known only from its drafts, so this often it drafts a token even where that does not pay."""

_NO_OFFER = DraftCandidate(())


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
        self,
        settings: DraftSettings,
        limits: EngineLimits,
        cache: PageCache,
        costs: DecodeCosts,
        grammars: "GrammarManager | None",
    ) -> None:
        self._settings, self._limits, self._cache, self._costs, self._grammars = (
            settings,
            limits,
            cache,
            costs,
            grammars,
        )
        self._ngram_tokens, self._model_tokens = (min(limits.draft_tokens, most) for most in draft_limits(settings))
        self._steps_to_probe = PROBE_STEPS
        self._drafters: dict[ActiveSequence, _Drafters] = {}

    def forget(self, seq: ActiveSequence) -> None:
        self._drafters.pop(seq, None)

    def wants_to_draft(self, seqs: Iterable[ActiveSequence]) -> bool:
        """Whether the next step should wait for the one in flight, as a draft follows a token that the host knows."""
        decoding = [seq for seq in seqs if seq.pending_tokens == 1 and not seq.waits_for_receiver]
        return bool(self._choose(decoding, MAX_STEP_DRAFTS))

    def add_drafts(self, plan: ScheduledBatch, is_overlapped: bool) -> None:
        """A run whose grammar takes too long over its draft leaves the plan."""
        self._steps_to_probe -= 1
        if is_overlapped:
            return
        limits, decoding = self._limits, [seq for seq in plan.lengths if seq.pending_tokens == 1]
        room = min(MAX_STEP_DRAFTS, limits.draws - len(plan.lengths), limits.batch_tokens - plan.rows)
        if not (chosen := self._choose(decoding, room)):
            return
        drafts, asked = {}, {}
        for seq, (length, is_of_model) in chosen.items():
            if not (length := self._reserve(seq, length)):
                continue
            if is_of_model:
                asked[seq] = length
            elif ngrams := self._drafters[seq].ngrams:
                drafts[seq] = ngrams.draft(length)
        if asked:
            drafts |= self._propose(asked)
        drafts = {seq: _before_stop(draft, seq.request.stop_tokens) for seq, draft in drafts.items()}
        self._grammar_state(drafts, plan)
        for seq, draft in drafts.items():
            if len(draft) >= max(1, self._settings.min_tokens):
                plan.drafts[seq] = draft
            seq.region.unreserve(seq.position + 1 + len(plan.drafts.get(seq, ())))

    def _choose(self, decoding: list[ActiveSequence], room: int) -> dict[ActiveSequence, tuple[int, bool]]:
        """For those that should draft: how many tokens, and whether the model drafts them."""
        room = min(room, self._costs.affordable_drafts(len(decoding)))
        offers = {seq: offer for seq in decoding if room > 0 and (offer := self._offer(seq)).chances}
        if not offers:
            return {}
        lengths, _ = choose_lengths(list(offers.values()), len(decoding), room, self._costs)
        chosen, spare = {}, room - sum(lengths)
        for (seq, offer), length in zip(offers.items(), lengths, strict=True):
            is_probed = offer.is_of_model and self._steps_to_probe <= 0
            if length or is_probed:
                wanted = max(length, self._settings.min_tokens, 1)
                if wanted <= min(len(offer.chances), length + spare):
                    chosen[seq], spare = (wanted, offer.is_of_model), spare - (wanted - length)
                    if not length:
                        self._drafters[seq].model_rate.doubt()
        return chosen

    def _offer(self, seq: ActiveSequence) -> DraftCandidate:
        """That of the drafter which promises more."""
        if (room := seq.draft_room) <= 0 or (seq.grammar_state and not seq.grammar_state.can_check_draft):
            return _NO_OFFER
        if (drafters := self._drafters.get(seq)) is None:
            ngrams = NgramDrafter(seq.history, self._settings.ngram_match_tokens) if self._ngram_tokens else None
            drafters = self._drafters[seq] = _Drafters(ngrams)
        drafters.follow(seq.history)
        copied = (
            DraftCandidate(drafters.ngrams.chances(min(room, self._ngram_tokens))) if drafters.ngrams else _NO_OFFER
        )
        if not self._model_tokens:
            return copied
        modelled = DraftCandidate([drafters.model_rate.value] * min(room, self._model_tokens), is_of_model=True)
        if not copied.chances:
            return modelled
        return max(modelled, copied, key=lambda offer: choose_lengths([offer], 1, room, self._costs).gain)

    def _reserve(self, seq: ActiveSequence, length: int) -> int:
        """As much of a draft as the pool has pages for. It takes none from another sequence."""
        region, cache, start = seq.region, self._cache, seq.position + 1
        while cache.pool.free_count < region.missing_pages(start + length):
            if not cache.evict():
                length = (len(region.pages) + cache.pool.free_count) * PAGE_TOKENS - start
        region.reserve(start + length)
        return length

    def _propose(self, lengths: dict[ActiveSequence, int]) -> dict[ActiveSequence, list[int]]:
        if self._steps_to_probe <= 0:
            self._steps_to_probe = PROBE_STEPS
        heads, started_at = [seq.head() for seq in lengths], time.perf_counter()
        drafts = self._cache.runner.propose(heads, list(lengths.values()))
        rounds = min(max(lengths.values()), max(map(len, drafts)) + 1)  # an unlikely token is drafted and left out
        self._costs.observe_round((time.perf_counter() - started_at) / rounds)
        for seq, draft in zip(lengths, drafts, strict=True):
            self._drafters[seq].proposal = len(seq.history), draft
        return dict(zip(lengths, drafts, strict=True))

    def _grammar_state(self, drafts: dict[ActiveSequence, list[int]], plan: ScheduledBatch) -> None:
        """Cuts each draft to what its grammar state allows and has masks for."""
        guided = {seq.grammar_state: seq for seq, draft in drafts.items() if seq.grammar_state and draft}
        if not guided or not self._grammars:
            return
        for grammar_state, seq in guided.items():
            grammar_state.check_draft(drafts[seq])
        self._grammars.compute_masks(guided)
        for grammar_state, seq in guided.items():
            drafts[seq] = [] if grammar_state.is_busy else drafts[seq][: len(grammar_state.draft_masks)]
            if grammar_state.is_busy:
                del plan.lengths[seq]


def _before_stop(draft: list[int], stop_tokens: frozenset[int]) -> list[int]:
    """A stop token is drawn, and never computed."""
    return list(takewhile(lambda token: token not in stop_tokens, draft))
