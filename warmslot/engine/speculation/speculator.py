"""Adds speculative decoding's drafts to a scheduled batch. docs/guide/speculation.md has the rules."""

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
"""Only drafting measures a model's acceptance rate, so it drafts once in this many steps even if that does not pay."""

_NO_CANDIDATE = DraftCandidate(())


class _Drafters:
    """One sequence's drafting state: its n-gram drafter, and the draft model's acceptance rate on it."""

    def __init__(self, ngrams: NgramDrafter | None) -> None:
        self.ngrams = ngrams
        self.model_rate = HitRate(FIRST_MODEL_RATE)
        self.proposal: tuple[int, list[int]] | None = None  # the position and tokens of the model's last draft

    def follow(self, history: list[int]) -> None:
        """Scores the last drafts against the history. An empty draft cost time too, so it counts as a wrong one."""
        if self.ngrams:
            self.ngrams.follow(history)
        if self.proposal and len(history) > self.proposal[0]:
            (start, draft), self.proposal = self.proposal, None
            for guess, token in zip(draft or [-1], history[start:], strict=False):
                self.model_rate.observe(guess == token)
                if guess != token:
                    break


class Speculator:
    """Decides in each step which sequences draft, how many tokens and with which drafter, and makes the drafts."""

    def __init__(
        self,
        settings: DraftSettings,
        limits: EngineLimits,
        cache: PageCache,
        costs: DecodeCosts,
        grammars: "GrammarManager | None",
    ) -> None:
        self._settings, self._limits, self._cache = settings, limits, cache
        self._costs, self._grammars = costs, grammars
        self._ngram_tokens, self._model_tokens = (min(limits.draft_tokens, most) for most in draft_limits(settings))
        self._steps_to_probe = PROBE_STEPS
        self._drafters: dict[ActiveSequence, _Drafters] = {}

    def forget(self, seq: ActiveSequence) -> None:
        self._drafters.pop(seq, None)

    def wants_to_draft(self, seqs: Iterable[ActiveSequence]) -> bool:
        """Returns whether the next step should wait for the one in flight, whose tokens a draft would follow."""
        decoding = [seq for seq in seqs if seq.pending_tokens == 1 and not seq.waits_for_receiver]
        return bool(self._choose(decoding, MAX_STEP_DRAFTS))

    def add_drafts(self, batch: ScheduledBatch, is_overlapped: bool) -> None:
        """Adds drafts to the batch. A sequence whose grammar is too slow to check its draft leaves the batch."""
        self._steps_to_probe -= 1
        if is_overlapped:
            return
        limits, decoding = self._limits, [seq for seq in batch.lengths if seq.pending_tokens == 1]
        room = min(MAX_STEP_DRAFTS, limits.draws - len(batch.lengths), limits.batch_tokens - batch.rows)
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
        self._apply_grammars(drafts, batch)
        for seq, draft in drafts.items():
            if len(draft) >= max(1, self._settings.min_tokens):
                batch.drafts[seq] = draft
            seq.region.unreserve(seq.position + 1 + len(batch.drafts.get(seq, ())))

    def _choose(self, decoding: list[ActiveSequence], room: int) -> dict[ActiveSequence, tuple[int, bool]]:
        """Returns, for each sequence that should draft, the number of tokens and whether the model drafts them."""
        room = min(room, self._costs.affordable_drafts(len(decoding)))
        candidates = {seq: each for seq in decoding if room > 0 and (each := self._candidate(seq)).chances}
        if not candidates:
            return {}
        lengths, _ = choose_lengths(list(candidates.values()), len(decoding), room, self._costs)
        chosen, spare = {}, room - sum(lengths)
        for (seq, candidate), length in zip(candidates.items(), lengths, strict=True):
            is_probed = candidate.is_of_model and self._steps_to_probe <= 0
            if length or is_probed:
                wanted = max(length, self._settings.min_tokens, 1)
                if wanted <= min(len(candidate.chances), length + spare):
                    chosen[seq], spare = (wanted, candidate.is_of_model), spare - (wanted - length)
                    if not length:
                        self._drafters[seq].model_rate.doubt()
        return chosen

    def _candidate(self, seq: ActiveSequence) -> DraftCandidate:
        """Returns the candidate of the drafter with the higher expected gain."""
        if (room := seq.draft_room) <= 0 or (seq.grammar_state and not seq.grammar_state.can_check_draft):
            return _NO_CANDIDATE
        if (drafters := self._drafters.get(seq)) is None:
            ngrams = NgramDrafter(seq.history, self._settings.ngram_match_tokens) if self._ngram_tokens else None
            drafters = self._drafters[seq] = _Drafters(ngrams)
        drafters.follow(seq.history)
        copied = DraftCandidate(drafters.ngrams.chances(min(room, self._ngram_tokens)) if drafters.ngrams else ())
        if not self._model_tokens:
            return copied
        modelled = DraftCandidate([drafters.model_rate.value] * min(room, self._model_tokens), is_of_model=True)
        if not copied.chances:
            return modelled
        return max(modelled, copied, key=lambda candidate: choose_lengths([candidate], 1, room, self._costs).gain)

    def _reserve(self, seq: ActiveSequence, length: int) -> int:
        """Reserves pages for as much of a draft as fits without preempting a sequence, and returns that length."""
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
        rounds = min(max(lengths.values()), max(map(len, drafts)) + 1)  # the token that ended a draft cost one too
        self._costs.observe_round((time.perf_counter() - started_at) / rounds)
        for seq, draft in zip(lengths, drafts, strict=True):
            self._drafters[seq].proposal = len(seq.history), draft
        return dict(zip(lengths, drafts, strict=True))

    def _apply_grammars(self, drafts: dict[ActiveSequence, list[int]], batch: ScheduledBatch) -> None:
        """Cuts each draft to the tokens that its grammar allows and has computed masks for."""
        constrained = {seq.grammar_state: seq for seq, draft in drafts.items() if seq.grammar_state and draft}
        if not constrained or not self._grammars:
            return
        for grammar_state, seq in constrained.items():
            grammar_state.check_draft(drafts[seq])
        self._grammars.compute_masks(constrained)
        for grammar_state, seq in constrained.items():
            drafts[seq] = [] if grammar_state.is_busy else drafts[seq][: len(grammar_state.draft_masks)]
            if grammar_state.is_busy:
                del batch.lengths[seq]


def _before_stop(draft: list[int], stop_tokens: frozenset[int]) -> list[int]:
    """Cuts a draft before its first stop token, which is sampled but never fed to the model."""
    return list(takewhile(lambda token: token not in stop_tokens, draft))
