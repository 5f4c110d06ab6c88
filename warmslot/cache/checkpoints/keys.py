"""The keys of checkpoints and what each is worth, in every tier. Slot actors import this, so it stays light."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from warmslot.cache.hashes import FULL_PAGE, TOKEN_BYTES, PageKey, chain, pack, page_key
from warmslot.kernels.paging import PAGE_TOKENS

TRAIL_STEP_TOKENS = 8
"""A state is copied this often in a reply, so no more are computed again to resume near its end."""

ACKNOWLEDGE_TRAIL_TOKENS = 4
TRAIL_LEAD_TOKENS = 16
"""How far a reply may run past what its reader has acknowledged, so that the copies still reach back to there."""

_RECENT_TOKENS = 64
_RANK_DISCOUNT = 0.25


class CheckpointKey(NamedTuple):
    """Identifies a checkpoint by the key of a page with a negative token and then the tokens after the last full page.

    No sequence has such a page, and as that first token tells how many follow, no such key begins with another.
    """

    key: PageKey
    position: int  # how many tokens its state has seen

    @classmethod
    def after(cls, parent: bytes, tokens: bytes, position: int) -> "CheckpointKey":
        return cls(page_key(parent, pack([~(len(tokens) // TOKEN_BYTES)]) + tokens), position)

    @classmethod
    def within(cls, parents: Sequence[bytes], packed: bytes, position: int) -> "CheckpointKey":
        pages = position // PAGE_TOKENS
        return cls.after(parents[pages], packed[pages * FULL_PAGE : position * TOKEN_BYTES], position)

    @classmethod
    def of_key(cls, key: PageKey, depth: int) -> "CheckpointKey":
        return cls(key, depth * PAGE_TOKENS + len(key.tokens) // TOKEN_BYTES - 1)

    @property
    def parent(self) -> bytes:
        return self.key.parent

    @property
    def tokens(self) -> bytes:
        return self.key.tokens[TOKEN_BYTES:]

    def is_on(self, packed: bytes) -> bool:
        """Tells whether the checkpoint lies in a sequence that is known to have its parent page."""
        return packed.startswith(self.tokens, self.position // PAGE_TOKENS * FULL_PAGE)


def is_checkpoint(tokens: bytes) -> bool:
    """Tells from the tokens of a page key whether it is a checkpoint's."""
    return tokens[TOKEN_BYTES - 1 : TOKEN_BYTES] == b"\xff"


def parents_along(namespace: bytes, packed: bytes) -> list[bytes]:
    """Returns the namespace and the hashes of the full pages: all that a checkpoint of the sequence can follow."""
    return [namespace, *(key.hash for key in chain(namespace, packed[: len(packed) // FULL_PAGE * FULL_PAGE]))]


def worths(positions: Sequence[int], branches: Sequence[bool]) -> list[float]:
    """Estimates how many tokens each of a sequence's checkpoints, given in order, saves the next request.

    An edit is taken to be the less likely the further back it lies, so the cheapest to lose leave gaps that widen with
    age. Whoever starts at a branch needs that one, and the next turn, Continue and regenerate need the last few.
    """
    values = []
    for index, position in enumerate(positions):
        gap, rank = position - (positions[index - 1] if index else 0), len(positions) - 1 - index
        age, next_age = (positions[-1] + _RECENT_TOKENS - at for at in (position, positions[index + bool(rank)]))
        values.append(max(gap * (math.log(age / next_age) + branches[index]), position * _RANK_DISCOUNT**rank))
    return values
