"""A batch as the flat arrays that kernels read."""

from collections.abc import Sequence

import numpy as np

from warmslot.kernels.cpu.attention import PIECE_FIELDS, PIECE_TOKENS, SPAN_TOKENS
from warmslot.kernels.interface import Capacity, Segment
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

TOKENS, SAMPLED, PIECES, ANY_TOKENS, ANY_SAMPLED, STATES, ANY_STATES = range(7)
"""Indices into `StepInputs.counts`."""


class StepInputs:
    def __init__(self, capacity: Capacity) -> None:
        self.max_shares = capacity.sequences * -(-capacity.context_tokens // SPAN_TOKENS)
        self.counts = np.zeros(7, np.int64)
        self._rows = np.zeros((4, capacity.batch_tokens), np.int32)
        self.tokens, self.positions, self.row_pages, self.first_shares = self._rows
        self.sampled_rows = np.zeros(capacity.sequences, np.int32)
        self.page_table = np.zeros(capacity.sequences * pages_for(capacity.context_tokens) + 1, np.int32)
        self.pieces = np.zeros((capacity.batch_tokens + self.max_shares) * PIECE_FIELDS, np.int32)

    def load(self, batch: Sequence[Segment]) -> None:
        rows: list[tuple[int, int, int, int]] = []
        sampled_rows: list[int] = []
        page_table: list[int] = []
        pieces: list[int] = []
        shares = 0
        for tokens, position, pages, draw, *_ in batch:
            row, table_start, length = len(rows), len(page_table), len(tokens)
            page_table += pages[: pages_for(position + length)]
            if length == 1:
                rows.append((tokens[0], position, pages[position // PAGE_TOKENS], shares))
                for span in range(position // SPAN_TOKENS + 1):
                    pieces += row, 1, table_start, span, shares
                    shares += 1
            else:
                rows += [(token, at, pages[at // PAGE_TOKENS], -1) for at, token in enumerate(tokens, position)]
                for first in range(0, length, PIECE_TOKENS):
                    pieces += row + first, min(PIECE_TOKENS, length - first), table_start, -1, -1
            if draw:
                sampled_rows.append(len(rows) - 1)
        self._rows.T[: len(rows)] = rows
        self.sampled_rows[: len(sampled_rows)] = sampled_rows
        self.page_table[: len(page_table)] = page_table
        self.pieces[: len(pieces)] = pieces
        self.counts[:] = len(rows), len(sampled_rows), len(pieces) // PIECE_FIELDS, bool(rows), bool(sampled_rows), 0, 0

    def load_states(self) -> int:
        """Leaves work only to the phases of the hidden states, on the batch's rows. Answers how many those are."""
        rows = int(self.counts[TOKENS])
        self.counts[:] = 0
        self.counts[[STATES, ANY_STATES]] = rows, 1
        return rows
