"""Which replica a prompt should go to, and whether its KV should follow it there."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warmslot.cache.hashes import TOKEN_BYTES
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.scheduler.messages import QueuedRequest, Release, SourceReplica
from warmslot.scheduler.prefix_index import PageHashes, PrefixIndex

CROWDING = 0.5
"""The share by which a request is taken to last longer on a full replica than on an idle one."""

MOVE_OVERHEAD_S = 0.02
MIN_TIMED_TOKENS = 64
LEARNING_RATE = 0.1


class Link(NamedTuple):
    """What a move between two replicas takes."""

    token_s: float
    state_s: float = 0.0

    def move_s(self, tokens: int) -> float:
        return MOVE_OVERHEAD_S + self.state_s + tokens * self.token_s


class Route(NamedTuple):
    replica: int
    source_replica: SourceReplica | None = None
    wait_s: float = 0.0  # if not 0, that replica is full, and worth waiting for this long


@dataclass(eq=False)
class ReplicaView:
    """What the scheduler knows of one."""

    id: int
    index: PrefixIndex = field(default_factory=PrefixIndex)
    idle: set[int] = field(default_factory=set)
    busy: int = 0
    waiters: int = 0
    recent: Counter[bytes] = field(default_factory=Counter)  # pages of its slots' last prompts, ahead of the index
    reads_until_s: float = 0.0  # when it should be through the prompts that it has been given
    chosen_at: int = 0

    def pages_of(self, names: Sequence[bytes]) -> int:
        index, recent = self.index, self.recent
        return bisect_left(names, True, key=lambda name: name not in index and name not in recent)

    def backlog_s(self, now_s: float) -> float:
        return max(0.0, self.reads_until_s - now_s) if self.busy else 0.0


class Router:
    """Every cost is in seconds. It learns those of prefill and of a request from the requests that end."""

    def __init__(self, slots: int) -> None:
        self.link: Link | None = None
        self.token_s, self.request_s = 1e-3, 1.0
        self._slots = slots
        self._running: Counter[bytes] = Counter()  # pages of the prompts in all busy slots
        self._running_prompts: dict[int, PageHashes] = {}  # by slot id
        self._recent_prompts: dict[int, PageHashes] = {}
        self._choices = self._timed_prompts = 0

    def choose(self, queued: QueuedRequest, replicas: Sequence[ReplicaView], now_s: float) -> Route:
        """One of them has an idle slot."""
        names = list(queued.names) if queued.request.cache_prompt else []
        pages = {replica: replica.pages_of(names) for replica in replicas if replica.idle or replica.busy}
        most = max(pages.values())
        homes = [replica for replica, count in pages.items() if count == most]
        home = min(homes, key=lambda replica: (bool(most) and names[most - 1] not in replica.index, replica.busy))
        sharers = self._running[names[most - 1]] if most else 0
        is_coming = bool(sharers) and names[most - 1] not in home.index

        def missing_s(replica: ReplicaView) -> tuple[float, bool]:
            """What it takes to have as much there, and whether that is by moving it."""
            tokens = (most - pages[replica]) * PAGE_TOKENS
            if self.link and (move_s := self.link.move_s(tokens)) < tokens * self.token_s:
                return move_s, True
            return tokens * self.token_s, False

        def cost(replica: ReplicaView) -> tuple[float, int]:
            seconds, moves = missing_s(replica)
            wait_s = max(replica.backlog_s(now_s), home.backlog_s(now_s) if moves and is_coming else 0)
            crowding_s = CROWDING * self.request_s * replica.busy / self._slots
            return seconds / (1 + sharers) + wait_s + crowding_s, replica.chosen_at

        is_conversation = most and not sharers and 2 * most * PAGE_TOKENS >= len(queued.prompt) // TOKEN_BYTES
        free_homes = [replica for replica in homes if replica.idle] if is_conversation else []
        best = min(free_homes or (replica for replica in pages if replica.idle), key=cost)
        leaving_s, moves = missing_s(best)
        if is_conversation and not queued.has_waited and self.request_s * (1 + home.waiters) / self._slots < leaving_s:
            return Route(home.id, wait_s=leaving_s)
        return Route(best.id, SourceReplica(home.id, most * PAGE_TOKENS, is_coming) if moves else None)

    def note_start(self, replica: ReplicaView, slot_id: int, queued: QueuedRequest, now_s: float) -> None:
        names = list(queued.names)
        known_tokens = queued.source_replica.tokens if queued.source_replica else replica.pages_of(names) * PAGE_TOKENS
        new_tokens = len(queued.prompt) // TOKEN_BYTES - known_tokens * queued.request.cache_prompt
        replica.reads_until_s = now_s + replica.backlog_s(now_s) + new_tokens * self.token_s
        replica.chosen_at = self._choices = self._choices + 1
        self.forget(replica, slot_id)
        self._running.update(names)
        self._running_prompts[slot_id] = queued.names
        if not queued.source_replica:  # or the next such request would compute what this one is still fetching
            self._remember(replica, slot_id, queued.names)

    def note_end(self, replica: ReplicaView, slot_id: int) -> None:
        if names := self._running_prompts.pop(slot_id, None):
            _count_down(self._running, names)
            self._remember(replica, slot_id, names)

    def forget(self, replica: ReplicaView, slot_id: int) -> None:
        _count_down(self._running, self._running_prompts.pop(slot_id, PageHashes()))
        _count_down(replica.recent, self._recent_prompts.pop(slot_id, PageHashes()))

    def learn(self, release: Release) -> None:
        if release.total_s:
            self.request_s += LEARNING_RATE * (release.total_s - self.request_s)
        if release.computed_tokens >= MIN_TIMED_TOKENS:
            self._timed_prompts += 1
            rate = max(LEARNING_RATE, 1 / self._timed_prompts)
            self.token_s += rate * (release.prompt_s / release.computed_tokens - self.token_s)

    def _remember(self, replica: ReplicaView, slot_id: int, names: PageHashes) -> None:
        if slot_id not in self._recent_prompts:
            self._recent_prompts[slot_id] = names
            replica.recent.update(names)


def _count_down(counts: Counter[bytes], names: PageHashes) -> None:
    for name in names:
        if (count := counts[name]) > 1:
            counts[name] = count - 1
        else:
            counts.pop(name)
