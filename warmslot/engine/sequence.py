"""A request's progress on the device."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmslot.cache.checkpoints.keys import TRAIL_LEAD_TOKENS, TRAIL_STEP_TOKENS
from warmslot.cache.paged.region import Region
from warmslot.cache.shift.kv_shift import KvShift, Stretch, as_moves
from warmslot.cache.shift.quantised import QuantisedKvShift
from warmslot.engine.encoder_cache import RequestImages
from warmslot.engine.reuse.shifting import Shifter
from warmslot.engine.reuse.sources import Sources
from warmslot.engine.reuse.states import SequenceState
from warmslot.engine.sampling.pooling import Pooler
from warmslot.engine.sampling.sampler import RequestSampler
from warmslot.kernels.interface import SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.requests import ContextShift, EngineOutput, EngineRequest, Finish

if TYPE_CHECKING:
    from warmslot.structured.grammar_state import GrammarState

MAX_LEAD_TOKENS = 128
"""How far a request may run past the last token that its receiver has acknowledged."""


class ActiveSequence:
    """`region.tokens` is the prompt and the reply so far, less what context shifts have dropped.

    The region has the KV of a prefix of them. Steps in flight compute the tokens after that prefix, and may draw a
    token beyond them all. The rest is pending.
    """

    def __init__(
        self,
        request: EngineRequest,
        slot_id: int,
        region: Region,
        sampler: RequestSampler,
        context_tokens: int,
        now: float,
    ):
        self.request = request
        self.slot_id = slot_id
        self.region = region
        self.length = len(request.prompt)  # once the draws in flight have been answered
        self.moves: deque[KvShift | QuantisedKvShift] = deque()
        self.twins: dict[ActiveSequence, int] = {}  # that read the same tokens at the same time, with how many
        self.reached_tokens = region.length  # the most that the region has had; a pause takes some away
        self.dropped_tokens = 0
        self.tokens_in_flight = 0
        self.cold_point = 0
        self.acknowledged_tokens = 0
        self.passed_over_steps = 0  # in a row, that read other prompts and nothing of this one
        self.is_over = False
        self.has_finished = False
        self.grammar_state: GrammarState | None = None
        self.images: RequestImages | None = None
        self.state: SequenceState | None = None
        self.shifter: Shifter | None = None
        self.pooler = Pooler(request.pooling, len(request.prompt)) if request.pooling else None
        self.sources = Sources(region.length)
        self._sampler = sampler
        self.history = list(request.prompt)  # with the dropped tokens, so that a shift does not disturb sampling
        self._prompt_tokens = len(request.prompt)
        self._limit = self._prompt_tokens + request.max_tokens if request.max_tokens > 0 else sys.maxsize
        self._context_tokens = context_tokens
        self._cached_tokens = region.length
        self._pauses, self._is_paused = 0, False
        self._drafted_tokens = self._accepted_tokens = 0
        self._draw_index = 0  # of its newest draw, among that step's
        self._started_at = self._prompt_read_at = now

    @property
    def decoded_tokens(self) -> int:
        return len(self.history) - self._prompt_tokens

    @property
    def position(self) -> int:
        """Of the first pending token."""
        return self.region.length + self.tokens_in_flight

    @property
    def pending_tokens(self) -> int:
        """0 once the last step is in flight, or the last before a context shift."""
        goes_on = self.length < self._context_tokens and self.length + self.dropped_tokens < self._limit
        return self.length - self.position if goes_on else 0

    @property
    def computable_tokens(self) -> int:
        """Of the pending ones, those before the next move, checkpoint, or image that is not encoded yet."""
        tokens = self.moves[0].position - self.position if self.moves else self.pending_tokens
        if self.state:
            tokens = min(tokens, self.state.tokens_to_mark)
        return min(tokens, self.images.ready_tokens(self.position)) if self.images and tokens else tokens

    @property
    def exact_horizon(self) -> int:
        """Up to here its KV is, or will be, that of any other request with the same tokens."""
        return min(self.region.exact_limit, self.moves[0].position if self.moves else sys.maxsize)

    @property
    def cache_limit(self) -> int:
        """How far the cache may take it. The last token is computed, since a draw needs its logits."""
        wanted = len(self.region.tokens) - 1
        return min(wanted if self.request.cache_prompt else min(wanted, self.reached_tokens), self.exact_horizon)

    @property
    def reuse_limit(self) -> int:
        """How far cached KV may take its region now."""
        return min(self.cache_limit, self.state.position) if self.state else self.cache_limit

    @property
    def is_in_step(self) -> bool:
        """Whether its state, if it has one, stands at its first pending token."""
        return self.state is None or (not self.state.is_stranded and self.state.position == self.position)

    @property
    def waits_for_receiver(self) -> bool:
        return self._allowed_tokens <= 0

    @property
    def draft_room(self) -> int:
        """How many drafts may follow its one pending token. With them all accepted, it has still passed no limit."""
        if not self.decoded_tokens or self.moves or not self._sampler.supports_drafts:
            return 0
        end = min(self._context_tokens, self._limit - self.dropped_tokens)
        room = min(end - self.length, self._allowed_tokens) - 1
        return room if self.request.max_draft_tokens < 0 else min(room, self.request.max_draft_tokens)

    @property
    def _allowed_tokens(self) -> int:
        """That it may draw before its receiver acknowledges more."""
        lead_tokens = self.length + self.dropped_tokens - self._prompt_tokens - self.acknowledged_tokens
        return (TRAIL_LEAD_TOKENS if self.state and self.state.takes_copies else MAX_LEAD_TOKENS) - lead_tokens

    @property
    def waits_for_mask(self) -> bool:
        return self.grammar_state is not None and (self.grammar_state.is_busy or self.grammar_state.failure is not None)

    @property
    def has_token_in_flight(self) -> bool:
        return self.length > len(self.region.tokens)

    @property
    def needs_token_in_flight(self) -> bool:
        """Whether the host must see the token that is being drawn before it can describe the next draw."""
        needs_last_token = self._sampler.needs_last_token or (
            self.grammar_state is not None and self.grammar_state.needs_last_token
        )
        if self.state and not self.state.takes_copies:  # a step past the reply's end would spoil its only state
            needs_last_token |= bool(self.request.stop_tokens)
        return needs_last_token and self.has_token_in_flight

    def acknowledge(self, decoded_tokens: int, held_tokens: int) -> None:
        self.acknowledged_tokens = decoded_tokens
        if self.state:
            released_tokens = self._prompt_tokens + decoded_tokens - held_tokens
            self.state.rollback_limit = released_tokens - 1 if held_tokens else sys.maxsize

    def show(self, images: RequestImages | None) -> None:
        if images:
            self.images, self.history = images, list(images.plain_prompt)

    def advance(self, length: int, draw_index: int, draft: list[int]) -> SequenceChunk:
        """Puts the next pending tokens in flight. `draw_index` is how many draws precede them in their step.

        A draft counts as in flight only as its tokens are accepted.
        """
        chunk = self._advance(length, draw_index)
        if draft:
            masks = self.grammar_state.draft_masks if self.grammar_state else [None] * len(draft)
            *checks, draw = *chunk.draws, *self._sampler.draft_draws(self.history, draft, masks)
            chunk = chunk._replace(tokens=[*chunk.tokens, *draft], draw=draw, checks=checks)
        return self._dressed(chunk)

    def head(self) -> SequenceChunk:
        """What a draft model goes on from."""
        draw = self._sampler.draw(self.history, 0, self.grammar_state.mask if self.grammar_state else None)
        return self._dressed(SequenceChunk([self.region.tokens[-1]], self.position, self.region.pages, draw))

    def _dressed(self, chunk: SequenceChunk) -> SequenceChunk:
        if self.state:
            chunk = chunk._replace(state=self.state.number)
        return self.images.insert_into(chunk) if self.images else chunk

    def _advance(self, length: int, draw_index: int) -> SequenceChunk:
        region, position = self.region, self.position
        unseen_tokens = self.length - len(region.tokens)
        tokens = [~self._draw_index] if unseen_tokens else region.tokens[position : position + length].tolist()
        self.tokens_in_flight += length
        if position + length < self.length or self.request.max_tokens == 0:
            return SequenceChunk(tokens, position, region.pages)
        self.length += 1
        self._draw_index = draw_index
        draw = self._sampler.draw(self.history, unseen_tokens, self.grammar_state.mask if self.grammar_state else None)
        return SequenceChunk(tokens, position, region.pages, draw)

    def commit(
        self, chunk: SequenceChunk, answers: Sequence[SamplerOutput], states: NDArray[np.float32] | None, now: float
    ) -> list[EngineOutput]:
        """`states` has the chunk's rows, if any run wanted that step's.

        A drafted token that equals the draw before it is committed as a step of its own would have been.
        """
        certain_tokens = len(chunk.tokens) - len(chunk.checks)
        self._drafted_tokens += len(chunk.checks)
        outputs = [self._commit(certain_tokens, answers[0] if answers else None, states, now)]
        for token, drawn in zip(chunk.tokens[certain_tokens:], answers[1:], strict=True):
            if token != outputs[-1].token:
                break
            self.length += 1
            self.tokens_in_flight += 1
            self._accepted_tokens += 1
            if self.state:
                self.state.accept_draft()
            outputs.append(self._commit(1, drawn, None, now))
        if chunk.checks:
            self.region.unreserve(self.region.length)
        return outputs

    def _commit(
        self, length: int, drawn: SamplerOutput | None, states: NDArray[np.float32] | None, now: float
    ) -> EngineOutput:
        region = self.region
        region.length += length
        self.tokens_in_flight -= length
        self.reached_tokens = max(self.reached_tokens, region.length)
        if self.request.cache_prompt:  # if not, it must not be given a cached page in exchange for its own
            region.seal()
        if self.state:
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
        """The region has grown without computing."""
        region = self.region
        if self.is_in_step and region.length > self.reached_tokens:
            self.sources.count(self.reached_tokens, region.length, region.exact_limit)
            self._cached_tokens += region.length - self.reached_tokens
            self.reached_tokens = region.length

    def note_seat(self, is_seated: bool) -> None:
        self._pauses += not (is_seated or self._is_paused)
        self._is_paused = not is_seated

    def abandon_steps(self) -> None:
        """What was in flight is pending again."""
        if self.state and self.tokens_in_flight:
            self.state.lose_steps()
        self.length, self.tokens_in_flight = len(self.region.tokens), 0
        self.region.unreserve(self.length)

    def retire(self) -> None:
        self.is_over = True
        self.moves.clear()
        if self.state and self.tokens_in_flight:
            self.state.lose_steps()
        if self.images:
            self.images.close()
        if self.grammar_state:
            self.grammar_state.is_wanted = False
            self.grammar_state = None
        for twin in self.twins:
            del twin.twins[self]
        self.twins.clear()
        # This gives back the pages reserved beyond it. An embedded document would only push chats out of the cache.
        self.region.truncate(0 if self.pooler else self.region.length)
        self.region.seal()

    def close_state(self, kept_tokens: int | None) -> None:
        """None: it was cancelled, and how much its client has seen is not known."""
        if not self.state:
            return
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
        """Shifted KV cannot be computed again, so it is swapped out."""
        region = self.region
        start = max(region.exact_limit, (len(region.pages) - 1) * PAGE_TOKENS)
        if start < region.length:
            self.moves.extendleft(self._copied(Stretch(start, start, region.length - start)))
        region.give_up_page()

    def shift_if_full(self) -> None:
        if self.request.context_shift and len(self.region.tokens) == self._context_tokens:
            self._shift(self.request.context_shift)

    def output(self, now: float, drawn: SamplerOutput | None, finish: Finish | None) -> EngineOutput:
        return EngineOutput(
            request_id=self.request.id,
            slot_id=self.slot_id,
            cached_tokens=self._cached_tokens,
            read_tokens=self._prompt_tokens if self.decoded_tokens else self.reached_tokens,
            prompt_ms=((self._prompt_read_at if self.decoded_tokens else now) - self._started_at) * 1000,
            predicted_ms=(now - self._prompt_read_at) * 1000 if self.decoded_tokens else 0.0,
            token=drawn.token if drawn else None,
            logprob=drawn.logprob if drawn else None,
            top=drawn.top if drawn else (),
            finish=finish,
            is_approximate=self.region.is_approximate,
            is_truncated=bool(self.dropped_tokens),
            recompute_reason=self.state.recompute_reason if self.state else "",
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            sampler_state=float(self._sampler.state),
            sources=self.sources.counts,
            pauses=self._pauses,
            exact_tokens=self.region.exact_limit if self.region.is_approximate else 0,
        )

    def _shift(self, shift: ContextShift) -> None:
        region = self.region
        keep, discard = shift.cut(self._context_tokens)
        if self.shifter and self.state:
            self.moves = deque(self.shifter.drop(region, self.state, keep, discard))
        else:
            self.moves = deque(self._copied(Stretch(keep + discard, keep, region.length - keep - discard)))
            region.seal()
            region.truncate(keep)
        del region.tokens[keep : keep + discard]
        self.length -= discard
        self.reached_tokens -= discard
        self.dropped_tokens += discard

    def _copied(self, stretch: Stretch) -> list[KvShift]:
        """Moves that need nothing of the region, or of the cache, any more."""
        return list(as_moves(stretch, self.region.blob))

    def _finish(self, token: int) -> Finish | None:
        if token in self.request.stop_tokens:
            return "eos"
        if len(self.history) == self._limit:
            return "limit"
        return "context" if len(self.region.tokens) == self._context_tokens and not self.request.context_shift else None
