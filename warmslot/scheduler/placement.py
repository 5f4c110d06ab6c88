"""Which idle slot a prompt should go to. Any slot can adopt any cached prefix, so this decides what is displaced."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS
from warmslot.cache.hashes import FULL_PAGE, TOKEN_BYTES, shared_tokens
from warmslot.cache.messages import IndexChanges, Tier
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import ContextShift
from warmslot.scheduler.messages import QueuedRequest
from warmslot.scheduler.prefix_index import PageHashes, PrefixIndex

Reason = Literal["pinned", "prefix", "empty", "cheapest"]
Source = Literal["slot", "replica"] | Tier

LONG_CONVERSATION_TOKENS = 512
SHIFTED_WEIGHT = 1000
"""Shifted KV lives in its slot alone, whereas exact pages stay cached when their slot is taken."""
HALF_LIFE_RELEASES = 64
"""So that an abandoned conversation does not keep its slot for ever."""


@dataclass(frozen=True)
class Placement:
    request_id: int
    slot_id: int
    reason: Reason
    reused_tokens: int = 0  # a hint: the device answers with what it really finds, and the slot may add the disk's
    source: Source | None = None


@dataclass
class IdleSlot:
    """The sequence in an idle slot."""

    tenant: bytes = b""
    packed: bytes = b""
    names: PageHashes = field(default_factory=PageHashes)  # of the part that was a prompt
    is_shifted: bool = False
    released_at: int = 0  # counted in releases
    shift: ContextShift | None = None  # `packed` is unshifted, as the client knows it
    evicted_from_page: int | None = None

    @property
    def tokens(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    @property
    def cached_tokens(self) -> int:
        return self.tokens if self.evicted_from_page is None else self.evicted_from_page * PAGE_TOKENS

    def note_evictions(self, changes: IndexChanges) -> None:
        """Pages leave memory from the end. That the index lacks one would prove nothing: it may be too new."""
        pages = len(self.names) if self.evicted_from_page is None else self.evicted_from_page
        while pages and not self.is_shifted and changes.get(self.names[pages - 1], "unchanged") is None:
            self.evicted_from_page = pages = pages - 1

    def shared_tokens(self, queued: QueuedRequest) -> int:
        if self.tenant != queued.request.tenant:
            return 0
        pages = self.names.shared_pages(queued.names)
        start = pages * FULL_PAGE
        end = start + FULL_PAGE if pages < len(self.names) else len(self.packed)
        return pages * PAGE_TOKENS + shared_tokens(self.packed[start:end], queued.prompt[start:end])

    def cost_of_losing(self, kept_tokens: int, now: int) -> float:
        lost = max(0, self.cached_tokens - kept_tokens) * (SHIFTED_WEIGHT if self.is_shifted else 1)
        return lost * 0.5 ** ((now - self.released_at) / HALF_LIFE_RELEASES)


def choose_slot(
    queued: QueuedRequest, idle: Mapping[int, IdleSlot], min_similarity: float, now: int
) -> tuple[int, Reason]:
    """Ties go to the lowest id, or for the cheapest slot to the one that was released first."""
    prompt_tokens = len(queued.prompt) // TOKEN_BYTES
    shared = {slot_id: idle[slot_id].shared_tokens(queued) for slot_id in sorted(idle)}
    similar = [
        slot_id
        for slot_id, tokens in shared.items()
        if 0 < min_similarity < tokens / prompt_tokens and not _is_side_request(prompt_tokens, idle[slot_id])
    ]
    if similar:
        return max(similar, key=shared.__getitem__), "prefix"
    if empty := [slot_id for slot_id in shared if not idle[slot_id].packed]:
        return empty[0], "empty"
    costs = {slot_id: (held.cost_of_losing(shared[slot_id], now), held.released_at) for slot_id, held in idle.items()}
    return min(costs, key=costs.__getitem__), "cheapest"


def _is_side_request(prompt_tokens: int, held: IdleSlot) -> bool:
    """It may share a long conversation's system prompt, but is too short to be its next turn."""
    return held.tokens >= LONG_CONVERSATION_TOKENS and 2 * prompt_tokens < held.tokens


def plan_reuse(queued: QueuedRequest, held: IdleSlot, index: PrefixIndex) -> tuple[int, Source | None]:
    """The last token is always computed, since the first draw needs its logits."""
    if not queued.request.cache_prompt:
        return 0, None
    in_slot = min(held.shared_tokens(queued), held.cached_tokens)
    pages, tier = index.find(queued.names)
    tokens = min(max(in_slot, pages * PAGE_TOKENS), len(queued.prompt) // TOKEN_BYTES - 1)
    if queued.root is not None:
        # The index may not have heard yet of the checkpoint that every reply leaves near its end.
        at_end = held.tokens - TRAIL_STEP_TOKENS if in_slot == held.tokens else 0
        tokens = max(0, at_end, index.last_checkpoint(queued.root, queued.names, queued.prompt[: tokens * TOKEN_BYTES]))
    if queued.source_replica and queued.source_replica.tokens > tokens:
        return queued.source_replica.tokens, "replica"
    if not tokens:
        return 0, None
    return tokens, "slot" if in_slot >= tokens and tier != "ram" else tier
