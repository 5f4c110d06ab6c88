"""Where one run's cached tokens came from."""

from warmslot.cache.paged.prefix_tree import PageNode
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import SOURCES, Source


class Sources:
    def __init__(self, held_tokens: int) -> None:
        """Its region begins with that many."""
        self.counts = (held_tokens, *[0] * (len(SOURCES) - 1))
        self.slot_tokens = 0  # of its prompt, those that the slot's last sequence had too
        self._fetched: dict[int, Source] = {}  # by the page's place in the sequence

    def note(self, node: PageNode) -> None:
        """The run is taking this page. To whoever takes it next, it is on the device."""
        if source := node.origin or ("ram" if node.page is None else None):
            self._fetched[node.depth - 1], node.origin = source, None

    def count(self, start: int, end: int, exact_limit: int) -> None:
        """It has got these tokens without computing them."""
        counts = dict(zip(SOURCES, self.counts, strict=True))
        counts["slot"] += max(0, end - max(start, exact_limit))
        while start < min(end, exact_limit):
            stop = min(end, exact_limit, start - start % PAGE_TOKENS + PAGE_TOKENS)
            if source := self._fetched.get(start // PAGE_TOKENS):
                counts[source] += stop - start
            else:
                own = max(0, min(stop, self.slot_tokens) - start)
                counts["slot"] += own
                counts["shared"] += stop - start - own
            start = stop
        self.counts = tuple(counts.values())
