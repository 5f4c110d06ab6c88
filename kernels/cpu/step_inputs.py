"""A batch as the flat arrays that kernels read."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.attention import PIECE_FIELDS, PIECE_TOKENS, SPAN_PAGES, SPAN_TOKENS
from warmslot.kernels.cpu.delta_net import RUN_FIELDS
from warmslot.kernels.cpu.states import States
from warmslot.kernels.interface import Capacity, KvShape, Segment
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

TOKENS, ANY_TOKENS, SAMPLED, ANY_SAMPLED, HIDDEN, ANY_HIDDEN, PIECES, RING_PIECES, RUNS = range(9)
"""Indices into `StepInputs.counts`."""

INSERTED = -1
"""In place of a token whose row is in the embedding's output before the step starts."""


class PageInputs:
    """Where a step's rows lie in the pool's pages or else in the rings', and the pieces of attention over those."""

    def __init__(self, capacity: Capacity) -> None:
        self.max_shares = capacity.sequences * -(-capacity.context_tokens // SPAN_TOKENS)
        self.row_pages, self.last_shares = np.zeros((2, capacity.batch_tokens), np.int32)
        self.page_table = np.zeros(capacity.sequences * pages_for(capacity.context_tokens) + 1, np.int32)
        self.pieces = np.zeros((capacity.batch_tokens + self.max_shares) * PIECE_FIELDS, np.int32)

    def load(self, batch: Sequence[Segment]) -> int:
        """Answers how many pieces there are."""
        row_pages: list[int] = []
        last_shares: list[int] = []
        table: list[int] = []
        pieces: list[int] = []
        shares = 0
        for segment in batch:
            row, position, length = len(row_pages), segment.position, len(segment.tokens)
            first_span, pages = self._pages(segment, pages_for(position + length))
            table_start = len(table) - first_span * SPAN_PAGES
            table += pages
            if length == 1:
                for span in range(first_span, position // SPAN_TOKENS + 1):
                    pieces += row, 1, table_start, span, shares
                    shares += 1
                row_pages.append(table[table_start + position // PAGE_TOKENS])
                last_shares.append(shares - 1)
            else:
                for first in range(0, length, PIECE_TOKENS):
                    pieces += row + first, min(PIECE_TOKENS, length - first), table_start, -1, -1
                row_pages += [table[table_start + at // PAGE_TOKENS] for at in range(position, position + length)]
                last_shares += [-1] * length
        self.row_pages[: len(row_pages)] = row_pages
        self.last_shares[: len(last_shares)] = last_shares
        self.page_table[: len(table)] = table
        self.pieces[: len(pieces)] = pieces
        return len(pieces) // PIECE_FIELDS

    def _pages(self, segment: Segment, end: int) -> tuple[int, Sequence[int]]:
        """The first span that the segment may see, and the pages from there on."""
        return 0, segment.pages[:end]


class _RingInputs(PageInputs):
    def __init__(self, capacity: Capacity, kv: KvShape, states: States) -> None:
        super().__init__(capacity)
        self._kv, self._states = kv, states

    def _pages(self, segment: Segment, end: int) -> tuple[int, Sequence[int]]:
        span = self._kv.window_start(segment.position) // SPAN_TOKENS
        return span, [self._states.ring_page(segment.state, index) for index in range(span * SPAN_PAGES, end)]


class StepInputs:
    def __init__(self, capacity: Capacity, kv: KvShape, states: States) -> None:
        self._kv, self._states = kv, states
        self.counts = np.zeros(RUNS + 1, np.int64)
        self.tokens, self.positions = np.zeros((2, capacity.batch_tokens), np.int32)
        self.coordinates = np.zeros((capacity.batch_tokens, 3), np.int32)
        self.sampled_rows = np.zeros(capacity.sequences, np.int32)
        self.runs = np.zeros((capacity.sequences, RUN_FIELDS), np.int32)
        self.paged, self.ring = PageInputs(capacity), _RingInputs(capacity, kv, states)
        self.has_axes = False
        self.embeddings: list[NDArray[np.float32]] = []  # the outputs of `Embed`

    def load(self, batch: Sequence[Segment]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        sampled_rows: list[int] = []
        for segment in batch:
            tokens += segment.tokens
            positions += range(segment.position, segment.position + len(segment.tokens))
            if segment.draw:
                sampled_rows.append(len(tokens) - 1)
        self.tokens[: len(tokens)], self.positions[: len(tokens)] = tokens, positions
        self.sampled_rows[: len(sampled_rows)] = sampled_rows
        self._load_pictures(batch, len(tokens))
        self.counts[:] = (
            *(len(tokens), bool(tokens), len(sampled_rows), bool(sampled_rows), 0, 0),
            self.paged.load(batch) if self._kv.layers else 0,
            self.ring.load(batch) if self._kv.ring_layers else 0,
            self._load_runs(batch) if self._kv.has_state else 0,
        )

    def load_hidden(self) -> int:
        """Leaves work only to the phases of the hidden states, on the batch's rows. Answers how many those are."""
        rows = int(self.counts[TOKENS])
        self.counts[:] = 0
        self.counts[[HIDDEN, ANY_HIDDEN]] = rows, 1
        return rows

    def _load_pictures(self, batch: Sequence[Segment], rows: int) -> None:
        if self.has_axes:
            self.coordinates[:rows] = self.positions[:rows, None]
        row = 0
        for segment in batch:
            if segment.coordinates is not None:
                self.coordinates[row : row + len(segment.tokens)] = segment.coordinates
            if segment.inserted:
                places = row + segment.inserted.indexes
                self.tokens[places] = INSERTED
                for out in self.embeddings:
                    out[places, : segment.inserted.rows.shape[1]] = segment.inserted.rows
            row += len(segment.tokens)

    def _load_runs(self, batch: Sequence[Segment]) -> int:
        """A segment that continues the one before it joins its run, as two threads cannot advance one state."""
        runs: list[list[int]] = []
        row, reached = 0, None
        for segment in batch:
            self._states.check(segment.state)
            if reached == (segment.state, segment.position):
                runs[-1][1] += len(segment.tokens)
            else:
                runs.append([row, len(segment.tokens), segment.state, segment.position])
            row, reached = row + len(segment.tokens), (segment.state, segment.position + len(segment.tokens))
        self.runs[: len(runs)] = np.reshape(runs, (-1, RUN_FIELDS))
        return len(runs)
