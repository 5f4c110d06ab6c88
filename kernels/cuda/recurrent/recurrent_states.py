"""Holds the recurrent layers' part of the states, and the drafts that each has yet to replay."""

from collections.abc import Sequence

import torch

from warmslot.kernels.cuda.matmul.activations import Source
from warmslot.kernels.cuda.recurrent.delta_net import Advance, ChunkTable, Recurrence
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.storage import Storage
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import DeltaNet


class RecurrentStates:
    """Each state is laid out as its blob. With drafts, a spare state serves to read one that must first replay some."""

    def __init__(self, kv: KvShape, limits: EngineLimits, allocate: device.Allocate) -> None:
        self._shape, self._limits, self.spare = kv.recurrent, limits, limits.states
        self._table = table = ChunkTable(limits, allocate)
        count, width = limits.states + bool(limits.draft_tokens), -(-kv.recurrent.input_floats // 4) * 4
        self.floats = allocate(count, kv.recurrent_bytes // 4, dtype=torch.float32)
        self._kept = allocate(kv.recurrent.layers, table.most_replayed, width, dtype=torch.float32)
        self._layers: list[Recurrence] = []
        self._drafted: dict[int, range] = {}  # the positions of a state's kept rows

    def add_layer(self, op: DeltaNet, storage: Storage) -> Recurrence:
        self._layers.append(Recurrence(op, self._shape, storage, self.floats, self._kept, self._table))
        return self._layers[-1]

    def load(self, batch: Sequence[SequenceChunk]) -> None:
        if not self._layers:
            return
        advances = []
        for chunk in batch:
            state, drafts = chunk.state, len(chunk.checks)
            if drafts > self._limits.draft_tokens * (state < self._limits.sequences):
                raise ValueError(f"state {state} has no room for {drafts} drafts")
            replayed = self.accepted(state, chunk.position)
            advances.append(Advance(state, chunk.position, len(chunk.tokens), drafts, replayed, state))
        self._table.load(advances)
        for state, position, length, drafts, *_ in advances:
            self._drafted[state] = range(position + length - drafts, position + length)

    def accepted(self, state: int, position: int) -> int:
        """Returns how many of the state's kept rows lie before the position."""
        drafted = self._drafted.get(state, range(0))
        return position - drafted.start if position - 1 in drafted else 0

    def copy(self, source: int, target: int, position: int) -> None:
        """Copies the state as of `position`. The source keeps its drafts, so it can still go on from elsewhere."""
        self.floats[target].copy_(self.floats[source])
        if replayed := self.accepted(source, position):
            self._table.load([Advance(target, position, 0, 0, replayed, source)])
            for layer in self._layers:
                layer.advance(0, 1, Source(None, 0))
        self.forget_drafts(target)

    def forget_drafts(self, state: int) -> None:
        self._drafted.pop(state, None)
