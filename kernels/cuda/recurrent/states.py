"""Holds the sequences' states on the device, and copies them within it and to and from the host."""

from collections.abc import Iterable, Sequence

import numpy as np

from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.matmul.activations import Source
from warmslot.kernels.cuda.recurrent.delta_net import Advance, Recurrence, RecurrentMemory
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.storage import Storage
from warmslot.kernels.interface import EngineLimits, KvBlob, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RingShape
from warmslot.kernels.ops import DeltaNet
from warmslot.kernels.rings import Ring


class PooledRing(Ring):
    """A ring with its pages. They are only copied here, so bf16 passes for f16."""

    def __init__(self, shape: RingShape, limits: EngineLimits, allocate: device.Allocate) -> None:
        self.pool = Pool(shape.pages, shape.pool_pages(limits), allocate)
        super().__init__(shape, limits, self.pool.copy_page)


class States:
    """Holds all that cannot be rewound: the recurrent layers' memory, the sliding-window cache and the exact tail."""

    def __init__(self, kv: KvShape, limits: EngineLimits, allocate: device.Allocate) -> None:
        self._kv, self._limits, self._memory = kv, limits, RecurrentMemory(kv, limits, allocate)
        self.window, self.tail = (PooledRing(shape, limits, allocate) for shape in (kv.window_ring, kv.tail_ring))
        self._rings = [ring for ring in (self.window, self.tail) if ring.pool.kv.paged]
        self._layers: list[Recurrence] = []
        self._drafted: dict[int, range] = {}  # the positions of each state's kept rows
        self._written_at: dict[int, device.Event] = {}

    def add_layer(self, op: DeltaNet, storage: Storage) -> Recurrence:
        self._layers.append(Recurrence(op, storage, self._memory))
        return self._layers[-1]

    def begin_step(self, batch: Sequence[SequenceChunk]) -> None:
        if self._kv.has_state:
            self._require(chunk.state for chunk in batch)
        if self._layers:
            self._memory.load(advances := [self._advance(chunk) for chunk in batch])
            for state, position, length, drafts, *_ in advances:
                self._drafted[state] = range(position + length - drafts, position + length)
        for ring in self._rings:
            ring.begin_step(batch)

    def end_step(self, batch: Sequence[SequenceChunk]) -> None:
        """Frees the pages that no later step needs. The step's tables must be made first."""
        for ring in self._rings:
            ring.end_step(batch)

    def note_writes(self, states: Iterable[int], end: device.Event) -> None:
        self._written_at.update(dict.fromkeys(states, end))

    def copy(self, source: int, target: int, position: int) -> None:
        self._require([source, target])
        self._copy_recurrent(source, target, position)
        for ring in self._rings:
            ring.share(source, target, position)
        self.note_writes([target], device.Event())

    def read(self, state: int, position: int) -> bytes:
        """Waits only for what writes this state, so that saving a copy does not leave the GPU idle."""
        self._require([state])
        floats, spare = self._memory.states[state], self._limits.states
        if self._accepted(state, position):
            self._copy_recurrent(state, spare, position)
            floats = self._memory.states[spare]
            device.Event().wait()
        elif event := self._written_at.get(state):
            event.wait()
        rows = [ring.pool.read_rows(*piece) for ring in self._rings for piece in ring.pieces(state, position)]
        return b"".join([device.read_on_side_stream(floats).data, *rows])

    def write(self, state: int, position: int, blob: KvBlob) -> None:
        self._require([state])
        data, at = memoryview(blob).cast("B"), self._kv.recurrent_bytes
        if len(data) != (size := self._kv.state_blob_bytes(position)):
            raise ValueError(f"the blob of a state of {position} tokens has {size} bytes, not {len(data)}")
        device.upload(self._memory.states[state], np.frombuffer(data[:at], np.float32))
        self._drafted.pop(state, None)
        for ring in self._rings:
            ring.renew(state, position)
            for page, offset, count in ring.pieces(state, position):
                start, at = at, at + count * ring.pool.kv.token_bytes
                ring.pool.write_rows(page, offset, data[start:at], 0)
        self.note_writes([state], device.Event())

    def _require(self, states: Iterable[int]) -> None:
        """Refuses a state that does not exist, because a kernel would write past the end."""
        for state in states:
            if not 0 <= state < self._limits.states:
                raise ValueError(f"state {state} is not among the {self._limits.states} that the runner was built for")

    def _advance(self, chunk: SequenceChunk) -> Advance:
        state, drafts = chunk.state, len(chunk.checks)
        if drafts > self._limits.draft_tokens * (state < self._limits.sequences):
            raise ValueError(f"state {state} has no room for {drafts} drafts")
        return Advance(state, chunk.position, len(chunk.tokens), drafts, self._accepted(state, chunk.position), state)

    def _accepted(self, state: int, position: int) -> int:
        """Returns how many of the state's kept rows lie before the position."""
        drafted = self._drafted.get(state, range(0))
        return position - drafted.start if position - 1 in drafted else 0

    def _copy_recurrent(self, source: int, target: int, position: int) -> None:
        """Copies the state as of `position`. The source keeps its drafts, so it can still go on from another one."""
        self._memory.states[target].copy_(self._memory.states[source])
        if replayed := self._accepted(source, position):
            self._memory.load([Advance(target, position, 0, 0, replayed, source)])
            for layer in self._layers:
                layer.advance(0, 1, Source(None, 0))
        self._drafted.pop(target, None)
