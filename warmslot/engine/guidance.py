"""Decides which tokens a job may draw next, by its grammar and its budget for reasoning."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from warmslot.engine.thoughts import ThoughtCounter
from warmslot.errors import InvalidRequestError, WarmslotError
from warmslot.grammars.matching import STACK_BYTES, GrammarError, Lexicon, Matcher
from warmslot.grammars.vocabulary import Vocabulary
from warmslot.jobs import Job
from warmslot.kernels.draws import Mask, mask_of

log = logging.getLogger("warmslot.engine")

ALLOWANCE_S = 0.001
MAX_DEBT_S = 0.02
"""A job's masks may take the step loop `ALLOWANCE_S` of CPU a token. While it is this far over, they are made aside."""


class Guides:
    """What all of a device's guides share. `wake` is called from another thread when one has stopped being busy."""

    def __init__(self, vocabulary: Vocabulary, threads: int, wake: Callable[[], None]) -> None:
        self.lexicon = Lexicon(vocabulary)
        threading.stack_size(STACK_BYTES)
        self._threads = ThreadPoolExecutor(threads, "warmslot-grammars")
        self._wake = wake

    def aside(self, work: Callable[[], None]) -> Future[None]:
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._wake())
        return future

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class Guide:
    """One job's. While it `is_busy`, it belongs to another thread, and the job sits steps out."""

    def __init__(self, job: Job, guides: Guides) -> None:
        self.mask: Mask | None = None  # of the next draw; None allows every token
        self.failure: WarmslotError | None = None
        self._guides, self._lexicon, self._grammar = guides, guides.lexicon, job.grammar
        self._vocabulary = mask_of(np.arange(self._lexicon.size), self._lexicon.size)
        self._stop_tokens = mask_of(list(job.stop_tokens), self._lexicon.size)
        self._matcher: Matcher | None = None
        self._budget = job.thought_budget
        self._thoughts = ThoughtCounter(self._budget) if self._budget else None
        self._ending: list[int] = []  # of the reasoning
        self._forced: deque[int] = deque()
        self._debt_s = 0.0
        self._work: Future[None] | None = guides.aside(lambda: self._guarded(self._start))

    @property
    def is_busy(self) -> bool:
        """It changes only in `poll` and `accept`, so it holds for a whole plan."""
        return self._work is not None

    @property
    def looks_back(self) -> bool:
        """Whether the mask after the next draw depends on that draw."""
        return bool(self._grammar or self._forced or (self._thoughts and self._thoughts.may_fall_due))

    def poll(self) -> None:
        if self._work and self._work.done():
            self._work = None

    def accept(self, token: int) -> None:
        if self._matcher and self._debt_s > MAX_DEBT_S:
            self._work = self._guides.aside(lambda: self._advance_timed(token))
        else:
            self._advance_timed(token)

    def cancel(self) -> None:
        if self._work:
            self._work.cancel()

    def _advance_timed(self, token: int) -> None:
        started_at = time.thread_time()
        self._guarded(lambda: self._advance(token))
        self._debt_s = max(0.0, self._debt_s + time.thread_time() - started_at - ALLOWANCE_S)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except InvalidRequestError as error:
            self.failure = error
        except BaseException as error:  # a panic in Rust is no Exception
            log.error("a grammar failed unexpectedly", exc_info=error)
            self.failure = WarmslotError(f"the grammar failed: {error!r}")

    def _start(self) -> None:
        if self._grammar:
            self._matcher = Matcher(self._lexicon, self._grammar)
        if self._budget:
            self._ending = self._lexicon.spell(self._budget.forced, whole=self._budget.closing)
        self.mask = self._next_mask()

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
        if not matcher:
            return None
        mask = np.frombuffer(matcher.mask(), np.int32, len(self._vocabulary)) & self._vocabulary
        if matcher.is_complete:
            mask |= self._stop_tokens
        if not np.count_nonzero(mask):
            raise GrammarError("the grammar cannot go on: it is complete, and the model has no stop token")
        return mask
