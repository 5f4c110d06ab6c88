"""Turns a batch into the flat arrays that kernels read."""

from collections.abc import Sequence
from enum import IntEnum
from mmap import PAGESIZE

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.attention.page_inputs import PageInputs
from warmslot.kernels.cpu.recurrent.linear_attention import SCAN_FIELDS, Scan
from warmslot.kernels.cpu.recurrent.states import States
from warmslot.kernels.interface import EngineLimits, SequenceChunk, adapter_scales, sampled_chunks
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.low_rank import MAX_ADAPTERS
from warmslot.kernels.states.history import PLACE_FIELDS, ReadNgrams, row_places

INSERTED = -1
"""Stands for a token whose row is already in the embedding's output before the step starts."""


class Count(IntEnum):
    """Indexes `StepInputs.counts`, which says how many work units each kind of phase has in this step.

    Each set of rows has four counts in the same order.
    """

    TOKENS, ANY_TOKENS, PIECES, WINDOW_PIECES = range(4)
    SAMPLED, ANY_SAMPLED, SAMPLED_PIECES, SAMPLED_WINDOW_PIECES = range(4, 8)
    HIDDEN, ANY_HIDDEN, HIDDEN_PIECES, HIDDEN_WINDOW_PIECES = range(8, 12)
    PACKS, SCANS = 12, 13
    FILLED_PAGES = 14  # the system's pages, for `fill_pages`


class RowInputs:
    """Holds what attention needs to know about a set of rows: all of a step's, or the sampled ones."""

    def __init__(self, limits: EngineLimits, kv: KvShape, states: States) -> None:
        self._kv, self.positions = kv, np.zeros(limits.batch_tokens, np.int32)
        self.paged = PageInputs(limits, tail=states.tail if kv.format.tail_tokens else None)
        self.window = PageInputs(limits, window=states.window)

    def load(self, batch: Sequence[SequenceChunk]) -> tuple[int, int]:
        """Returns the numbers of pieces in the paged layers and in the sliding ones."""
        positions = [at for chunk in batch for at in range(chunk.position, chunk.end)]
        self.positions[: len(positions)] = positions
        return self.paged.load(batch) if self._kv.paged else 0, self.window.load(batch) if self._kv.sliding else 0


class StepInputs:
    def __init__(self, limits: EngineLimits, kv: KvShape, states: States) -> None:
        self._kv, self._states = kv, states
        self.counts = np.zeros(len(Count), np.int64)
        self.fill_addresses = np.zeros(2, np.int64)
        self.tokens = np.zeros(limits.batch_tokens, np.int32)
        self.coordinates = np.zeros((limits.batch_tokens, 3), np.int32)
        self.sampled_rows = np.zeros(limits.draws, np.int32)
        self.scans = np.zeros((limits.sequences, SCAN_FIELDS), np.int32)
        self.of_all, self.of_sampled = RowInputs(limits, kv, states), RowInputs(limits, kv, states)
        self.places = np.zeros((limits.batch_tokens, PLACE_FIELDS), np.int32)
        self.ngrams: list[tuple[ReadNgrams, NDArray[np.float32]]] = []  # with where their rows go
        self.has_axes = self.attends_sampled = False
        self.inserted: list[tuple[int, NDArray[np.float32]]] = []  # where the inserted rows go, from each column on
        self._scales: dict[bool, NDArray[np.float32]] = {}  # by whether they are for the sampled rows only

    def scales_of(self, sampled_only: bool) -> NDArray[np.float32]:
        """Returns the array in which each step has its rows' scales of the adapters."""
        return self._scales.setdefault(sampled_only, np.zeros((len(self.tokens), MAX_ADAPTERS), np.float32))

    def load(self, batch: Sequence[SequenceChunk]) -> None:
        tokens: list[int] = []
        sampled_rows: list[int] = []
        for chunk in batch:
            tokens += chunk.tokens
            sampled_rows += range(len(tokens) - len(chunk.draws), len(tokens))
            if self._kv.has_state:
                self._states.check(chunk.state, len(chunk.checks))
        self.tokens[: len(tokens)] = tokens
        self.sampled_rows[: len(sampled_rows)] = sampled_rows
        for ring in self._states.rings:
            ring.begin_step(batch)
        self.counts[:] = (
            *(len(tokens), bool(tokens), *self.of_all.load(batch)),
            *(len(sampled_rows), bool(sampled_rows)),
            *(self.of_sampled.load(sampled_chunks(batch)) if self.attends_sampled else (0, 0)),
            *(0, 0, 0, 0),
            self.of_all.paged.load_packs(batch) if self._kv.paged and self._kv.format.has_groups else 0,
            self._load_scans(batch) if self._kv.recurrent.layers else 0,
            0,
        )
        for ring in self._states.rings:
            ring.end_step(batch)
        self._load_inserted(batch, len(tokens))
        if self._kv.history.tokens:
            self.places[: len(tokens)] = row_places(batch)
        for read, out in self.ngrams if tokens else ():
            out[: len(tokens)] = read(batch)
        for sampled_only, scales in self._scales.items():
            scales[: len(sampled_rows if sampled_only else tokens)] = adapter_scales(batch, sampled_only)

    def load_replay(self, target: int, source: int, count: int) -> None:
        """Loads a step in which only the recurrent layers work, to replay the source's accepted drafts."""
        self.scans[0] = Scan(0, 0, target, False, 0, count, source, 0)
        self.counts[:] = 0
        self.counts[Count.SCANS] = 1

    def load_fill(self, target: NDArray[np.uint8], source: NDArray[np.uint8] | None = None) -> None:
        """Loads a step that only copies the target's whole pages from the source, or touches them if there is none."""
        self.counts[:] = 0
        self.counts[Count.FILLED_PAGES] = len(target) // PAGESIZE
        self.fill_addresses[:] = 0 if source is None else source.ctypes.data, target.ctypes.data

    def load_hidden(self) -> int:
        """Loads a step that only computes the last batch's hidden states. Returns their number."""
        of_all = self.counts[Count.TOKENS : Count.SAMPLED].copy()
        self.counts[:] = 0
        self.counts[Count.HIDDEN : Count.PACKS] = of_all
        return int(of_all[0])

    def _load_inserted(self, batch: Sequence[SequenceChunk], rows: int) -> None:
        if self.has_axes:
            self.coordinates[:rows] = self.of_all.positions[:rows, None]
        for first, out in self.inserted:
            if first:
                out[:rows] = 0
        row = 0
        for chunk in batch:
            if chunk.coordinates is not None:
                self.coordinates[row : row + len(chunk.tokens)] = chunk.coordinates
            if chunk.inserted:
                places = row + chunk.inserted.indexes
                self.tokens[places] = INSERTED
                for first, out in self.inserted:
                    out[places] = chunk.inserted.rows[:, first : first + out.shape[1]]
            row += len(chunk.tokens)

    def _load_scans(self, batch: Sequence[SequenceChunk]) -> int:
        """A chunk that continues the one before it joins its scan, as two threads cannot advance one state."""
        scans: list[Scan] = []
        row, replayed, reached = 0, 0, None
        for chunk in batch:
            state, length, drafts = chunk.state, len(chunk.tokens), len(chunk.checks)
            accepted = self._states.advance(chunk)
            if reached == (state, chunk.position):
                scans[-1] = scans[-1]._replace(tokens=scans[-1].tokens + length, drafts=drafts)
            else:
                scans.append(Scan(row, length, state, not chunk.position, row + replayed, accepted, state, drafts))
                replayed += accepted
            row, reached = row + length, (state, chunk.position + length)
        self.scans[: len(scans)] = np.reshape(scans, (-1, SCAN_FIELDS))
        return len(scans)
