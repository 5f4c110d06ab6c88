"""The reuse plan, which the scheduler makes for a request and the request's slot carries out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from warmslot.cache.hashes import HashedTokens
from warmslot.cache.messages import Tier
from warmslot.requests import EngineRequest

MIN_RESTORED_TOKENS = 32
"""Fewer tokens are computed sooner than they are restored."""


class RegionPlan(NamedTuple):
    """What becomes of the sequence that a slot holds.

    keep: the prompt continues it. rewind: it is cut back to the prefix that it shares with the prompt. shift: it is
    rewound, and later runs of tokens that the prompt has too are shifted into place. adopt: it is given up, and the
    region starts from the prefix cache.
    """

    action: Literal["keep", "rewind", "shift", "adopt"] = "adopt"
    kept_tokens: int = 0
    held_tokens: int = 0  # the sequence's length, by which a slot can tell a plan that was made for another one

    @classmethod
    def of(cls, request: EngineRequest, prompt: HashedTokens, held: HashedTokens) -> "RegionPlan":
        if not request.cache_prompt or held.namespace != prompt.namespace or not held:
            return cls("adopt", 0, len(held))
        if (kept_tokens := held.shared_tokens(prompt)) == len(held):
            return cls("keep", kept_tokens, len(held))
        if 0 < request.cache_reuse < len(prompt) - kept_tokens:
            return cls("shift", kept_tokens, len(held))
        return cls("rewind" if kept_tokens else "adopt", kept_tokens, len(held))


@dataclass(frozen=True)
class FromDisk:
    """Memory lacks enough of the prompt that the disk tier is worth a look before the request begins."""


class FromReplica(NamedTuple):
    """Another replica has more of the prompt."""

    replica: int
    tokens: int
    is_computing: bool  # it may not have all of them yet


class ReusePlan(NamedTuple):
    """The scheduler's index is always a little stale, so the slot and the device check what the plan expects."""

    region: RegionPlan = RegionPlan()
    cached_tokens: int = 0  # the start of the prompt, which is expected in this replica's memory
    tier: Tier | None = None  # the slowest tier that the index has those tokens' pages in
    restore: FromDisk | FromReplica | None = None  # None: the request begins without waiting for a disk or a replica
