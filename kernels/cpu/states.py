"""The sequences' states. A recurrent one lies as in its image, and a ring is some pages of a pool of its own."""

from collections.abc import Iterator

import numpy as np

from warmslot.kernels.cpu.memory import reserve_bytes
from warmslot.kernels.cpu.pool import Pool
from warmslot.kernels.interface import Capacity, Image, KvShape
from warmslot.kernels.paging import PAGE_TOKENS


class States:
    def __init__(self, kv: KvShape, capacity: Capacity) -> None:
        self._kv, self._count = kv, max(1, capacity.states)
        self._ring_pages = kv.ring_pages(capacity.batch_tokens)
        self.rings = Pool(kv.ring, self._count * self._ring_pages)
        memory = reserve_bytes(self._count * kv.recurrent_bytes, huge_pages=False)
        self.recurrent = memory.view(np.float32).reshape(self._count, kv.recurrent.layers, kv.recurrent.layer_floats)

    def check(self, state: int) -> None:
        if not 0 <= state < self._count:
            raise ValueError(f"there is no state {state}: the program was built for {self._count}")

    def ring_page(self, state: int, index: int) -> int:
        """Where the page with that index in its sequence lies."""
        return state * self._ring_pages + index % self._ring_pages

    def copy(self, source: int, target: int, position: int) -> None:
        self.check(source)
        self.check(target)
        self.recurrent[target] = self.recurrent[source]
        for index, _, _ in self._window(position):
            self.rings.pages[self.ring_page(target, index)] = self.rings.pages[self.ring_page(source, index)]

    def read(self, state: int, position: int) -> bytes:
        self.check(state)
        rows = [self.rings.read_rows(self.ring_page(state, index), *part) for index, *part in self._window(position)]
        return b"".join([self.recurrent[state].reshape(-1).data, *rows])

    def write(self, state: int, position: int, image: Image) -> None:
        self.check(state)
        data, done = np.frombuffer(image, np.uint8), self._kv.recurrent_bytes
        if len(data) != (size := self._kv.state_image_bytes(position)):
            raise ValueError(f"a state after {position} tokens has {size} bytes, not {len(data)}")
        self.recurrent[state].reshape(-1).view(np.uint8)[:] = data[:done]
        for index, offset, count in self._window(position):
            start, done = done, done + count * self._kv.ring.token_bytes
            self.rings.write_rows(self.ring_page(state, index), offset, data[start:done].data, 0)

    def _window(self, position: int) -> Iterator[tuple[int, int, int]]:
        """What the token at `position` sees of earlier ones, page by page: its index, first row and number of rows."""
        at = self._kv.window_start(position)
        while at < position:
            index, offset = divmod(at, PAGE_TOKENS)
            count = min(PAGE_TOKENS - offset, position - at)
            yield index, offset, count
            at += count
