"""Has the guides' work done on other threads, since none of it can be interrupted and a step must not wait for long."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

from warmslot.engine.guidance import Guide
from warmslot.grammars.matching import STACK_BYTES, Lexicon
from warmslot.grammars.vocabulary import Vocabulary

QUICK_S = 0.002
"""A step waits only for the guides whose last mask took less CPU time than this."""

PATIENCE_S = 0.01
RECRUIT_AFTER_S = 0.001
"""One thread does all the quick work, which saves waking the others. Each time this passes, another joins in."""


class Guides:
    """`wake` is called from another thread when a guide that no step waits for has done its work."""

    def __init__(self, vocabulary: Vocabulary, sequences: int, wake: Callable[[], None]) -> None:
        self.lexicon = Lexicon(vocabulary)
        self._wake = wake
        threading.stack_size(STACK_BYTES)
        self._threads = ThreadPoolExecutor(2 * sequences, "warmslot-grammars")  # a cancelled job's work runs to its end
        self._at_work: set[Guide] = set()
        self._done: SimpleQueue[Guide] = SimpleQueue()
        self._is_waiting = False

    def settle(self, guides: Iterable[Guide]) -> None:
        """Starts the work of those that are busy, and waits a little. Only here does a guide stop being busy."""
        fresh = [guide for guide in guides if guide.is_busy and guide not in self._at_work]
        self._at_work.update(fresh)
        awaited = [guide for guide in fresh if guide.last_work_s < QUICK_S]
        for guide in fresh:
            if guide not in awaited:
                self._threads.submit(self._work, deque([guide]))
        if awaited:
            self._await(awaited)
        while not self._done.empty():
            self._release(self._done.get())

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _await(self, guides: list[Guide]) -> None:
        queue, now = deque(guides), time.monotonic()
        recruit_at, deadline = now, now + PATIENCE_S
        self._is_waiting = True
        while not self._at_work.isdisjoint(guides) and now < deadline:
            if now >= recruit_at:
                recruit_at = now + RECRUIT_AFTER_S
                if queue:
                    self._threads.submit(self._work, queue)
            with suppress(Empty):
                self._release(self._done.get(timeout=recruit_at - now))
            now = time.monotonic()
        self._is_waiting = False

    def _release(self, guide: Guide) -> None:
        self._at_work.remove(guide)
        guide.is_busy = False

    def _work(self, queue: deque[Guide]) -> None:
        with suppress(IndexError):
            while guide := queue.popleft():
                guide.work()
                self._done.put(guide)
                if not self._is_waiting:
                    self._wake()
