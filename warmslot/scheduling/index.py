"""Which prefixes lie in which tier of memory, as far as the scheduler has heard."""

from bisect import bisect_left
from dataclasses import dataclass

from warmslot.cache.messages import IndexChanges, Tier
from warmslot.cache.names import FULL_PAGE, chain

NAME_BYTES = 32


@dataclass(frozen=True)
class PageNames:
    """Of a sequence's full pages. They are one string, so a long prompt costs nothing more to pickle."""

    joined: bytes = b""

    @classmethod
    def of(cls, root: bytes, packed: bytes) -> "PageNames":
        return cls(b"".join(key.name for key in chain(root, packed) if len(key.tokens) == FULL_PAGE))

    def __len__(self) -> int:
        return len(self.joined) // NAME_BYTES

    def __getitem__(self, page: int) -> bytes:
        """Empty past the end."""
        return self.joined[page * NAME_BYTES : (page + 1) * NAME_BYTES]

    def first(self, pages: int) -> "PageNames":
        return PageNames(self.joined[: pages * NAME_BYTES])

    def shared_pages(self, other: "PageNames") -> int:
        """A name stands for all the pages up to its own, so a bisection will do."""
        return bisect_left(range(min(len(self), len(other))), True, key=lambda page: self[page] != other[page])


class PrefixIndex:
    def __init__(self) -> None:
        self._tiers: dict[bytes, Tier] = {}

    def __len__(self) -> int:
        return len(self._tiers)

    def update(self, changes: IndexChanges) -> None:
        for name, tier in changes.items():
            if tier:
                self._tiers[name] = tier
            else:
                self._tiers.pop(name, None)

    def find(self, names: PageNames) -> tuple[int, Tier | None]:
        """How many leading pages are in memory, and where the last of them lies."""
        pages = bisect_left(range(len(names)), True, key=lambda page: names[page] not in self._tiers)
        return pages, self._tiers[names[pages - 1]] if pages else None
