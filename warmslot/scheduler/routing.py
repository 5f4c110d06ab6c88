"""Which replica a prompt should go to, and whether its KV should follow it there."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.scheduler.messages import QueuedRequest, Release
from warmslot.scheduler.plan import FromReplica
from warmslot.scheduler.prefix_index import PrefixIndex

CROWDING = 0.5
"""The share by which a request is taken to last longer on a full replica than on an idle one."""

TRANSFER_OVERHEAD_S = 0.02
MIN_TIMED_TOKENS = 64
LEARNING_RATE = 0.1


class Link(NamedTuple):
    """How long KV takes to go from one replica to another."""

    token_s: float
    state_s: float = 0.0

    def transfer_s(self, tokens: int) -> float:
        return TRANSFER_OVERHEAD_S + self.state_s + tokens * self.token_s


class Route(NamedTuple):
    replica: int
    source: FromReplica | None = None
    wait_s: float = 0.0  # if not 0, that replica is full, and worth waiting for this long


@dataclass(eq=False)
class ReplicaView:
    """What the scheduler knows of a replica."""

    id: int
    index: PrefixIndex = field(default_factory=PrefixIndex)
    idle: set[int] = field(default_factory=set)
    busy: int = 0
    waiters: int = 0
    recent: Counter[bytes] = field(default_factory=Counter)  # page hashes of its slots' last prompts
    reads_until_s: float = 0.0  # when it should be through the prompts that it has been given
    chosen_at: int = 0

    def pages_of(self, hashes: Sequence[bytes]) -> int:
        index, recent = self.index, self.recent
        return bisect_left(hashes, True, key=lambda page: page not in index and page not in recent)

    def backlog_s(self, now_s: float) -> float:
        return max(0.0, self.reads_until_s - now_s) if self.busy else 0.0


class Router:
    """Every cost is in seconds. It learns those of prefill and of a request from the requests that end."""

    def __init__(self, slots: int) -> None:
        self.link: Link | None = None
        self.token_s, self.request_s = 1e-3, 1.0
        self._slots = slots
        self._running: Counter[bytes] = Counter()  # page hashes of the prompts in all busy slots
        self._running_prompts: dict[int, list[bytes]] = {}  # by slot id
        self._recent_prompts: dict[int, list[bytes]] = {}
        self._choices = self._timed_prompts = 0

    def choose(self, queued: QueuedRequest, replicas: Sequence[ReplicaView], now_s: float) -> Route:
        """Picks the lowest expected TTFT: queued prefill + load + prefix transfer. A slot must be idle."""
        hashes = queued.prompt.page_hashes() if queued.request.cache_prompt else []
        pages = {replica: replica.pages_of(hashes) for replica in replicas if replica.idle or replica.busy}
        most = max(pages.values())
        homes = [replica for replica, count in pages.items() if count == most]
        home = min(homes, key=lambda replica: (bool(most) and hashes[most - 1] not in replica.index, replica.busy))
        sharers = self._running[hashes[most - 1]] if most else 0
        is_coming = bool(sharers) and hashes[most - 1] not in home.index

        def missing_s(replica: ReplicaView) -> tuple[float, bool]:
            """Returns how long it takes to have the longest prefix there, and whether that is by a transfer."""
            tokens = (most - pages[replica]) * PAGE_TOKENS
            if self.link and (transfer_s := self.link.transfer_s(tokens)) < tokens * self.token_s:
                return transfer_s, True
            return tokens * self.token_s, False

        def cost(replica: ReplicaView) -> tuple[float, int]:
            seconds, transfers = missing_s(replica)
            wait_s = max(replica.backlog_s(now_s), home.backlog_s(now_s) if transfers and is_coming else 0)
            crowding_s = CROWDING * self.request_s * replica.busy / self._slots
            return seconds / (1 + sharers) + wait_s + crowding_s, replica.chosen_at

        is_conversation = most and not sharers and 2 * most * PAGE_TOKENS >= len(queued.prompt)
        free_homes = [replica for replica in homes if replica.idle] if is_conversation else []
        best = min(free_homes or (replica for replica in pages if replica.idle), key=cost)
        leaving_s, transfers = missing_s(best)
        if is_conversation and not queued.has_waited and self.request_s * (1 + home.waiters) / self._slots < leaving_s:
            return Route(home.id, wait_s=leaving_s)
        return Route(best.id, FromReplica(home.id, most * PAGE_TOKENS, is_coming) if transfers else None)

    def note_start(self, replica: ReplicaView, slot_id: int, queued: QueuedRequest, now_s: float) -> None:
        hashes = queued.prompt.page_hashes()
        source = restore if isinstance(restore := queued.plan.restore, FromReplica) else None
        known_tokens = source.tokens if source else replica.pages_of(hashes) * PAGE_TOKENS
        new_tokens = len(queued.prompt) - known_tokens * queued.request.cache_prompt
        replica.reads_until_s = now_s + replica.backlog_s(now_s) + new_tokens * self.token_s
        replica.chosen_at = self._choices = self._choices + 1
        self.forget(replica, slot_id)
        self._running.update(hashes)
        self._running_prompts[slot_id] = hashes
        if not source:  # or the next such request would compute what this one is still fetching
            self._remember(replica, slot_id, hashes)

    def note_end(self, replica: ReplicaView, slot_id: int) -> None:
        if hashes := self._running_prompts.pop(slot_id, None):
            _count_down(self._running, hashes)
            self._remember(replica, slot_id, hashes)

    def forget(self, replica: ReplicaView, slot_id: int) -> None:
        _count_down(self._running, self._running_prompts.pop(slot_id, []))
        _count_down(replica.recent, self._recent_prompts.pop(slot_id, []))

    def learn(self, release: Release) -> None:
        if release.total_s:
            self.request_s += LEARNING_RATE * (release.total_s - self.request_s)
        if release.computed_tokens >= MIN_TIMED_TOKENS:
            self._timed_prompts += 1
            rate = max(LEARNING_RATE, 1 / self._timed_prompts)
            self.token_s += rate * (release.prompt_s / release.computed_tokens - self.token_s)

    def _remember(self, replica: ReplicaView, slot_id: int, hashes: list[bytes]) -> None:
        if slot_id not in self._recent_prompts:
            self._recent_prompts[slot_id] = hashes
            replica.recent.update(hashes)


def _count_down(counts: Counter[bytes], hashes: list[bytes]) -> None:
    for page in hashes:
        if (count := counts[page]) > 1:
            counts[page] = count - 1
        else:
            counts.pop(page)
