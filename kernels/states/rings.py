"""Allocates the pages of a ring: the sliding-window cache, or the exact tail of quantised KV.

A copy of a state only refers to its source's pages. Shared pages are copy-on-write.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import RingShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for


class Ring:
    """Keeps each state's page table. A backend's calls take effect in order, so a page may be reused during a step."""

    def __init__(self, shape: RingShape, limits: EngineLimits, copy_page: Callable[[int, int], None]) -> None:
        self._shape, self._copy_page = shape, copy_page
        self._references = [0] * shape.pool_pages(limits)
        self._free = list(range(len(self._references)))  # the lowest go first, so that the rest is never touched
        self._tables: dict[int, dict[int, int]] = defaultdict(dict)  # by state, then by index in the sequence

    def page(self, state: int, index: int) -> int:
        """Returns the page at an index of the state's sequence, or an arbitrary page if the state no longer has it."""
        return self._tables[state].get(index, 0)

    def begin_step(self, batch: Sequence[SequenceChunk]) -> None:
        """Gives the chunks private pages to write."""
        for chunk in batch:
            table, (first, offset) = self._tables[chunk.state], divmod(chunk.position, PAGE_TOKENS)
            for index in range(first, pages_for(chunk.end)):
                if (old := table.get(index)) is not None and self._references[old] == 1:
                    continue
                table[index] = self._take()
                if old is not None:
                    self._release(old)
                    if index == first and offset:
                        self._copy_page(old, table[index])

    def end_step(self, batch: Sequence[SequenceChunk]) -> None:
        """Releases the pages that no later token can see. The step's tables must have been made already."""
        for state, chunk in {chunk.state: chunk for chunk in batch}.items():
            certain = chunk.end - len(chunk.checks)
            kept = _indexes([*self._shape.kept(certain), range(certain, chunk.end)])
            table = self._tables[state]
            for index in table.keys() - kept:
                self._release(table.pop(index))

    def share(self, source: int, target: int, position: int) -> None:
        kept = _indexes(self._shape.kept(position))
        table = {index: page for index, page in self._tables[source].items() if index in kept}
        for page in table.values():
            self._references[page] += 1
        self._clear(target)
        self._tables[target] = table

    def renew(self, state: int, position: int) -> None:
        """Gives the state new private pages, for a blob to be written to."""
        self._clear(state)
        self._tables[state] = {index: self._take() for index in sorted(_indexes(self._shape.kept(position)))}

    def pieces(self, state: int, position: int) -> Iterator[tuple[int, int, int]]:
        """Yields (page, first row, number of rows) for the state's tokens, in the order of its blob."""
        for tokens in self._shape.kept(position):
            for index in sorted(_indexes([tokens])):
                first, end = max(tokens.start, index * PAGE_TOKENS), min(tokens.stop, (index + 1) * PAGE_TOKENS)
                yield self.page(state, index), first % PAGE_TOKENS, end - first

    def _take(self) -> int:
        self._references[page := heapq.heappop(self._free)] = 1
        return page

    def _release(self, page: int) -> None:
        self._references[page] -= 1
        if not self._references[page]:
            heapq.heappush(self._free, page)

    def _clear(self, state: int) -> None:
        for page in self._tables.pop(state, {}).values():
            self._release(page)


def _indexes(ranges: Iterable[range]) -> set[int]:
    return {index for each in ranges if each for index in range(each.start // PAGE_TOKENS, pages_for(each.stop))}
