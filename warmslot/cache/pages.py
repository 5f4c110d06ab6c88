"""The pool's free list."""

import heapq
from collections.abc import Iterable


class PagePool:
    """Hands out the lowest free numbers, so that memory which was never needed is never touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size))

    @property
    def free_count(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)
