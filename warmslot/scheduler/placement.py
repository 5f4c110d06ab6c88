"""Chooses an idle slot and plans a prompt's reuse. Any slot can adopt any prefix, so the choice is what to displace."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS
from warmslot.cache.hashes import HashedTokens
from warmslot.cache.messages import IndexChanges
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.scheduler.messages import QueuedRequest
from warmslot.scheduler.plan import MIN_RESTORED_TOKENS, FromDisk, FromReplica, RegionPlan, ReusePlan
from warmslot.scheduler.prefix_index import PrefixIndex

Reason = Literal["pinned", "prefix", "empty", "cheapest"]

LONG_CONVERSATION_TOKENS = 512
SHIFTED_WEIGHT = 1000
"""Shifted KV lives in its slot alone, whereas exact pages stay cached when their slot is taken."""
HALF_LIFE_RELEASES = 64
"""The cost of losing a sequence halves this often, so that an abandoned conversation does not keep its slot."""


class Placement(NamedTuple):
    request_id: int
    slot_id: int
    reason: Reason
    plan: ReusePlan = ReusePlan()


@dataclass
class IdleSlot:
    """What the scheduler knows of the sequence in an idle slot."""

    tokens: HashedTokens = field(default_factory=HashedTokens)  # as the client knows them, without context shifts
    is_shifted: bool = False
    released_at: int = 0  # counted in releases
    evicted_from_page: int | None = None

    @property
    def cached_tokens(self) -> int:
        return len(self.tokens) if self.evicted_from_page is None else self.evicted_from_page * PAGE_TOKENS

    def note_evictions(self, changes: IndexChanges) -> None:
        """Follows pages as they leave memory from the end. That the index lacks one proves nothing: it may be new."""
        pages = self.cached_tokens // PAGE_TOKENS
        while pages and not self.is_shifted and changes.get(self.tokens.page_hash(pages - 1), "unchanged") is None:
            self.evicted_from_page = pages = pages - 1

    def cost_of_losing(self, kept_tokens: int, now: int) -> float:
        lost = max(0, self.cached_tokens - kept_tokens) * (SHIFTED_WEIGHT if self.is_shifted else 1)
        return lost * 0.5 ** ((now - self.released_at) / HALF_LIFE_RELEASES)


def choose_slot(
    prompt: HashedTokens, idle: Mapping[int, IdleSlot], min_similarity: float, now: int
) -> tuple[int, Reason]:
    """Ties go to the lowest id, or for the cheapest slot to the one that was released first."""
    shared = {slot_id: idle[slot_id].tokens.shared_tokens(prompt) for slot_id in sorted(idle)}
    similar = [
        slot_id
        for slot_id, tokens in shared.items()
        if 0 < min_similarity < tokens / len(prompt) and not _is_side_request(prompt, idle[slot_id].tokens)
    ]
    if similar:
        return max(similar, key=shared.__getitem__), "prefix"
    if empty := [slot_id for slot_id in shared if not idle[slot_id].tokens]:
        return empty[0], "empty"
    costs = {slot_id: (held.cost_of_losing(shared[slot_id], now), held.released_at) for slot_id, held in idle.items()}
    return min(costs, key=costs.__getitem__), "cheapest"


def _is_side_request(prompt: HashedTokens, held: HashedTokens) -> bool:
    """A side request may share a long conversation's system prompt, but is too short to be its next turn."""
    return len(held) >= LONG_CONVERSATION_TOKENS and 2 * len(prompt) < len(held)


def plan_reuse(
    queued: QueuedRequest, held: IdleSlot, index: PrefixIndex, source: FromReplica | None, has_disk_tier: bool
) -> ReusePlan:
    prompt, region = queued.prompt, RegionPlan.of(queued.request, queued.prompt, held.tokens)
    if not queued.request.cache_prompt:
        return ReusePlan(region)
    in_slot = min(region.kept_tokens, held.cached_tokens)
    pages, tier = index.find(prompt)
    tokens = min(max(in_slot, pages * PAGE_TOKENS), len(prompt) - 1)  # the first draw needs the last token's logits
    if queued.has_state:
        # The index may not have heard yet of the checkpoint that every reply leaves near its end.
        at_end = in_slot - TRAIL_STEP_TOKENS if in_slot == len(held.tokens) else 0
        tokens = max(0, at_end, index.last_checkpoint(prompt.first(tokens)))
    if source and source.tokens > tokens:
        return ReusePlan(region, tokens, tier, source)
    # Before a restore the device counts only exact tokens, so shifted KV cannot spare a request the look at the disk.
    needs_disk = has_disk_tier and (held.is_shifted or len(prompt) - tokens >= MIN_RESTORED_TOKENS)
    return ReusePlan(region, tokens, tier, FromDisk() if needs_disk else None)
