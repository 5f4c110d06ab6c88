"""Which prefixes lie in which tier of a replica's memory, as far as the scheduler has heard."""

from bisect import bisect_left

from warmslot.cache.hashes import FULL_PAGE, TOKEN_BYTES, HashedTokens
from warmslot.cache.messages import IndexChanges, IndexedCheckpoint, Tier


class PrefixIndex:
    """A page in memory has all the pages before it in memory, so a prefix is found by bisection."""

    def __init__(self) -> None:
        self._tiers: dict[bytes, Tier] = {}  # by page hash
        self._checkpoints: dict[bytes, set[bytes]] = {}  # by page hash, the tokens from that page to each checkpoint

    def __len__(self) -> int:
        return len(self._tiers)

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._tiers

    def update(self, changes: IndexChanges) -> None:
        for entry, tier in changes.items():
            if isinstance(entry, IndexedCheckpoint):
                tails = self._checkpoints.setdefault(entry.parent, set())
                (tails.add if tier else tails.discard)(entry.tokens)
                if not tails:
                    del self._checkpoints[entry.parent]
            elif tier:
                self._tiers[entry] = tier
            else:
                self._tiers.pop(entry, None)

    def find(self, prompt: HashedTokens) -> tuple[int, Tier | None]:
        """Returns how many leading pages are in memory, and the tier of the last of them."""
        pages = bisect_left(range(prompt.full_pages), True, key=lambda page: prompt.page_hash(page) not in self._tiers)
        return pages, self._tiers.get(prompt.page_hash(pages - 1))

    def last_checkpoint(self, prompt: HashedTokens) -> int:
        """Returns the position of the last checkpoint among the tokens, or 0."""
        for pages in reversed(range(prompt.full_pages + 1)):
            if tails := self._checkpoints.get(prompt.page_hash(pages - 1)):
                start = pages * FULL_PAGE
                if lengths := [len(tail) for tail in tails if prompt.packed.startswith(tail, start)]:
                    return (start + max(lengths)) // TOKEN_BYTES
        return 0
