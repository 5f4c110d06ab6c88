"""The pool's free list."""

import heapq
from collections import deque


class PagePool:
    """Hands out the lowest free numbers, so that memory which was never needed is never touched.

    Steps are numbered from 1. A page that is given back is held until the last step that uses it has finished.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.finished_step = 0
        self._free = list(range(size))
        self._held: deque[tuple[int, int]] = deque()  # (last step, page)

    @property
    def free_count(self) -> int:
        return len(self._free)

    @property
    def held_count(self) -> int:
        return len(self._held)

    @property
    def next_free(self) -> int:
        return self._free[0]

    def take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]

    def give_back(self, pages: list[int], last_step: int) -> None:
        if last_step > self.finished_step:
            self._held.extend((last_step, page) for page in pages)
        else:
            for page in pages:
                heapq.heappush(self._free, page)

    def finish_step(self, step: int) -> None:
        self.finished_step = step
        for _ in range(len(self._held)):
            last_step, page = self._held.popleft()
            self.give_back([page], last_step)
