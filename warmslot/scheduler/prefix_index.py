"""Which prefixes lie in which tier of memory, as far as the scheduler has heard."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from warmslot.cache.hashes import FULL_PAGE, TOKEN_BYTES, chain
from warmslot.cache.messages import IndexChanges, Tier

NAME_BYTES = 32


@dataclass(frozen=True)
class PageHashes:
    """Of a sequence's full pages. They are one string, so a long prompt costs nothing more to pickle."""

    joined: bytes = b""

    @classmethod
    def of(cls, root: bytes, packed: bytes) -> "PageHashes":
        return cls(b"".join(key.hash for key in chain(root, packed) if len(key.tokens) == FULL_PAGE))

    def __len__(self) -> int:
        return len(self.joined) // NAME_BYTES

    def __getitem__(self, page: int) -> bytes:
        """Empty past the end."""
        return self.joined[page * NAME_BYTES : (page + 1) * NAME_BYTES]

    def __iter__(self) -> Iterator[bytes]:
        return (self.joined[start : start + NAME_BYTES] for start in range(0, len(self.joined), NAME_BYTES))

    def first(self, pages: int) -> "PageHashes":
        return PageHashes(self.joined[: pages * NAME_BYTES])

    def shared_pages(self, other: "PageHashes") -> int:
        """A name stands for all the pages up to its own, so a bisection will do."""
        return bisect_left(range(min(len(self), len(other))), True, key=lambda page: self[page] != other[page])


class PrefixIndex:
    def __init__(self) -> None:
        self._tiers: dict[bytes, Tier] = {}
        self._checkpoints: dict[bytes, set[bytes]] = {}  # by parent, the tokens after it

    def __len__(self) -> int:
        return len(self._tiers)

    def __contains__(self, name: bytes) -> bool:
        return name in self._tiers

    def update(self, changes: IndexChanges) -> None:
        for name, tier in changes.items():
            if len(name) > NAME_BYTES:
                self._update_checkpoint(name[:NAME_BYTES], name[NAME_BYTES:-1], exists=tier is not None)
            elif tier:
                self._tiers[name] = tier
            else:
                self._tiers.pop(name, None)

    def find(self, names: PageHashes) -> tuple[int, Tier | None]:
        """How many leading pages are in memory, and where the last of them lies."""
        pages = bisect_left(range(len(names)), True, key=lambda page: names[page] not in self._tiers)
        return pages, self._tiers[names[pages - 1]] if pages else None

    def last_checkpoint(self, root: bytes, names: PageHashes, packed: bytes) -> int:
        """Its position among the tokens, or 0."""
        for pages in reversed(range(len(packed) // FULL_PAGE + 1)):
            if tails := self._checkpoints.get(names[pages - 1] if pages else root):
                start = pages * FULL_PAGE
                if lengths := [len(tail) for tail in tails if packed.startswith(tail, start)]:
                    return (start + max(lengths)) // TOKEN_BYTES
        return 0

    def _update_checkpoint(self, parent: bytes, tokens: bytes, exists: bool) -> None:
        tails = self._checkpoints.setdefault(parent, set())
        (tails.add if exists else tails.discard)(tokens)
        if not tails:
            del self._checkpoints[parent]
