"""Which idle slot a prompt should go to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from warmslot.cache.prefix import common_prefix_length

Reason = Literal["pinned", "prefix", "empty", "evicted"]


@dataclass(frozen=True)
class Placement:
    job_id: int
    slot_id: int
    reused_tokens: int  # a hint: the device may have given some of them up
    reason: Reason


def choose_slot(prompt: Sequence[int], idle: Mapping[int, Sequence[int]], min_similarity: float) -> tuple[int, Reason]:
    """`idle` holds the cached tokens of each idle slot, least recently used first. Ties go to the lowest id."""
    if min_similarity:
        shared = {slot_id: common_prefix_length(idle[slot_id], prompt) for slot_id in sorted(idle)}
        best = max(shared, key=shared.__getitem__)
        if shared[best] / len(prompt) > min_similarity:
            return best, "prefix"
    if empty := [slot_id for slot_id, tokens in idle.items() if not tokens]:
        return min(empty), "empty"
    return next(iter(idle)), "evicted"


def reusable_tokens(prompt: Sequence[int], cached: Sequence[int]) -> int:
    """The last token is always computed, since the first draw needs its logits."""
    return min(common_prefix_length(cached, prompt), len(prompt) - 1)
