"""Computes token masks on other threads, since that cannot be interrupted and a step must not wait for long."""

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

WORK_PER_THREAD_S = 0.0007
"""The work that justifies another thread. With less each, the threads would spend their time passing the GIL."""


class GrammarManager:
    """Creates each request's `GrammarState`, and runs its work on a pool of threads.

    The pool is its own because a ThreadPoolExecutor's futures would cost more than most masks do. A pool thread calls
    `wake` when it finishes work that no step is waiting for.
    """

    def __init__(self, vocabulary: Vocabulary, sequences: int, wake: Callable[[], None]) -> None:
        self._tokenizer = GrammarTokenizer(vocabulary)
        self._has_seen_grammar = False
        self._wake = wake
        self._cores = usable_cores()
        self._max_threads = 2 * sequences  # a cancelled request's work runs to its end
        self._threads: list[threading.Thread] = []
        self._tasks: SimpleQueue[deque[GrammarState] | None] = SimpleQueue()  # several threads may share one deque
        self._task_ends: SimpleQueue[None] = SimpleQueue()
        self._open_tasks = 0
        self._at_work: set[GrammarState] = set()
        self._done: deque[GrammarState] = deque()
        self._is_waiting = False

    def grammar_state_for(self, request: EngineRequest, *, is_alone: bool) -> GrammarState | None:
        """Returns the request's state, or None if it has neither a grammar nor a reasoning budget.

        Slicing the vocabulary makes masks faster, but holds the GIL and takes memory. So it waits until the server has
        seen a grammar and a request `is_alone`, when it stalls no stream.
        """
        self._has_seen_grammar |= bool(request.grammar)
        if self._has_seen_grammar and is_alone:
            self._tokenizer.speed_up()
        return GrammarState(request, self._tokenizer) if request.is_guided else None

    def compute_masks(self, states: Iterable[GrammarState]) -> None:
        """Starts the work of the busy states, and briefly waits for the quick ones. Only this clears `is_busy`."""
        quick = []
        for state in states:
            if state.is_busy and state not in self._at_work:
                self._at_work.add(state)
                if state.is_quick:
                    quick.append(state)
                else:
                    self._submit(deque([state]))
        if quick:
            self._await(quick)
        self._collect()

    def close(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _await(self, states: list[GrammarState]) -> None:
        queue, deadline = deque(states), time.monotonic() + PATIENCE_S
        threads = math.ceil(sum(state.last_work_s for state in states) / WORK_PER_THREAD_S)
        self._is_waiting = True
        for _ in range(max(1, min(threads, len(states), self._cores))):
            self._submit(queue)
        try:
            while not self._at_work.isdisjoint(states):
                self._task_ends.get(timeout=max(0.0, deadline - time.monotonic()))
                self._open_tasks -= 1
                self._collect()
        except Empty:
            for _ in range(len(queue)):  # the remaining states may be queued behind one that is stuck
                self._submit(queue)
        self._is_waiting = False

    def _submit(self, queue: deque[GrammarState]) -> None:
        self._open_tasks += 1
        if len(self._threads) < min(self._open_tasks, self._max_threads):
            usual_bytes = threading.stack_size(STACK_BYTES)
            self._threads.append(thread := threading.Thread(target=self._serve, name="warmslot-grammars", daemon=True))
            thread.start()
            threading.stack_size(usual_bytes)
        self._tasks.put(queue)

    def _collect(self) -> None:
        while not self._task_ends.empty():
            self._task_ends.get()
            self._open_tasks -= 1
        while self._done:
            self._at_work.remove(state := self._done.popleft())
            state.is_busy = False

    def _serve(self) -> None:
        for queue in iter(self._tasks.get, None):
            try:
                while True:
                    (state := queue.popleft()).work()
                    self._done.append(state)
                    if not self._is_waiting:
                        self._wake()
            except IndexError:
                self._task_ends.put(None)
