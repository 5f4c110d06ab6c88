"""Why a prompt's reuse stopped where it did. The cache cannot say, as it forgets what it evicts."""

import hashlib
from bisect import bisect_left
from collections import OrderedDict
from datetime import date
from typing import Literal, NamedTuple

from warmslot.cache.hashes import TOKEN_BYTES, common_prefix_length
from warmslot.requests import EngineOutput, EngineRequest

MAX_BYTES = 32 << 20
MAX_SEQUENCES = 4096
_TENANT_BYTES = 32
_TRIED_DAYS = 2

Reason = Literal[
    "none",
    "new",
    "differs",
    "date_changed",
    "evicted",
    "no_checkpoint",
    "no_scores",
    "other_replica",
    "cancelled",
    "shifted",
    "disabled",
]


class Outcome(NamedTuple):
    """What became of a sequence whose request has ended."""

    replica: int
    kept_tokens: int  # the tokens that it left in the cache
    beyond: Reason = "evicted"  # why it left no more
    device: int = 0  # how many devices the replica had lost by then
    prompt_tokens: int = 0
    day: date | None = None  # the date that a chat template has written into its prompt


class ClosestSequence(NamedTuple):
    """The earlier sequence that starts most like a prompt."""

    shared_tokens: int = 0
    packed: bytes | memoryview = b""
    outcome: Outcome = Outcome(0, 0)


class Miss(NamedTuple):
    reason: Reason
    token: int  # the prompt's first token that the reason applies to
    parting: int | None = None  # where the prompt leaves the earlier sequence, whatever the reason


class RecentSequences:
    """The latest prompts with their replies. They are sorted, tenant first, so the most alike is a neighbour."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._sorted: list[bytes] = []
        self._outcomes: OrderedDict[bytes, Outcome] = OrderedDict()  # oldest first
        self._room_bytes = max_bytes

    def closest(self, tenant: bytes, packed: bytes) -> ClosestSequence:
        key = _key(tenant, packed)
        index = bisect_left(self._sorted, key)
        neighbours = self._sorted[max(0, index - 1) : index + 1]
        shared_bytes, best = max(((common_prefix_length(key, each), each) for each in neighbours), default=(0, b""))
        if shared_bytes < _TENANT_BYTES + TOKEN_BYTES:
            return ClosestSequence()
        return ClosestSequence(
            (shared_bytes - _TENANT_BYTES) // TOKEN_BYTES, memoryview(best)[_TENANT_BYTES:], self._outcomes[best]
        )

    def days_to_try(self, earlier: ClosestSequence, today: date) -> list[date]:
        """Lists the other days on which a prompt might have found more than `earlier`, the latest first."""
        if earlier.outcome.day == today and earlier.shared_tokens >= earlier.outcome.prompt_tokens:
            return []  # it continues a chat of today
        days = {outcome.day for outcome in self._outcomes.values() if outcome.day and outcome.day != today}
        return sorted(days, reverse=True)[:_TRIED_DAYS]

    def add(self, tenant: bytes, packed: bytes, outcome: Outcome) -> None:
        """Records a sequence, which stands for all its prefixes."""
        key = _key(tenant, packed)
        index = bisect_left(self._sorted, key)
        if index < len(self._sorted) and (longer := self._sorted[index]).startswith(key):
            key, old = longer, self._remove(longer)
            outcome = old if old.kept_tokens > outcome.kept_tokens else outcome
        elif index and key.startswith(shorter := self._sorted[index - 1]):
            index -= 1
            outcome = outcome._replace(kept_tokens=max(outcome.kept_tokens, self._remove(shorter).kept_tokens))
        self._sorted.insert(index, key)
        self._outcomes[key] = outcome
        self._room_bytes -= len(key)
        while self._room_bytes < 0 or len(self._outcomes) > MAX_SEQUENCES:
            self._remove(next(iter(self._outcomes)))

    def _remove(self, key: bytes) -> Outcome:
        del self._sorted[bisect_left(self._sorted, key)]
        self._room_bytes += len(key)
        return self._outcomes.pop(key)


def find_miss(
    request: EngineRequest, read: EngineOutput, earlier: ClosestSequence, is_elsewhere: bool, slack_tokens: int
) -> Miss:
    """`read` is an output from after the prompt. `is_elsewhere` says that `earlier` ran on another, living device.

    A model with state resumes up to `slack_tokens` early as a matter of course.
    """
    cached, last = read.cached_tokens, len(request.prompt) - 1
    shared = min(earlier.shared_tokens, last)
    if not request.cache_prompt:
        return Miss("disabled", 0)
    if is_scored := request.prompt_logprobs is not None:  # the last shared token is computed for the next one's score
        cached += cached + 1 == shared
    has_parted = shared < min(last, len(earlier.packed) // TOKEN_BYTES) and (cached <= shared or read.is_approximate)
    parting, outcome = shared if has_parted else None, earlier.outcome
    if read.recompute_reason:
        return Miss("no_checkpoint", cached, parting)
    if cached + slack_tokens < shared:
        lost: Reason = "no_scores" if is_scored else "other_replica" if is_elsewhere else "evicted"
        return Miss(outcome.beyond if cached + slack_tokens >= outcome.kept_tokens else lost, cached, parting)
    if cached < shared == last:
        return Miss("no_checkpoint", cached)
    if has_parted:
        return Miss("differs", shared, parting)
    return Miss("none", last) if cached == last > 0 else Miss("new", max(cached, shared))


def _key(tenant: bytes, packed: bytes) -> bytes:
    return hashlib.sha256(tenant).digest() + packed
