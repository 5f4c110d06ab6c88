"""Holds the sequences' states on the device, and copies them within it and to and from the host."""

from collections.abc import Iterable, Sequence

import numpy as np

from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.recurrent.recurrent_states import RecurrentStates
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.interface import EngineLimits, KvBlob, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RingShape
from warmslot.kernels.rings import Ring


class PooledRing:
    """The pages of the sliding-window cache or of the exact tail. They are only copied here, so bf16 passes for f16."""

    def __init__(self, shape: RingShape, limits: EngineLimits, allocate: device.Allocate) -> None:
        self.pool = Pool(shape.pages, shape.pool_pages(limits), allocate)
        self.ring = Ring(shape, limits, self.pool.copy_page)


class States:
    """All that cannot be rewound: the recurrent layers' memory, the sliding-window cache and the exact tail."""

    def __init__(self, kv: KvShape, limits: EngineLimits, allocate: device.Allocate) -> None:
        self._kv, self._count, self.recurrent = kv, limits.states, RecurrentStates(kv, limits, allocate)
        self.window, self.tail = (PooledRing(shape, limits, allocate) for shape in (kv.window_ring, kv.tail_ring))
        self._rings = [each for each in (self.window, self.tail) if each.pool.kv.paged]
        self._written_at: dict[int, device.Event] = {}

    def require(self, states: Iterable[int]) -> None:
        """Refuses a state that does not exist, because a kernel would write past the end."""
        for state in states:
            if not 0 <= state < self._count:
                raise ValueError(f"state {state} is not among the {self._count} that the runner was built for")

    def begin_step(self, batch: Sequence[SequenceChunk]) -> None:
        if self._kv.has_state:
            self.require(chunk.state for chunk in batch)
        self.recurrent.load(batch)
        for each in self._rings:
            each.ring.begin_step(batch)

    def end_step(self, batch: Sequence[SequenceChunk]) -> None:
        """Frees the pages that no later step needs. The step's tables must be made first."""
        for each in self._rings:
            each.ring.end_step(batch)

    def note_writes(self, states: Iterable[int], end: device.Event) -> None:
        self._written_at.update(dict.fromkeys(states, end))

    def copy(self, source: int, target: int, position: int) -> None:
        self.require([source, target])
        self.recurrent.copy(source, target, position)
        for each in self._rings:
            each.ring.share(source, target, position)
        self.note_writes([target], device.Event())

    def read(self, state: int, position: int) -> bytes:
        """Waits only for what writes this state, so that saving a copy does not leave the GPU idle."""
        self.require([state])
        floats = self.recurrent.floats[state]
        if self.recurrent.accepted(state, position):
            self.recurrent.copy(state, self.recurrent.spare, position)
            floats = self.recurrent.floats[self.recurrent.spare]
            device.Event().wait()
        elif event := self._written_at.get(state):
            event.wait()
        rows = [
            each.pool.read_rows(page, count, offset)
            for each in self._rings
            for page, offset, count in each.ring.pieces(state, position)
        ]
        return b"".join([device.read_on_side_stream(floats).data, *rows])

    def write(self, state: int, position: int, blob: KvBlob) -> None:
        self.require([state])
        data, at = memoryview(blob).cast("B"), self._kv.recurrent_bytes
        if len(data) != (size := self._kv.state_blob_bytes(position)):
            raise ValueError(f"the blob of a state of {position} tokens has {size} bytes, not {len(data)}")
        device.upload(self.recurrent.floats[state], np.frombuffer(data[:at], np.float32))
        self.recurrent.forget_drafts(state)
        for each in self._rings:
            each.ring.renew(state, position)
            for page, offset, count in each.ring.pieces(state, position):
                end = at + count * each.pool.kv.token_bytes
                each.pool.write_rows(page, offset, data[at:end], 0)
                at = end
        self.note_writes([state], device.Event())
