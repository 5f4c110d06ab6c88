"""Simulates replicas step by step, behind the real scheduler.

A step decodes one token for each running request, the slower the more there are. As in the engine, it also reads
prompts for up to STEP_TARGET_S, the shortest first. The least recently used pages are evicted.
"""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from warmslot.cache.hashes import HashedTokens
from warmslot.cache.messages import IndexChanges
from warmslot.engine.step_budget import STEP_TARGET_S
from warmslot.kernels.paging import PAGE_TOKENS

PREFILL_TOKEN_S, DECODE_STEP_S = 1 / 8000, 1 / 80
POOL_PAGES_PER_SLOT = 512


class Clock:
    def __init__(self) -> None:
        self.now_s, self._order = 0.0, itertools.count()
        self._events: list[tuple[float, int, Callable[[], object]]] = []

    def after(self, delay_s: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now_s + delay_s, next(self._order), event))

    def run(self) -> None:
        while self._events:
            self.now_s, _, event = heapq.heappop(self._events)
            event()


@dataclass(eq=False)
class Job:
    prompt: HashedTokens
    reply_tokens: int
    on_read: Callable[[], None]
    on_end: Callable[[], None]
    unread_tokens: int = 0


class Replica:
    def __init__(self, clock: Clock, slots: int, gaps_ms: Counter[int]) -> None:
        """It counts each token's time since the one before in `gaps_ms`."""
        self._clock, self._slots, self._gaps_ms = clock, slots, gaps_ms
        self._pages: OrderedDict[bytes, None] = OrderedDict()
        self._changes: IndexChanges = {}
        self._reading: list[Job] = []
        self._decoding: list[tuple[int, int, Job]] = []  # by the step that ends each
        self._steps, self._is_stepping, self._order = 0, False, itertools.count()

    @property
    def decoding(self) -> int:
        return len(self._decoding)

    @property
    def unread_tokens(self) -> int:
        return sum(job.unread_tokens for job in self._reading)

    def cached_tokens(self, tokens: HashedTokens) -> int:
        return PAGE_TOKENS * sum(1 for _ in itertools.takewhile(self._pages.__contains__, tokens.page_hashes()))

    def keep(self, tokens: HashedTokens) -> None:
        for page in reversed(tokens.page_hashes()):  # so that a sequence leaves from its end
            if page not in self._pages:
                self._pages[page], self._changes[page] = None, "device"
            self._pages.move_to_end(page)
        while len(self._pages) > POOL_PAGES_PER_SLOT * self._slots:
            self._changes[self._pages.popitem(last=False)[0]] = None

    def take_changes(self) -> IndexChanges:
        changes, self._changes = self._changes, {}
        return changes

    def begin(self, job: Job) -> None:
        self._reading.append(job)
        if not self._is_stepping:
            self._step()

    def _step(self) -> None:
        room, read = round(STEP_TARGET_S / PREFILL_TOKEN_S), []
        step_s = DECODE_STEP_S * (1 + 0.5 * self.decoding / self._slots)
        for job in sorted(self._reading, key=lambda job: job.unread_tokens):
            job.unread_tokens -= (count := min(room, job.unread_tokens))
            room, step_s = room - count, step_s + count * PREFILL_TOKEN_S
            read += [job] * (not job.unread_tokens)
        self._is_stepping = True
        self._gaps_ms[round(step_s * 1000)] += self.decoding
        self._clock.after(step_s, lambda: self._finish_step(read))

    def _finish_step(self, read: list[Job]) -> None:
        self._steps += 1
        for job in read:
            self._reading.remove(job)
            self.keep(job.prompt)
            heapq.heappush(self._decoding, (self._steps + job.reply_tokens - 1, next(self._order), job))
            job.on_read()
        while self._decoding and self._decoding[0][0] <= self._steps:
            heapq.heappop(self._decoding)[2].on_end()
        self._is_stepping = False
        if self._reading or self._decoding:
            self._step()
