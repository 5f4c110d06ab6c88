"""The work that waits for a slot."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from warmslot.cache.hashes import TOKEN_BYTES
from warmslot.scheduler.messages import QueuedRequest, Work
from warmslot.scheduler.status import QueueFullError

MAX_QUEUED_REQUESTS = 8192
MAX_QUEUED_TOKENS = 1 << 24

Pin = int | None


@dataclass(eq=False)
class _Request:
    pin: Pin
    turn: int
    tokens: int
    work: OrderedDict[int, Work]


class Queue:
    """Requests take turns in the order of their arrival, pinned or not. One with more jobs then goes to the back."""

    def __init__(
        self, slots: int, max_requests: int = MAX_QUEUED_REQUESTS, max_tokens: int = MAX_QUEUED_TOKENS
    ) -> None:
        self.slots = slots
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._lines: defaultdict[Pin, OrderedDict[_Request, None]] = defaultdict(OrderedDict)
        self._requests: dict[int, _Request] = {}  # by request id
        self._turns = itertools.count()
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Sequence[Work]) -> None:
        """An empty queue takes any number of tokens, or such a request would be told to retry for ever."""
        _require_room("jobs", len(self), len(request), self._max_requests)
        if self._requests:
            _require_room("prompt tokens", self.tokens, _distinct_tokens(request), self._max_tokens)
        by_pin = defaultdict(list)
        for work in request:
            by_pin[self._pin(work)].append(work)
        for part in by_pin.values():
            self._enter(part, next(self._turns))

    def put_back(self, work: Work) -> None:
        request = self._enter([work], turn=-next(self._turns) - 1)
        self._lines[request.pin].move_to_end(request, last=False)

    def remove(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            del request.work[request_id]
            if not request.work:
                del self._lines[request.pin][request]
                self.tokens -= request.tokens
                if not self._lines[request.pin]:
                    del self._lines[request.pin]

    def is_waiting_for(self, slot_id: int) -> bool:
        return slot_id in self._lines

    def take(self, idle_slots: Container[int]) -> tuple[Work, Pin] | None:
        """The next work that one of these slots can do."""
        heads = [next(iter(line)) for pin, line in self._lines.items() if pin is None or pin in idle_slots]
        if not heads:
            return None
        request = min(heads, key=lambda head: head.turn)
        request.turn = next(self._turns)
        self._lines[request.pin].move_to_end(request)
        work = next(iter(request.work.values()))
        self.remove(work.id)
        return work, request.pin

    def _enter(self, part: Sequence[Work], turn: int) -> _Request:
        request = _Request(self._pin(part[0]), turn, _distinct_tokens(part), OrderedDict((w.id, w) for w in part))
        self._lines[request.pin][request] = None
        self._requests.update(dict.fromkeys(request.work, request))
        self.tokens += request.tokens
        return request

    def _pin(self, work: Work) -> Pin:
        return None if work.slot_id is None else work.slot_id % self.slots


def _distinct_tokens(request: Sequence[Work]) -> int:
    prompts = {id(work.prompt): work.prompt for work in request if isinstance(work, QueuedRequest)}
    return sum(map(len, prompts.values())) // TOKEN_BYTES


def _require_room(unit: str, waiting: int, added: int, limit: int) -> None:
    if waiting + added > limit:
        raise QueueFullError(
            f"the queue is full: {waiting} {unit} wait, the request adds {added}, and the limit is {limit}"
        )
