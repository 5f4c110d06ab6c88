"""A batch as the tables that kernels read, and their way to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.rings import Ring

SPAN_TOKENS = 256
"""Attention starts afresh at each multiple of this position, and folds the spans' results in order."""

NARROW, WIDE = range(2)
PIECE_QUERIES = 16, 128
"""A narrow piece has a few queries and one span, and leaves a share to be folded. A wide one folds its own."""

MAX_NARROW_TOKENS = 64
SPARE_SHARES = 8192
"""So that a short chunk deep in a long sequence can fill the GPU too."""

DEEPEST_DRAFTS = 16
"""That have shares of their own even at the end of the context."""

ROW_FIELDS, PIECE_FIELDS = 4, 8
TOKEN, POSITION, PAGE, LAST_SHARE = range(ROW_FIELDS)
PADDING_ROW = 0, 0, -1, -1
INSERTED = 2**31 - 1
"""The token of a row that the host has put in place."""

AXES = 3


class Placed(NamedTuple):
    row: int
    position: int
    length: int
    table: int  # where in `work` its sequence's first page is listed, or would be


class Step(NamedTuple):
    """What a launch may depend on. The counts are bounds, so that a graph serves any step within them."""

    rows: int
    sampled_rows: int
    chunks: int
    narrow_pieces: int
    wide_pieces: int = 0
    wide_chunks: tuple[Placed, ...] = ()


def _spans_for(tokens: int) -> int:
    return -(-tokens // SPAN_TOKENS)


def _graph_rows(limits: EngineLimits) -> list[int]:
    """Enough for every sequence to decode with its drafts, or for a short piece of a prompt."""
    most = min(max(limits.draws, MAX_NARROW_TOKENS), limits.batch_tokens)
    return [*(rows for rows in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if rows < most), most]


class StepInputs:
    """`work` holds the counts of narrow and of wide pieces, the page tables' end, the page tables, then the pieces.

    `counts` holds those of the rows and of the sampled rows, without padding.
    """

    def __init__(
        self, limits: EngineLimits, group: int, allocate: device.Allocate, ring: Ring | None = None, window: int = 0
    ) -> None:
        """`group` query heads share a KV head. Tables for a sliding-window cache's `ring` cover only the `window`."""
        self._group, self._ring, self._window = group, ring, window
        spans = _spans_for(limits.context_tokens)
        of_drafts = min(limits.sequences * limits.draft_tokens, DEEPEST_DRAFTS) * spans
        self._spare_shares = min(SPARE_SHARES + of_drafts, limits.batch_tokens * spans)
        self.max_shares = limits.sequences * spans + self._spare_shares
        pieces_per_token = spans * -(-group // PIECE_QUERIES[NARROW])
        pieces = (self.max_shares + limits.batch_tokens) * -(-group // PIECE_QUERIES[NARROW])
        work = 3 + limits.sequences * pages_for(limits.context_tokens) + pieces * PIECE_FIELDS
        self._sizes = [limits.batch_tokens * ROW_FIELDS, 2, limits.draws, work]
        self._words = allocate(sum(self._sizes), dtype=torch.int32)
        self.rows, self.counts, self.sampled_rows, self.work = self._words.split(self._sizes)
        self.graph_steps = [
            Step(rows, min(rows, limits.draws), min(rows, limits.sequences), rows * pieces_per_token)
            for rows in _graph_rows(limits)
        ]

    def clear(self) -> None:
        """Makes every row padding, so that any graph can run and change no page."""
        self._upload([], len(self.rows) // ROW_FIELDS, [], [0, 0, 0])

    def load(self, batch: Sequence[SequenceChunk]) -> Step:
        """Queues one copy. A batch that one of `graph_steps` can serve is padded to the smallest such."""
        rows: list[tuple[int, int, int, int]] = []
        sampled_rows: list[int] = []
        pieces: tuple[list[int], list[int]] = [], []
        work, wide_chunks, shares, spare_shares = [0, 0, 0], [], 0, self._spare_shares
        for chunk in batch:
            tokens, position, *_ = chunk
            start, pages = self._reach(chunk)
            skipped, end_span = start // PAGE_TOKENS, _spans_for(position + len(tokens))
            placed = Placed(len(rows), position, len(tokens), len(work) - skipped)
            work += pages
            extra_shares = (len(tokens) - 1) * end_span  # also in a ring, so that one Step serves both kinds of layer
            if len(tokens) - len(chunk.checks) <= MAX_NARROW_TOKENS and extra_shares <= spare_shares:
                spans = range(start // SPAN_TOKENS, end_span)
                self._cut(pieces, NARROW, placed, spans, shares)
                last_shares = [
                    shares + i * len(spans) + (position + i) // SPAN_TOKENS - spans.start for i in range(len(tokens))
                ]
                shares, spare_shares = shares + len(tokens) * len(spans), spare_shares - extra_shares
            else:
                self._cut(pieces, WIDE, placed, [0], -1)
                last_shares = [-1] * len(tokens)
                wide_chunks.append(placed)
            if chunk.inserted:
                tokens = list(tokens)
                for index in chunk.inserted.indexes.tolist():
                    tokens[index] = INSERTED
            for at, (token, share) in enumerate(zip(tokens, last_shares, strict=True), position):
                rows.append((token, at, pages[at // PAGE_TOKENS - skipped], share))
            sampled_rows += range(len(rows) - len(chunk.draws), len(rows))
        if len(sampled_rows) > len(self.sampled_rows):
            raise ValueError(f"a step takes at most {len(self.sampled_rows)} draws, not {len(sampled_rows)}")
        narrow, wide = (len(fields) // PIECE_FIELDS for fields in pieces)
        step = Step(len(rows), len(sampled_rows), len(batch), narrow, wide, tuple(wide_chunks))
        work[:3] = narrow, wide, len(work)
        if not wide:
            step = next((graph for graph in self.graph_steps if graph.rows >= len(rows)), step)
        self._upload(rows, step.rows, sampled_rows, work + pieces[NARROW] + pieces[WIDE])
        return step

    def _reach(self, chunk: SequenceChunk) -> tuple[int, Sequence[int]]:
        """The first position that attention may need, and the pages from that one's on."""
        start, end = max(0, chunk.position - self._window + 1), pages_for(chunk.position + len(chunk.tokens))
        if not self._ring:
            return 0, chunk.pages[:end]
        return start, [self._ring.page(chunk.state, index) for index in range(start // PAGE_TOKENS, end)]

    def _cut(self, pieces: Sequence[list[int]], kind: int, placed: Placed, spans: Sequence[int], share: int) -> None:
        """A query is a token and one head of a group. The last come first, as they have the most to do."""
        queries, fields = placed.length * self._group, pieces[kind]
        for first in reversed(range(0, queries, PIECE_QUERIES[kind])):
            for own, span in enumerate(spans, share):
                fields += placed.row, placed.position, placed.table, first, queries, span, own, len(spans)

    def _upload(self, rows: Sequence[Sequence[int]], padded: int, sampled_rows: list[int], work: list[int]) -> None:
        counts_at, work_at = self._sizes[0], sum(self._sizes[:-1])
        words = np.zeros(work_at + len(work), np.int32)
        words[: padded * ROW_FIELDS].reshape(-1, ROW_FIELDS)[:] = [*rows, *[PADDING_ROW] * (padded - len(rows))]
        words[counts_at:][: 2 + len(sampled_rows)] = len(rows), len(sampled_rows), *sampled_rows
        words[work_at:] = work
        device.upload(self._words, words)


def load_coordinates(target: torch.Tensor, batch: Sequence[SequenceChunk]) -> None:
    """A token without coordinates has its position on every axis."""
    positions = [at for chunk in batch for at in range(chunk.position, chunk.position + len(chunk.tokens))]
    coordinates, row = np.array(positions, np.int32)[:, None].repeat(AXES, 1), 0
    for chunk in batch:
        if chunk.coordinates is not None:
            coordinates[row : row + len(chunk.tokens)] = chunk.coordinates
        row += len(chunk.tokens)
    device.upload(target, coordinates)


def load_inserted(target: torch.Tensor, batch: Sequence[SequenceChunk]) -> None:
    """Straight to their places among the embeddings, with one copy for each run of rows."""
    parts, row = [], 0
    for chunk in batch:
        if chunk.inserted and len(chunk.inserted.indexes):
            parts.append((row + chunk.inserted.indexes, chunk.inserted.rows))
        row += len(chunk.tokens)
    if parts:
        rows, values = map(np.concatenate, zip(*parts, strict=True))
        starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]
        for start, run in zip(starts, np.split(values, starts[1:]), strict=True):
            device.upload(target[int(rows[start]) :], run)
