"""Counts where one sequence's cached tokens came from."""

from warmslot.cache.paged.prefix_tree import PageNode
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import SOURCES, Source


class SourceCounter:
    def __init__(self, held_tokens: int, slot_tokens: int) -> None:
        """The region begins with the KV of `held_tokens`, and the slot's last sequence had `slot_tokens` too."""
        self.counts = (held_tokens, *[0] * (len(SOURCES) - 1))
        self._slot_tokens = slot_tokens
        self._fetched: dict[int, Source] = {}  # by the page's index in the sequence

    def note(self, node: PageNode) -> None:
        """Notes a page that the sequence is taking. To whoever takes it next, it is on the device."""
        if source := node.origin or ("ram" if node.page is None else None):
            self._fetched[node.depth - 1], node.origin = source, None

    def count(self, start: int, end: int, exact_limit: int) -> None:
        """Counts tokens that the sequence has got without computing them."""
        counts = dict(zip(SOURCES, self.counts, strict=True))
        counts["slot"] += max(0, end - max(start, exact_limit))
        while start < min(end, exact_limit):
            stop = min(end, exact_limit, start - start % PAGE_TOKENS + PAGE_TOKENS)
            if source := self._fetched.get(start // PAGE_TOKENS):
                counts[source] += stop - start
            else:
                own = max(0, min(stop, self._slot_tokens) - start)
                counts["slot"] += own
                counts["shared"] += stop - start - own
            start = stop
        self.counts = tuple(counts.values())
