"""Decides which tokens a job may draw next, by its grammar and its budget for reasoning."""

import logging
import time
from collections import deque

from warmslot.engine.thoughts import ThoughtCounter
from warmslot.errors import GenerationError, WarmslotError
from warmslot.grammars.matching import GrammarError, Lexicon, Matcher
from warmslot.jobs import Job
from warmslot.kernels.draws import Mask, mask_of

log = logging.getLogger("warmslot.engine")

ALLOWANCE_S = 0.025
MAX_DEBT_S = 1.0
"""A job fails when its masks have taken this much CPU time beyond `ALLOWANCE_S` for each."""


class Guide:
    """One job's. It belongs to one thread at a time: `accept` and `work` take turns."""

    def __init__(self, job: Job, lexicon: Lexicon) -> None:
        self.mask: Mask | None = None  # of the next draw; None allows every token
        self.failure: WarmslotError | None = None
        self.is_busy = True  # it has work to do, or is doing it, so its job sits steps out
        self.is_wanted = True
        self.last_work_s = float("inf")  # of CPU time
        self._job, self._lexicon = job, lexicon
        self._stop_tokens = mask_of(list(job.stop_tokens), lexicon.size)
        self._matcher: Matcher | None = None
        self._thoughts = ThoughtCounter(job.thought_budget) if job.thought_budget else None
        self._ending: list[int] = []  # of the reasoning
        self._forced: deque[int] = deque()
        self._token: int | None = None  # the last one drawn
        self._debt_s = 0.0

    @property
    def looks_back(self) -> bool:
        """Whether the mask after the next draw depends on that draw."""
        return bool(self._job.grammar or self._forced or (self._thoughts and self._thoughts.may_fall_due))

    def accept(self, token: int) -> None:
        self._token, self.is_busy = token, bool(self._matcher)
        if not self.is_busy:
            self._advance(token)

    def work(self) -> None:
        if not self.is_wanted:
            return
        try:
            if self._token is None:
                self._start()
            else:
                self._advance_in_time(self._token)
        except GrammarError as error:
            self.failure = error
        except BaseException as error:  # a panic in Rust is no Exception
            log.error("a grammar failed unexpectedly", exc_info=error)
            self.failure = GenerationError(f"the grammar failed: {error!r}")

    def _start(self) -> None:
        if grammar := self._job.grammar:
            self._matcher = Matcher(self._lexicon, grammar)
        if budget := self._job.thought_budget:
            self._ending = self._lexicon.spell(budget.forced, whole=budget.closing)
        self.mask, self.last_work_s = self._next_mask(), 0.0

    def _advance_in_time(self, token: int) -> None:
        started_at = time.thread_time()
        self._advance(token)
        self.last_work_s = time.thread_time() - started_at
        self._debt_s = max(0.0, self._debt_s + self.last_work_s - ALLOWANCE_S)
        if self._debt_s > MAX_DEBT_S:
            raise GrammarError(
                f"the grammar cannot go on: it takes over {ALLOWANCE_S * 1000:g} ms a token; make it less ambiguous"
            )

    def _advance(self, token: int) -> None:
        if self._matcher:
            self._matcher.take(token)
        if self._forced:
            self._forced.popleft()
        elif self._thoughts:
            self._thoughts.take(self._lexicon.piece(token))
        self.mask = self._next_mask()

    def _next_mask(self) -> Mask | None:
        matcher = self._matcher
        if self._thoughts and self._thoughts.is_due and (not matcher or matcher.accepts(self._ending)):
            self._thoughts, self._forced = None, deque(self._ending)
        if self._forced:
            return mask_of([self._forced[0]], self._lexicon.size)
        return matcher.mask(self._stop_tokens) if matcher else None
