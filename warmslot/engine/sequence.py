"""A request's progress on the device."""

import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.cache.checkpoints.keys import TRAIL_LEAD_TOKENS, TRAIL_STEP_TOKENS
from warmslot.cache.messages import SaveSchedule
from warmslot.cache.paged.region import Region
from warmslot.cache.shift.kv_shift import Stretch, page_shifts
from warmslot.engine.encoder_cache import RequestImages
from warmslot.engine.prompt_clock import PromptClock
from warmslot.engine.reuse.boundaries import CheckpointBoundary
from warmslot.engine.reuse.shifting import OpenedRegion, Shifter
from warmslot.engine.reuse.sources import SourceCounter
from warmslot.engine.reuse.states import SequenceState
from warmslot.engine.sampling.pooling import EncoderPooler, Pooler
from warmslot.engine.sampling.sampler import RequestSampler
from warmslot.engine.sampling.scoring import PromptScorer
from warmslot.engine.start import MAX_LEAD_TOKENS
from warmslot.errors import WarmslotError
from warmslot.kernels.interface import SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput
from warmslot.requests import EngineOutput, EngineRequest, Finish

if TYPE_CHECKING:
    from warmslot.structured.grammar_state import GrammarState

LATE_DRAW = SamplerInput()
"""Stands in a chunk for a draw that can be described only once the step before has ended."""


class PreparedRequest(NamedTuple):
    """The parts of an active sequence that are built off the step thread. They serve one sequence."""

    request: EngineRequest  # with the unpacked prompt
    saves: SaveSchedule
    region: Region  # with the prompt's tokens and no pages
    sampler: RequestSampler
    images: RequestImages | None
    history: list[int]  # the prompt as the sampler sees it, with a token of the vocabulary for each image token
    scorer: PromptScorer | None
    pooler: Pooler | EncoderPooler | None


class ActiveSequence:
    """A request that the device is computing.

    `region.tokens` is the prompt and the reply so far, less what context shifts have dropped.

    The region has the KV of a prefix of them. Steps in flight compute the tokens after that prefix, and may draw a
    token beyond them all. The rest is pending.
    """

    def __init__(
        self,
        prepared: PreparedRequest,
        slot_id: int,
        opened: OpenedRegion,
        state: SequenceState,
        shifter: Shifter,
        grammar_state: "GrammarState | None",
        context_tokens: int,
    ):
        self.request = request = prepared.request
        self.region = region = opened.region
        self.slot_id, self.state, self.grammar_state, self.images = slot_id, state, grammar_state, prepared.images
        self.history = prepared.history  # with the dropped tokens, so that a context shift does not disturb sampling
        self.length = len(request.prompt)  # its tokens, once the draws in flight have been answered
        self.shifts = deque(opened.shifts)  # the KV shifts that are still to be applied
        self.prefix_sharers: dict[ActiveSequence, int] = {}  # others in flight with its prefix, and that one's length
        self.reached_tokens = region.length  # the most that the region has had; preemption takes some away
        self.dropped_tokens = self.tokens_in_flight = self.acknowledged_tokens = 0
        self.passed_over_steps = 0  # the steps in a row that read other prompts and nothing of this one
        self.is_over = self.has_finished = False
        self.pooler = prepared.pooler
        self.scorer = prepared.scorer  # until the prompt has been read
        self.sources = SourceCounter(region.length, opened.kept_tokens)
        self.saves = prepared.saves
        self.clock: PromptClock | None = None  # until its first token
        self._sampler, self._shifter, self._context_tokens = prepared.sampler, shifter, context_tokens
        self._prompt_tokens = len(request.prompt)
        self._limit = self._prompt_tokens + request.max_tokens if request.max_tokens > 0 else sys.maxsize
        self._cached_tokens = region.length
        self._preemptions, self._is_preempted = 0, False
        self._drafted_tokens = self._accepted_tokens = 0
        self._draw_index = 0  # the index of its newest draw among that step's draws
        self._started_at = self._prompt_read_at = time.perf_counter()
        if opened.is_state_approximate:
            state.become_approximate(opened.found_tokens)
        if self.saves.cold_point > opened.found_tokens:
            state.add_boundary(CheckpointBoundary(self.saves.cold_point))
        else:
            self.saves = self.saves._replace(cold_point=0)

    @property
    def failure(self) -> WarmslotError | None:
        """The error of a grammar that cannot go on, or of an image that cannot be encoded."""
        if self.grammar_state and not self.grammar_state.is_busy and self.grammar_state.failure:
            return self.grammar_state.failure
        return self.images.failure if self.images else None

    @property
    def decoded_tokens(self) -> int:
        return len(self.history) - self._prompt_tokens

    @property
    def position(self) -> int:
        """The position of the first pending token."""
        return self.region.length + self.tokens_in_flight

    @property
    def pending_tokens(self) -> int:
        """No token is pending once the last step is in flight, or the last before a context shift."""
        goes_on = self.length < self._context_tokens and self.length + self.dropped_tokens < self._limit
        return self.length - self.region.length - self.tokens_in_flight if goes_on else 0

    @property
    def computable_tokens(self) -> int:
        """The pending tokens before the next KV shift, checkpoint boundary, or image that is not encoded yet."""
        tokens = self.shifts[0].position - self.position if self.shifts else self.pending_tokens
        tokens = min(tokens, self.state.tokens_to_boundary())
        return min(tokens, self.images.ready_tokens(self.position)) if self.images and tokens else tokens

    @property
    def two_way_tokens(self) -> int:
        """How many pending tokens see each other. Its next chunk must take them all, even past a boundary."""
        if self.request.inputs:
            return self.pending_tokens
        return max(0, self.images.two_way_end(self.position) - self.position) if self.images else 0

    @property
    def exact_horizon(self) -> int:
        """Up to here its KV is, or will be, that of any other request with the same tokens."""
        return min(self.region.exact_limit, self.shifts[0].position if self.shifts else sys.maxsize)

    @property
    def cache_limit(self) -> int:
        """How far the cache may take it. The last token is computed, since a draw needs its logits."""
        return self._cache_limit(self.scorer.next_row if self.scorer else len(self.region.tokens) - 1)

    def awaited_tokens(self, other: "ActiveSequence", shared_tokens: int) -> int:
        """Returns how far the cache may take it, once another sequence has computed a prefix that they share."""
        if self.scorer and other.scorer and other.scorer.top >= self.scorer.top:
            return self._cache_limit(min(shared_tokens, len(other.request.prompt)) - 1)
        return min(shared_tokens, self.cache_limit)

    def _cache_limit(self, wanted: int) -> int:
        return min(wanted if self.request.cache_prompt else min(wanted, self.reached_tokens), self.exact_horizon)

    @property
    def reuse_limit(self) -> int:
        """How far cached KV may take its region now."""
        return min(self.cache_limit, self.state.position) if self.state.exists else self.cache_limit

    @property
    def is_in_step(self) -> bool:
        """Whether its state, if it has one, stands at its first pending token."""
        return self.state.stands_at(self.position)

    @property
    def waits_for_receiver(self) -> bool:
        return self._allowed_tokens <= 0

    @property
    def draft_room(self) -> int:
        """How many drafts may follow its one pending token. With them all accepted, it has still passed no limit."""
        if not self.decoded_tokens or self.shifts or not self._sampler.supports_drafts:
            return 0
        end = min(self._context_tokens, self._limit - self.dropped_tokens)
        room = min(end - self.length, self._allowed_tokens) - 1
        return room if self.request.max_draft_tokens < 0 else min(room, self.request.max_draft_tokens)

    @property
    def _allowed_tokens(self) -> int:
        """How many tokens it may draw before its receiver acknowledges more."""
        lead_tokens = self.length + self.dropped_tokens - self._prompt_tokens - self.acknowledged_tokens
        return (TRAIL_LEAD_TOKENS if self.state.takes_copies else MAX_LEAD_TOKENS) - lead_tokens

    @property
    def waits_for_mask(self) -> bool:
        return self.grammar_state is not None and (self.grammar_state.is_busy or self.grammar_state.failure is not None)

    @property
    def has_token_in_flight(self) -> bool:
        return self.length > len(self.region.tokens)

    @property
    def draws_late(self) -> bool:
        """Whether the host must see the token that is being drawn before it can describe the next draw."""
        return self.has_token_in_flight and (
            (self.grammar_state is not None and self.grammar_state.needs_last_token)
            or (self._sampler.looks_back and not self._sampler.can_draw_ahead(len(self.history) + 1))
        )

    @property
    def needs_token_in_flight(self) -> bool:
        """Whether its next step must wait for that token, because a step in vain would spoil its only state."""
        return self.state.is_only_copy and self.has_token_in_flight and bool(self.request.stop_tokens)

    @property
    def sits_out(self) -> bool:
        """Whether it skips a step, because its mask may come too late, and that is likely or would spoil its state."""
        is_risky = self.grammar_state is not None and (self.state.is_only_copy or not self.grammar_state.is_quick)
        return is_risky and self.draws_late

    def acknowledge(self, decoded_tokens: int, held_tokens: int) -> None:
        self.acknowledged_tokens = decoded_tokens
        released_tokens = self._prompt_tokens + decoded_tokens - held_tokens
        self.state.rollback_limit = released_tokens - 1 if held_tokens else sys.maxsize

    def advance(self, length: int, draw_index: int, draft: list[int] | None) -> SequenceChunk:
        """Puts the next pending tokens in flight. `draw_index` is how many draws precede them in their step.

        A draft counts as in flight only as its tokens are accepted.
        """
        chunk = self._advance(length, draw_index)
        if draft:
            masks = self.grammar_state.draft_masks if self.grammar_state else [None] * len(draft)
            *checks, draw = *chunk.draws, *self._sampler.draft_draws(self.history, draft, masks)
            chunk = chunk._replace(tokens=[*chunk.tokens, *draft], draw=draw, checks=checks)
        return self._completed(chunk)

    def head(self) -> SequenceChunk:
        """Returns the chunk that a draft model goes on from."""
        draw = self.next_draw()
        chunk = SequenceChunk([self.region.tokens[-1]], self.position, self.region.pages, draw, self.state.number)
        return self._completed(chunk)

    def next_draw(self) -> SamplerInput:
        """Returns the draw after the tokens that the host has seen."""
        return self._sampler.draw(self.history, self.grammar_state.mask if self.grammar_state else None)

    def _completed(self, chunk: SequenceChunk) -> SequenceChunk:
        if scales := self.request.adapters.scales:
            chunk = chunk._replace(adapters=scales)
        if self.request.inputs and isinstance(self.pooler, EncoderPooler):
            return chunk._replace(coordinates=self.pooler.coordinates, two_way_end=chunk.end)
        return self.images.insert_into(chunk) if self.images else chunk

    def _advance(self, length: int, draw_index: int) -> SequenceChunk:
        region, position = self.region, self.position
        unseen_tokens = self.length - len(region.tokens)
        tokens = [~self._draw_index] if unseen_tokens else region.tokens[position : position + length].tolist()
        self.tokens_in_flight += length
        scoring = self.scorer.draws(position, position + length) if self.scorer else ()
        if position + length < self.length or self.request.max_tokens == 0:
            if not scoring:
                return SequenceChunk(tokens, position, region.pages, None, self.state.number)
            # Draws belong to a chunk's last rows, so the prompt's last token gets one that nothing reads.
            *scoring, draw = scoring if position + length < self.length else (*scoring, SamplerInput())
            return SequenceChunk(tokens, position, region.pages, draw, self.state.number, scoring=scoring)
        if not unseen_tokens:
            draw = self.next_draw()
        elif self.draws_late:
            draw = LATE_DRAW
        else:
            mask = self.grammar_state.mask if self.grammar_state else None
            draw = self._sampler.draw_ahead(self.history, self._draw_index, mask)
        self.length += 1
        self._draw_index = draw_index + len(scoring)
        return SequenceChunk(tokens, position, region.pages, draw, self.state.number, scoring=scoring)

    def commit(
        self, chunk: SequenceChunk, answers: Sequence[SamplerOutput], states: NDArray[np.float32] | None, now: float
    ) -> list[EngineOutput]:
        """Takes in a finished chunk. `states` has its hidden states, if any sequence in the step wanted them.

        A drafted token that equals the draw before it is committed as a step of its own would have been.
        """
        if self.scorer:
            return [self._commit_scored(self.scorer, chunk, answers, now)]
        certain_tokens = len(chunk.tokens) - len(chunk.checks)
        self._drafted_tokens += len(chunk.checks)
        outputs = [self._commit(certain_tokens, answers[0] if answers else None, states, now)]
        if not chunk.checks:
            return outputs
        for token, drawn in zip(chunk.tokens[certain_tokens:], answers[1:], strict=True):
            if token != outputs[-1].token:
                break
            self.length += 1
            self.tokens_in_flight += 1
            self._accepted_tokens += 1
            self.state.prepare(1, may_wait=False)  # this token's copy can be taken only now, before the next step
            self.state.copy_if_due(1)
            outputs.append(self._commit(1, drawn, None, now))
        self.region.unreserve(self.region.length)
        return outputs

    def _commit_scored(
        self, scorer: PromptScorer, chunk: SequenceChunk, answers: Sequence[SamplerOutput], now: float
    ) -> EngineOutput:
        """Takes in a chunk of a prompt that is being scored. The output of the last one has all the scores."""
        is_last = chunk.end == self._prompt_tokens
        scorer.add_drawn(chunk.end - len(answers), answers[:-1] if is_last else answers)
        self.region.scores = scorer.scores
        for other, shared_tokens in self.prefix_sharers.items():
            if other.scorer:
                other.scorer.add(0, scorer.scores[:shared_tokens])
        drawn = answers[-1] if is_last and self.request.max_tokens else None
        output = self._commit(len(chunk.tokens), drawn, None, now)
        if not is_last:
            return output
        self.scorer = None
        return output._replace(scores=scorer.scores.tobytes())

    def _commit(
        self, length: int, drawn: SamplerOutput | None, states: NDArray[np.float32] | None, now: float
    ) -> EngineOutput:
        region = self.region
        region.length += length
        self.tokens_in_flight -= length
        if region.length > self.reached_tokens:
            self.reached_tokens = region.length
        if self.request.cache_prompt:  # if not, it must not be given a cached page in exchange for its own
            region.seal()
        self.state.commit()
        if not self.decoded_tokens:
            self._prompt_read_at = now
        if drawn is None:
            is_read = self.request.max_tokens == 0 and region.length == self._prompt_tokens
            output = self.output(now, None, "limit" if is_read else None)
            if self.pooler and states is not None:
                return output._replace(embedding=self.pooler.take(region.length - length, states))
            return output
        self._sampler.accept(drawn)
        self.history.append(drawn.token)
        region.tokens.append(drawn.token)
        finish = self._finish(drawn.token)
        if self.grammar_state and not finish:
            self.grammar_state.accept(drawn.token)
        return self.output(now, drawn, finish)

    def count_reuse(self) -> None:
        """Counts the tokens by which the region has grown without computing."""
        region = self.region
        if self.is_in_step and region.length > self.reached_tokens:
            self.sources.count(self.reached_tokens, region.length, region.exact_limit)
            self._cached_tokens += region.length - self.reached_tokens
            self.reached_tokens = region.length

    def note_admission(self, is_admitted: bool) -> None:
        self._preemptions += not (is_admitted or self._is_preempted)
        self._is_preempted = not is_admitted

    def switch_clock(self, clock: PromptClock, share: float) -> None:
        """Tells its clock what the next step's time goes to, given the share of that step's rows that are its own."""
        now = time.perf_counter()
        if share:
            is_recomputing = self._preemptions and self.position < self.reached_tokens
            clock.switch(now, "preemption" if is_recomputing else "prefill", share)
        elif self.tokens_in_flight:
            pass  # its last step goes on
        elif self._is_preempted:
            clock.switch(now, "preemption")
        elif self.waits_for_mask:
            clock.switch(now, "preparing")
        else:
            clock.switch(now, "images" if self.images and self.images.is_awaited else "others")

    def abandon_steps(self) -> None:
        """Makes what was in flight pending again."""
        if self.tokens_in_flight:
            self.state.lose_steps()
        self.length, self.tokens_in_flight = len(self.region.tokens), 0
        self.region.unreserve(self.length)

    def retire(self) -> None:
        self.is_over = True
        self.shifts.clear()
        if self.tokens_in_flight:
            self.state.lose_steps()
        if self.images:
            self.images.close()
        if self.grammar_state:
            self.grammar_state.is_wanted = False
            self.grammar_state = None
        for other in self.prefix_sharers:
            del other.prefix_sharers[self]
        self.prefix_sharers.clear()
        # This gives back the pages reserved beyond it. An embedded document would only push chats out of the cache.
        self.region.truncate(0 if self.pooler and not self.request.cache_prompt else self.region.length)
        self.region.seal()

    def close_state(self, kept_tokens: int | None) -> None:
        """`kept_tokens` is None after a cancellation, when it is not known how much the client has seen."""
        end = self.reached_tokens if kept_tokens is None else kept_tokens
        if self.has_finished and kept_tokens == self.reached_tokens:
            wanted = end - 1
        elif not self.decoded_tokens:
            wanted = end
        else:  # the tokens of a stop string, or those on their way to the client, are not sent back
            seen = self._prompt_tokens + self.acknowledged_tokens - 1 if kept_tokens is None else end
            wanted = min(min(seen, end) - TRAIL_STEP_TOKENS, self.state.rollback_limit)
        self.state.close(end, wanted)

    def give_up_page(self) -> None:
        """Frees its last page for another sequence. Shifted KV cannot be computed again, so it is swapped out."""
        region, last_page = self.region, (len(self.region.pages) - 1) * PAGE_TOKENS
        if self.state.exists and region.length >= region.exact_limit:
            # Computing an exact page again would spoil its shifted tail, so exact pages are swapped out too.
            region.exact_limit = min(region.exact_limit, last_page)
        if (start := max(region.exact_limit, last_page)) < region.length:
            self.shifts.extendleft(page_shifts(Stretch(start, start, region.length - start), region.blob))
        region.give_up_page()

    def shift_if_full(self) -> None:
        if self.request.context_shift and len(self.region.tokens) == self._context_tokens:
            keep, discard = self.request.context_shift.cut(self._context_tokens)
            self.shifts = deque(self._shifter.shift_context(self.region, self.state, keep, discard))
            self.region.drop_tokens(keep, keep + discard)
            self.length -= discard
            self.reached_tokens -= discard
            self.dropped_tokens += discard

    def output(self, now: float, drawn: SamplerOutput | None, finish: Finish | None) -> EngineOutput:
        """Passes the fields by position, which halves the time that every token spends here."""
        has_replied, region = len(self.history) > self._prompt_tokens, self.region
        token, logprob, top, _, _ = drawn or (None, None, (), 0, 0)
        read_tokens = self._prompt_tokens if has_replied else self.reached_tokens
        prompt_ms = ((self._prompt_read_at if has_replied else now) - self._started_at) * 1000
        predicted_ms = (now - self._prompt_read_at) * 1000 if has_replied else 0.0
        is_approximate, is_truncated, embedding, losses = region.is_approximate, self.dropped_tokens > 0, b"", 0
        time_parts_ms: tuple[float, ...] = ()
        if self.clock and (drawn or finish):
            time_parts_ms, self.clock = self.clock.read(now), None
        return EngineOutput(
            self.request.id,
            self.slot_id,
            self._cached_tokens,
            read_tokens,
            prompt_ms,
            predicted_ms,
            token,
            logprob,
            top,
            finish,
            is_approximate,
            is_truncated,
            embedding,
            self.state.recompute_reason,
            self._drafted_tokens,
            self._accepted_tokens,
            float(self._sampler.state),
            self.sources.counts,
            self._preemptions,
            losses,
            region.exact_limit if is_approximate else 0,
            b"",
            time_parts_ms,
        )

    def _finish(self, token: int) -> Finish | None:
        if token in self.request.stop_tokens:
            return "eos"
        if len(self.history) == self._limit:
            return "limit"
        return "context" if len(self.region.tokens) == self._context_tokens and not self.request.context_shift else None
