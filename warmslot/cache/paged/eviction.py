"""Which page a tier gives up next."""

import heapq
import itertools
import math

from warmslot.cache.paged.prefix_tree import PageNode

DOUBLINGS_PER_TURNOVER = 10


class EvictionPolicy:
    """Evicts the least recently used page first, where time is counted in pages sealed.

    A page that was hit often, or that ends a long sequence, counts as younger, by at most one turnover of the tier. So
    a side request's pages go before a conversation's, and yet nothing stale stays for good.
    """

    def __init__(self, tier_pages: int) -> None:
        self._tier_pages = tier_pages
        self._entries: dict[PageNode, tuple[float, int, PageNode]] = {}
        self._heap: list[tuple[float, int, PageNode]] = []  # with outdated entries among them
        self._arrivals = itertools.count()

    def add(self, node: PageNode) -> None:
        worth = min(1, math.log2((1 + node.hits) * node.depth) / DOUBLINGS_PER_TURNOVER)
        entry = self._entries[node] = node.used_at + worth * self._tier_pages, next(self._arrivals), node
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 16:
            self._heap = sorted(self._entries.values())

    def discard(self, node: PageNode) -> None:
        self._entries.pop(node, None)

    def first(self) -> PageNode | None:
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][2] if heap else None
