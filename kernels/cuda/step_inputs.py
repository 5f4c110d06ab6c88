"""A batch as the tables that kernels read, and their way to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda import device
from warmslot.kernels.interface import Capacity, Segment
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

SPAN_TOKENS = 256
"""Attention starts afresh at each multiple of this position, and folds the spans' results in order."""

NARROW, WIDE = range(2)
PIECE_QUERIES = 16, 128
"""A narrow piece has a few queries and one span, and leaves a share to be folded. A wide one folds its own."""

MAX_NARROW_TOKENS = 64
SPARE_SHARES = 8192
"""So that a short segment deep in a long sequence can fill the GPU too."""

ROW_FIELDS, PIECE_FIELDS = 4, 8
TOKEN, POSITION, PAGE, FIRST_SHARE = range(ROW_FIELDS)
PADDING_ROW = 0, 0, -1, -1


class Placed(NamedTuple):
    row: int
    position: int
    length: int
    table: int  # where its pages are listed in `work`


class Step(NamedTuple):
    """What a launch may depend on. The counts are bounds, so that a graph serves any step within them."""

    rows: int
    sampled_rows: int
    narrow_pieces: int
    wide_pieces: int = 0
    wide_segments: tuple[Placed, ...] = ()


def _spans_for(tokens: int) -> int:
    return -(-tokens // SPAN_TOKENS)


def _graph_rows(capacity: Capacity) -> list[int]:
    """Enough for every sequence to decode, or for a short piece of a prompt."""
    most = min(max(capacity.sequences, MAX_NARROW_TOKENS), capacity.batch_tokens)
    return [*(rows for rows in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if rows < most), most]


class StepInputs:
    """`work` holds the counts of narrow and of wide pieces, the page tables' end, the page tables, then the pieces."""

    def __init__(self, capacity: Capacity, group: int, allocate: device.Allocate) -> None:
        self._group = group
        spans = _spans_for(capacity.context_tokens)
        self._spare_shares = min(SPARE_SHARES, capacity.batch_tokens * spans)
        self.max_shares = capacity.sequences * spans + self._spare_shares
        pieces_per_token = spans * -(-group // PIECE_QUERIES[NARROW])
        pieces = (self.max_shares + capacity.batch_tokens) * -(-group // PIECE_QUERIES[NARROW])
        work = 3 + capacity.sequences * pages_for(capacity.context_tokens) + pieces * PIECE_FIELDS
        self._sizes = [capacity.batch_tokens * ROW_FIELDS, capacity.sequences, work]
        self._words = allocate(sum(self._sizes), dtype=torch.int32)
        self.rows, self.sampled_rows, self.work = self._words.split(self._sizes)
        self.graph_steps = [
            Step(rows, min(rows, capacity.sequences), rows * pieces_per_token) for rows in _graph_rows(capacity)
        ]

    def clear(self) -> None:
        """Makes every row padding, so that any graph can run and change no page."""
        self._upload([PADDING_ROW] * self.graph_steps[-1].rows, [], [0, 0, 0])

    def load(self, batch: Sequence[Segment]) -> Step:
        """Queues one copy. A batch that one of `graph_steps` can serve is padded to the smallest such."""
        rows: list[tuple[int, int, int, int]] = []
        sampled_rows: list[int] = []
        pieces: tuple[list[int], list[int]] = [], []
        work, wide_segments, shares, spare_shares = [0, 0, 0], [], 0, self._spare_shares
        for tokens, position, pages, draw, *_ in batch:
            placed = Placed(len(rows), position, len(tokens), len(work))
            work += pages[: pages_for(position + len(tokens))]
            spans = _spans_for(position + len(tokens))
            extra_shares = (len(tokens) - 1) * spans
            if len(tokens) <= MAX_NARROW_TOKENS and extra_shares <= spare_shares:
                self._cut(pieces, NARROW, placed, range(spans), shares)
                first_shares: Sequence[int] = range(shares, shares + len(tokens) * spans, spans)
                shares, spare_shares = shares + len(tokens) * spans, spare_shares - extra_shares
            else:
                self._cut(pieces, WIDE, placed, [0], -1)
                first_shares = [-1] * len(tokens)
                wide_segments.append(placed)
            for at, (token, share) in enumerate(zip(tokens, first_shares, strict=True), position):
                rows.append((token, at, pages[at // PAGE_TOKENS], share))
            if draw:
                sampled_rows.append(len(rows) - 1)
        narrow, wide = (len(fields) // PIECE_FIELDS for fields in pieces)
        step = Step(len(rows), len(sampled_rows), narrow, wide, tuple(wide_segments))
        work[:3] = narrow, wide, len(work)
        if not wide:
            step = next((graph for graph in self.graph_steps if graph.rows >= len(rows)), step)
        rows += [PADDING_ROW] * (step.rows - len(rows))
        self._upload(rows, sampled_rows, work + pieces[NARROW] + pieces[WIDE])
        return step

    def _cut(self, pieces: Sequence[list[int]], kind: int, placed: Placed, spans: Sequence[int], share: int) -> None:
        """A query is a token and one head of a group. The last come first, as they have the most to do."""
        queries, fields = placed.length * self._group, pieces[kind]
        for first in reversed(range(0, queries, PIECE_QUERIES[kind])):
            for span in spans:
                fields += placed.row, placed.position, placed.table, first, queries, span, share + span, len(spans)

    def _upload(self, rows: Sequence[Sequence[int]], sampled_rows: list[int], work: list[int]) -> None:
        sampled_at, work_at = self._sizes[0], self._sizes[0] + self._sizes[1]
        words = np.zeros(work_at + len(work), np.int32)
        words[: len(rows) * ROW_FIELDS].reshape(-1, ROW_FIELDS)[:] = rows
        words[sampled_at:][: len(sampled_rows)], words[work_at:] = sampled_rows, work
        device.upload(self._words, words)
