"""Has the guides' work done on other threads, since none of it can be interrupted and a step must not wait for long."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue

from warmslot.machine import usable_cores
from warmslot.requests import EngineRequest
from warmslot.structured.grammar_state import GrammarState
from warmslot.structured.matcher import STACK_BYTES, GrammarTokenizer
from warmslot.structured.vocabulary import Vocabulary

PATIENCE_S = 0.01
"""A step waits for the quick grammar states for at most this long."""

SHARE_S = 0.0007
"""The work that is worth another thread. With less, they would spend their time on passing the GIL."""


class GrammarManager:
    """`wake` is called from another thread when a grammar state that no step waits for has done its work.

    A ThreadPoolExecutor's futures would cost more than most masks do.
    """

    def __init__(self, vocabulary: Vocabulary, sequences: int, wake: Callable[[], None]) -> None:
        self._tokenizer = GrammarTokenizer(vocabulary)
        self._has_seen_grammar = False
        self._wake = wake
        self._cores = usable_cores()
        self._max_threads = 2 * sequences  # a cancelled request's work runs to its end
        self._threads: list[threading.Thread] = []
        self._orders: SimpleQueue[deque[GrammarState] | None] = SimpleQueue()  # several threads may share one deque
        self._order_ends: SimpleQueue[None] = SimpleQueue()
        self._open_orders = 0
        self._at_work: set[GrammarState] = set()
        self._done: deque[GrammarState] = deque()
        self._is_waiting = False

    def grammar_state_for(self, request: EngineRequest, *, is_alone: bool) -> GrammarState | None:
        """What makes masks quick is built only on a server that sees grammars, and when it pauses no stream."""
        self._has_seen_grammar |= bool(request.grammar)
        if self._has_seen_grammar and is_alone:
            self._tokenizer.speed_up()
        return GrammarState(request, self._tokenizer) if request.is_guided else None

    def compute_masks(self, grammars: Iterable[GrammarState]) -> None:
        """Starts the work of those that are busy, and waits a little. Only here does a guide stop being busy."""
        quick = []
        for grammar_state in grammars:
            if grammar_state.is_busy and grammar_state not in self._at_work:
                self._at_work.add(grammar_state)
                if grammar_state.is_quick:
                    quick.append(grammar_state)
                else:
                    self._order(deque([grammar_state]))
        if quick:
            self._await(quick)
        self._collect()

    def close(self) -> None:
        for _ in self._threads:
            self._orders.put(None)
        for thread in self._threads:
            thread.join()

    def _await(self, grammars: list[GrammarState]) -> None:
        queue, deadline = deque(grammars), time.monotonic() + PATIENCE_S
        shares = math.ceil(sum(grammar_state.last_work_s for grammar_state in grammars) / SHARE_S)
        self._is_waiting = True
        for _ in range(max(1, min(shares, len(grammars), self._cores))):
            self._order(queue)
        try:
            while not self._at_work.isdisjoint(grammars):
                self._order_ends.get(timeout=max(0.0, deadline - time.monotonic()))
                self._open_orders -= 1
                self._collect()
        except Empty:
            for _ in range(len(queue)):  # they may be behind one that is stuck
                self._order(queue)
        self._is_waiting = False

    def _order(self, queue: deque[GrammarState]) -> None:
        self._open_orders += 1
        if len(self._threads) < min(self._open_orders, self._max_threads):
            usual_bytes = threading.stack_size(STACK_BYTES)
            self._threads.append(thread := threading.Thread(target=self._serve, name="warmslot-grammars", daemon=True))
            thread.start()
            threading.stack_size(usual_bytes)
        self._orders.put(queue)

    def _collect(self) -> None:
        while not self._order_ends.empty():
            self._order_ends.get()
            self._open_orders -= 1
        while self._done:
            self._at_work.remove(grammar_state := self._done.popleft())
            grammar_state.is_busy = False

    def _serve(self) -> None:
        for queue in iter(self._orders.get, None):
            try:
                while True:
                    (grammar_state := queue.popleft()).work()
                    self._done.append(grammar_state)
                    if not self._is_waiting:
                        self._wake()
            except IndexError:
                self._order_ends.put(None)
