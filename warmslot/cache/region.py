"""One slot's share of the pool."""

from warmslot.cache.pages import PagePool
from warmslot.kernels.paging import PAGE_TOKENS, pages_for


class Region:
    """The KV of `tokens[i]` lies in `pages[i // PAGE_TOKENS]`."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.tokens: list[int] = []
        self.pages: list[int] = []
        self.last_step = 0  # that was submitted with its pages

    @property
    def is_in_flight(self) -> bool:
        return self.last_step > self._pool.finished_step

    def missing_pages(self, length: int) -> int:
        return max(0, pages_for(length) - len(self.pages))

    def reserve(self, length: int) -> None:
        self.pages += self._pool.take(self.missing_pages(length))

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        kept = pages_for(len(self.tokens))
        self._pool.give_back(self.pages[kept:], self.last_step)
        del self.pages[kept:]

    def give_up_pages(self, count: int) -> None:
        """From the end, since a prefix is still of use."""
        self.truncate(max(0, len(self.pages) - count) * PAGE_TOKENS)
