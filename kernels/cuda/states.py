"""The sequences' states on the device, and moving them within it and to and from the host."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from warmslot.kernels.cuda import device
from warmslot.kernels.cuda.pool import Pool
from warmslot.kernels.cuda.step_inputs import ring_page
from warmslot.kernels.interface import Capacity, Image, KvShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for


class States:
    """The recurrent part of a state lies as in its image. Its ring is a stretch of a pool of its own."""

    def __init__(self, kv: KvShape, capacity: Capacity, allocate: device.Allocate) -> None:
        self._kv, self._ring_pages = kv, kv.ring_pages(capacity.batch_tokens)
        self.floats = allocate(capacity.states, kv.recurrent_bytes // 4, dtype=torch.float32)
        self.rings = Pool(kv.ring, capacity.states * self._ring_pages, allocate)
        self._written_at: dict[int, device.Moment] = {}

    def require(self, states: Iterable[int]) -> None:
        """A kernel would write past the end."""
        for state in states:
            if not 0 <= state < len(self.floats):
                raise ValueError(f"state {state} is not among the {len(self.floats)} that the program was built for")

    def note_writes(self, states: Iterable[int], end: device.Moment) -> None:
        self._written_at.update(dict.fromkeys(states, end))

    def copy(self, source: int, target: int, position: int) -> None:
        self.require([source, target])
        self.floats[target].copy_(self.floats[source])
        for page, _, _ in self._window(source, position):
            self.rings.copy_page(page, page + (target - source) * self._ring_pages)
        self.note_writes([target], device.Moment())

    def read(self, state: int, position: int) -> bytes:
        """Waits only for what writes this state, so that saving a copy does not leave the GPU idle."""
        self.require([state])
        if moment := self._written_at.get(state):
            moment.wait()
        window = [self.rings.read_rows(page, count, offset) for page, offset, count in self._window(state, position)]
        return b"".join([device.read_aside(self.floats[state]).data, *window])

    def write(self, state: int, position: int, image: Image) -> None:
        self.require([state])
        data, at = memoryview(image).cast("B"), self._kv.recurrent_bytes
        if len(data) != (size := self._kv.state_image_bytes(position)):
            raise ValueError(f"the image of a state of {position} tokens has {size} bytes, not {len(data)}")
        device.upload(self.floats[state], np.frombuffer(data[:at], np.float32))
        for page, offset, count in self._window(state, position):
            end = at + count * self._kv.ring.token_bytes
            self.rings.write_rows(page, offset, data[at:end], 0)
            at = end
        self.note_writes([state], device.Moment())

    def _window(self, state: int, position: int) -> Iterator[tuple[int, int, int]]:
        """The page, the first row and the count of rows of each piece of what the next token sees."""
        start = self._kv.window_start(position)
        for index in range(start // PAGE_TOKENS, pages_for(position)):
            first, end = max(start, index * PAGE_TOKENS), min(position, (index + 1) * PAGE_TOKENS)
            if first < end:
                yield ring_page(state, index, self._ring_pages), first % PAGE_TOKENS, end - first
