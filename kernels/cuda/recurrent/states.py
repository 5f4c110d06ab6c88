"""Holds the sequences' states on the device, and copies them within it and to and from the host."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.matmul.activations import Source
from warmslot.kernels.cuda.recurrent.convolution import Slots
from warmslot.kernels.cuda.recurrent.linear_attention import Advance, Recurrence, RecurrentMemory
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.storage import Storage
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import LinearAttention
from warmslot.kernels.states.base import BaseStates
from warmslot.kernels.states.history import PLACE_FIELDS, History, row_places


class States(BaseStates[Pool]):
    """The rings' pools only copy their pages, so bf16 passes for f16 in them."""

    def __init__(
        self, kv: KvShape, limits: EngineLimits, allocate: device.Allocate, owner: "States | None" = None
    ) -> None:
        self._memory = RecurrentMemory(kv, limits, allocate)
        super().__init__(kv, limits, limits.states, lambda shape, pages: Pool(shape, pages, allocate), owner)
        rows = allocate(limits.states, kv.history.capacity(limits), kv.history.width, dtype=torch.float32)
        self.history = History(kv.history, limits, rows)
        self._places = allocate(kv.history.tokens and 1 + limits.batch_tokens, PLACE_FIELDS, dtype=torch.int32)
        self._layers: list[Recurrence] = []
        self._written_at: dict[int, device.Event] = {}

    def add_layer(self, op: LinearAttention, storage: Storage) -> Recurrence:
        self._layers.append(Recurrence(op, storage, self._memory))
        return self._layers[-1]

    def slots(self, column: int) -> Slots:
        history = self.history
        return Slots(self._places, history.rows.flatten()[column:], history.shape.width, history.capacity)

    def begin_step(self, batch: Sequence[SequenceChunk]) -> None:
        if self._kv.has_state:
            for chunk in batch:
                self.check(chunk.state, len(chunk.checks) if self._layers or self.history.capacity else 0)
        if self.history.capacity:
            places = row_places(batch)
            device.upload(self._places, np.insert(places, 0, len(places), axis=0))
        if self._layers:
            self._memory.load([self._advance(chunk) for chunk in batch])
        for ring in self.rings:
            ring.begin_step(batch)

    def end_step(self, batch: Sequence[SequenceChunk]) -> None:
        """Frees the pages that no later step needs. The step's tables must be made first."""
        for ring in self.rings:
            ring.end_step(batch)

    def note_writes(self, states: Iterable[int], end: device.Event) -> None:
        self._written_at.update(dict.fromkeys(states, end))

    def copy(self, source: int, target: int, position: int) -> None:
        self._copy_rows(source, target, position)
        self._copy_recurrent(source, target, position)
        self.note_writes([target], device.Event())

    def read(self, state: int, position: int) -> bytes:
        """Waits only for what writes this state, so that saving a copy does not leave the GPU idle."""
        self.check(state)
        floats, spare = self._memory.states[state], self._limits.states
        if self._accepted(state, position):
            self._copy_recurrent(state, spare, position)
            floats = self._memory.states[spare]
            device.Event().wait()
        elif event := self._written_at.get(state):
            event.wait()
        history = self.history.blob(state, position, device.read_on_side_stream(self.history.rows[state]))
        return b"".join([device.read_on_side_stream(floats).data, history, *self._read_rings(state, position)])

    def _write_history(self, state: int, rows: NDArray[np.float32]) -> None:
        device.upload(self.history.rows[state], rows)

    def _write_recurrent(self, state: int, data: NDArray[np.uint8]) -> None:
        device.upload(self._memory.states[state], data.view(np.float32))
        self.note_writes([state], device.Event())

    def _advance(self, chunk: SequenceChunk) -> Advance:
        accepted = self.advance(chunk)
        return Advance(chunk.state, chunk.position, len(chunk.tokens), len(chunk.checks), accepted, chunk.state)

    def _copy_recurrent(self, source: int, target: int, position: int) -> None:
        """Copies the state as of `position`. The source keeps its drafts, so it can still go on from another one."""
        self._memory.states[target].copy_(self._memory.states[source])
        if replayed := self._accepted(source, position):
            self._memory.load([Advance(target, position, 0, 0, replayed, source)])
            for layer in self._layers:
                layer.advance(0, 1, Source(None, 0))
        self._drafts.pop(target, None)
