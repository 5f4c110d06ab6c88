"""Decides which tokens a request may sample next, from its grammar and its reasoning budget."""

import logging
import time
from collections import deque
from contextlib import suppress
from copy import copy

from warmslot.errors import GenerationError, WarmslotError
from warmslot.kernels.sampler_io import Mask, mask_of
from warmslot.requests import EngineRequest
from warmslot.structured.matcher import GrammarError, GrammarMatcher, GrammarTokenizer
from warmslot.structured.reasoning_budget import ReasoningCounter

log = logging.getLogger("warmslot.engine")

QUICK_S = 0.002
"""A grammar is quick if its last mask took less CPU time than this. Only then does a step wait or draft for it."""

ALLOWANCE_S = 0.025  # the CPU time that each mask may take
MAX_DEBT_S = 1.0  # a request fails when its masks have overrun their allowances by this much in all

LOOK_AHEAD_S = 0.003
"""A draft ends where its masks have taken this much CPU time."""


class GrammarState:
    """One request's position in its grammar and reasoning budget, and the token mask that follows from it.

    The step thread gives it tokens or a draft, which makes it busy. It then belongs to the `GrammarManager`'s thread
    that calls `work`, until the manager clears `is_busy`.
    """

    def __init__(self, request: EngineRequest, tokenizer: GrammarTokenizer) -> None:
        self.mask: Mask | None = None  # for the next draw; None allows every token
        self.draft_masks: list[Mask | None] = []  # the mask after each token of a draft, as far as it is allowed
        self.failure: WarmslotError | None = None
        self.is_busy = True  # while work is pending or running, the request is left out of the batch
        self.is_wanted = True  # False once the request has ended
        self.last_work_s = float("inf")  # the CPU time of the last mask
        self._request, self._tokenizer = request, tokenizer
        self._stop_tokens = mask_of(list(request.stop_tokens), tokenizer.size)
        self._matcher: GrammarMatcher | None = None
        self._reasoning = ReasoningCounter(request.reasoning_budget) if request.reasoning_budget else None
        self._ending: list[int] = []  # the tokens that are forced when the reasoning budget runs out
        self._forced: deque[int] = deque()
        self._tokens: list[int] = []  # sampled, but not yet given to the matcher
        self._draft: list[int] = []  # the draft to check at this position, if there is one
        self._debt_s = 0.0

    @property
    def needs_last_token(self) -> bool:
        """Whether the next mask but one depends on the next token, so that steps cannot overlap."""
        return bool(self._request.grammar or self._forced or (self._reasoning and self._reasoning.may_fall_due))

    @property
    def is_quick(self) -> bool:
        return self.last_work_s < QUICK_S

    @property
    def can_check_draft(self) -> bool:
        """A draft is checked only once at a position, so a request advances even if the check is always too slow."""
        return not self.is_busy and not self._draft and self.is_quick

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        self._draft, self.is_busy = [], bool(self._matcher)
        if not self.is_busy:
            self._advance()

    def check_draft(self, draft: list[int]) -> None:
        """Asks for `draft_masks`, which are ready once the state is no longer busy."""
        self._draft, self.is_busy = draft, bool(self._matcher)
        if not self.is_busy:
            self._follow_draft()

    def work(self) -> None:
        if not self.is_wanted:
            return
        try:
            if self._draft:
                self._follow_draft()
            elif self._tokens:
                self._advance_in_time()
            else:
                self._start()
        except GrammarError as error:
            self.failure = error
        except BaseException as error:  # a panic in Rust is not an Exception
            log.error("a grammar failed unexpectedly", exc_info=error)
            self.failure = GenerationError(f"the grammar failed: {error!r}")

    def _start(self) -> None:
        if grammar := self._request.grammar:
            self._matcher = GrammarMatcher(self._tokenizer, grammar)
        if budget := self._request.reasoning_budget:
            self._ending = self._tokenizer.spell(budget.forced, whole=budget.closing)
        self._force_if_due()
        for token in self._request.prompt[len(self._request.prompt) - self._request.replied_tokens :]:
            self._take(token)
        self.mask, self.last_work_s = self._next_mask(), 0.0

    def _follow_draft(self) -> None:
        """Computes `draft_masks` on a copy. A grammar error only ends the draft, as the reply may never get there."""
        fork, deadline = copy(self), time.thread_time() + LOOK_AHEAD_S
        fork._reasoning, fork._forced = copy(self._reasoning), self._forced.copy()
        fork._matcher = self._matcher and self._matcher.fork()
        self.draft_masks, mask = [], self.mask
        with suppress(GrammarError):
            for token in self._draft:
                if (mask is not None and not mask[token // 32] >> token % 32 & 1) or time.thread_time() > deadline:
                    break
                fork._take(token)
                self.draft_masks.append(mask := fork._next_mask())

    def _advance_in_time(self) -> None:
        started_at, allowance_s = time.thread_time(), ALLOWANCE_S * len(self._tokens)
        self._advance()
        self.last_work_s = time.thread_time() - started_at
        self._debt_s = max(0.0, self._debt_s + self.last_work_s - allowance_s)
        if self._debt_s > MAX_DEBT_S:
            raise GrammarError(
                f"the grammar cannot go on: it takes over {ALLOWANCE_S * 1000:g} ms a token; make it less ambiguous"
            )

    def _advance(self) -> None:
        for token in self._tokens:
            self._take(token)
        self._tokens, self.mask = [], self._next_mask()

    def _take(self, token: int) -> None:
        if self._matcher:
            self._matcher.take(token)
        if self._forced:
            self._forced.popleft()
        elif self._reasoning:
            self._reasoning.take(self._tokenizer.piece(token))
        self._force_if_due()

    def _force_if_due(self) -> None:
        matcher = self._matcher
        if self._reasoning and self._reasoning.is_due and (not matcher or matcher.accepts(self._ending)):
            self._reasoning, self._forced = None, deque(self._ending)

    def _next_mask(self) -> Mask | None:
        if self._forced:
            return mask_of([self._forced[0]], self._tokenizer.size)
        return self._matcher.mask(self._stop_tokens) if self._matcher else None
