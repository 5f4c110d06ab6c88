"""A batch as the flat arrays that kernels read."""

from collections.abc import Sequence
from mmap import PAGESIZE

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.attention.page_inputs import PageInputs
from warmslot.kernels.cpu.recurrent.delta_net import RUN_FIELDS, Run
from warmslot.kernels.cpu.recurrent.states import States
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape

TOKENS, ANY_TOKENS, SAMPLED, ANY_SAMPLED, HIDDEN, ANY_HIDDEN, PIECES, WINDOW_PIECES, PACKS, RUNS, FRESH = range(11)
"""Indices into `StepInputs.counts`."""

INSERTED = -1
"""In place of a token whose row is in the embedding's output before the step starts."""


class StepInputs:
    def __init__(self, limits: EngineLimits, kv: KvShape, states: States) -> None:
        self._kv, self._states = kv, states
        self.counts = np.zeros(FRESH + 1, np.int64)
        self.fresh_address = np.zeros(1, np.int64)
        self.tokens, self.positions = np.zeros((2, limits.batch_tokens), np.int32)
        self.coordinates = np.zeros((limits.batch_tokens, 3), np.int32)
        self.sampled_rows = np.zeros(limits.draws, np.int32)
        self.runs = np.zeros((limits.sequences, RUN_FIELDS), np.int32)
        self.paged = PageInputs(limits, tail=states.tail if kv.format.tail_tokens else None)
        self.window = PageInputs(limits, window=states.window)
        self.has_axes = False
        self.embeddings: list[NDArray[np.float32]] = []  # the outputs of `Embed`

    def load(self, batch: Sequence[SequenceChunk]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        sampled_rows: list[int] = []
        for chunk in batch:
            tokens += chunk.tokens
            positions += range(chunk.position, chunk.position + len(chunk.tokens))
            sampled_rows += range(len(tokens) - len(chunk.draws), len(tokens))
            if self._kv.has_state:
                self._states.check(chunk.state, len(chunk.checks))
        self.tokens[: len(tokens)], self.positions[: len(tokens)] = tokens, positions
        self.sampled_rows[: len(sampled_rows)] = sampled_rows
        self._load_images(batch, len(tokens))
        for ring in self._states.rings:
            ring.begin_step(batch)
        self.counts[:] = (
            *(len(tokens), bool(tokens), len(sampled_rows), bool(sampled_rows), 0, 0),
            self.paged.load(batch) if self._kv.paged else 0,
            self.window.load(batch) if self._kv.sliding else 0,
            self.paged.load_packs(batch) if self._kv.paged and self._kv.format.has_groups else 0,
            self._load_runs(batch) if self._kv.recurrent.layers else 0,
            0,
        )
        for ring in self._states.rings:
            ring.end_step(batch)

    def load_replay(self, target: int, source: int, count: int) -> None:
        """Leaves work only to the recurrent layers: a run of nothing but the source's accepted drafts."""
        self.runs[0] = Run(0, 0, target, False, 0, count, source, 0)
        self.counts[:] = 0
        self.counts[RUNS] = 1

    def load_fresh(self, memory: NDArray[np.uint8]) -> None:
        """Leaves only the touching of its pages to do."""
        self.counts[:] = 0
        self.counts[FRESH], self.fresh_address[0] = len(memory) // PAGESIZE, memory.ctypes.data

    def load_hidden(self) -> int:
        """Leaves work only to the phases of the hidden states, on the batch's rows. Answers how many those are."""
        rows = int(self.counts[TOKENS])
        self.counts[:] = 0
        self.counts[[HIDDEN, ANY_HIDDEN]] = rows, 1
        return rows

    def _load_images(self, batch: Sequence[SequenceChunk], rows: int) -> None:
        if self.has_axes:
            self.coordinates[:rows] = self.positions[:rows, None]
        row = 0
        for chunk in batch:
            if chunk.coordinates is not None:
                self.coordinates[row : row + len(chunk.tokens)] = chunk.coordinates
            if chunk.inserted:
                places = row + chunk.inserted.indexes
                self.tokens[places] = INSERTED
                for out in self.embeddings:
                    out[places, : chunk.inserted.rows.shape[1]] = chunk.inserted.rows
            row += len(chunk.tokens)

    def _load_runs(self, batch: Sequence[SequenceChunk]) -> int:
        """A chunk that continues the one before it joins its run, as two threads cannot advance one state."""
        runs: list[Run] = []
        row, replayed, reached = 0, 0, None
        for chunk in batch:
            state, length, drafts = chunk.state, len(chunk.tokens), len(chunk.checks)
            accepted = self._states.advance(chunk)
            if reached == (state, chunk.position):
                runs[-1] = runs[-1]._replace(tokens=runs[-1].tokens + length, drafts=drafts)
            else:
                runs.append(Run(row, length, state, not chunk.position, row + replayed, accepted, state, drafts))
                replayed += accepted
            row, reached = row + length, (state, chunk.position + length)
        self.runs[: len(runs)] = np.reshape(runs, (-1, RUN_FIELDS))
        return len(runs)
