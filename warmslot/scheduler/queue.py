"""The work that waits for a slot."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from warmslot.scheduler.messages import QueuedRequest, QueueFullError, Work

Pin = int | None  # the slot that work must run in, if any


@dataclass(eq=False)
class _Submission:
    """The work of one API submission that has the same pin."""

    pin: Pin
    turn: int
    tokens: int
    work: OrderedDict[int, Work]


class Queue:
    """Submissions take turns in the order of their arrival, pinned or not. One with more work then goes to the back."""

    max_requests = 8192
    max_tokens = 1 << 24

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._lines: defaultdict[Pin, OrderedDict[_Submission, None]] = defaultdict(OrderedDict)
        self._submissions: dict[int, _Submission] = {}  # by request id
        self._turns = itertools.count()
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._submissions)

    def add(self, submission: Sequence[Work]) -> None:
        """An empty queue takes any number of tokens, or a large submission would be told to retry for ever."""
        _require_room("jobs", len(self), len(submission), self.max_requests)
        if self._submissions:
            _require_room("prompt tokens", self.tokens, _distinct_tokens(submission), self.max_tokens)
        by_pin = defaultdict(list)
        for work in submission:
            by_pin[self._pin(work)].append(work)
        for part in by_pin.values():
            self._enter(part, next(self._turns))

    def put_back(self, work: Work) -> None:
        submission = self._enter([work], turn=-next(self._turns) - 1)
        self._lines[submission.pin].move_to_end(submission, last=False)

    def remove(self, request_id: int) -> None:
        if submission := self._submissions.pop(request_id, None):
            del submission.work[request_id]
            if not submission.work:
                del self._lines[submission.pin][submission]
                self.tokens -= submission.tokens
                if not self._lines[submission.pin]:
                    del self._lines[submission.pin]

    def is_waiting_for(self, slot_id: int) -> bool:
        return slot_id in self._lines

    def take(self, idle_slots: Container[int]) -> tuple[Work, Pin] | None:
        """Removes and returns the next work that one of these slots can do."""
        heads = [next(iter(line)) for pin, line in self._lines.items() if pin is None or pin in idle_slots]
        if not heads:
            return None
        submission = min(heads, key=lambda head: head.turn)
        submission.turn = next(self._turns)
        self._lines[submission.pin].move_to_end(submission)
        work = next(iter(submission.work.values()))
        self.remove(work.id)
        return work, submission.pin

    def _enter(self, part: Sequence[Work], turn: int) -> _Submission:
        submission = _Submission(self._pin(part[0]), turn, _distinct_tokens(part), OrderedDict((w.id, w) for w in part))
        self._lines[submission.pin][submission] = None
        self._submissions.update(dict.fromkeys(submission.work, submission))
        self.tokens += submission.tokens
        return submission

    def _pin(self, work: Work) -> Pin:
        return None if work.slot_id is None else work.slot_id % self.slots


def _distinct_tokens(submission: Sequence[Work]) -> int:
    prompts = {id(work.prompt): work.prompt for work in submission if isinstance(work, QueuedRequest)}
    return sum(map(len, prompts.values()))


def _require_room(unit: str, waiting: int, added: int, limit: int) -> None:
    if waiting + added > limit:
        raise QueueFullError(
            f"the queue is full: {waiting} {unit} wait, the request adds {added}, and the limit is {limit}"
        )
