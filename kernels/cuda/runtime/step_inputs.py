"""Turns a batch into the tables that kernels read, and uploads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.rings import Ring

SPLIT_TOKENS = 256
"""Attention's KV is split at each multiple of this position, and the splits' results are merged in order."""

DECODE, PREFILL = range(2)
ITEM_QUERIES = 16, 128
"""The queries in a *work item*, which one block computes. A decode item has one split and leaves split-KV partials for
`merge_partials`. A prefill item has all splits and merges them itself. In place of its partials' index it has its
chunk's `two_way_end`, so a chunk with two-way attention always gets prefill items."""

MAX_DECODE_TOKENS = 64
SPARE_PARTIALS = 8192
"""Partials beyond one query for each sequence, so that a short chunk deep in a long sequence can fill the GPU too."""

DEEPEST_DRAFTS = 16
"""This many draft tokens get partials of their own even at the end of the context."""

ROW_FIELDS, ITEM_FIELDS = 4, 8
TOKEN, POSITION, PAGE, LAST_PARTIAL = range(ROW_FIELDS)
PADDING_ROW = 0, 0, -1, -1
INSERTED = 2**31 - 1
"""Stands for the token of a row whose embedding the host has uploaded."""

AXES = 3


class ChunkPlace(NamedTuple):
    """Says where a chunk lies in the batch and in its sequence."""

    row: int
    position: int
    length: int
    table: int  # where in `work` its sequence's first page is listed, or would be
    two_way_end: int


class Step(NamedTuple):
    """Holds all that a launch may depend on. The counts are bounds, so that a graph serves any step within them."""

    rows: int
    sampled_rows: int
    chunks: int
    decode_items: int
    prefill_items: int = 0
    prefill_chunks: tuple[ChunkPlace, ...] = ()
    of_sampled: "Step | None" = None  # for attention at the sampled rows, unless this step's own counts bound that


def _splits_for(tokens: int) -> int:
    return -(-tokens // SPLIT_TOKENS)


def _graph_rows(limits: EngineLimits) -> list[int]:
    """Returns the graphs' batch sizes. The largest fits all sequences with their drafts, or a short prefill chunk."""
    most = min(max(limits.draws, MAX_DECODE_TOKENS), limits.batch_tokens)
    return [*(rows for rows in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if rows < most), most]


class StepInputs:
    """Holds a step's tables on the device, for the layers that share a cache and a GQA group size.

    `work` holds the counts of decode and of prefill items, the page tables' end, the page tables, and then the items.
    `counts` holds the numbers of rows and of sampled rows, without padding.
    """

    def __init__(
        self, limits: EngineLimits, group: int, allocate: device.Allocate, ring: Ring | None = None, window: int = 0
    ) -> None:
        """`group` query heads share a KV head. Tables for a sliding-window cache's `ring` cover only the `window`."""
        self._group, self._ring, self._window = group, ring, window
        splits = _splits_for(limits.context_tokens)
        of_drafts = min(limits.sequences * limits.draft_tokens, DEEPEST_DRAFTS) * splits
        self._spare_partials = min(SPARE_PARTIALS + of_drafts, limits.batch_tokens * splits)
        self.max_partials = limits.sequences * splits + self._spare_partials
        items_per_token = splits * -(-group // ITEM_QUERIES[DECODE])
        items = (self.max_partials + limits.batch_tokens) * -(-group // ITEM_QUERIES[DECODE])
        work = 3 + limits.sequences * pages_for(limits.context_tokens) + items * ITEM_FIELDS
        self._sizes = [limits.batch_tokens * ROW_FIELDS, 2, limits.draws, work]
        self._words = allocate(sum(self._sizes), dtype=torch.int32)
        self.rows, self.counts, self.sampled_rows, self.work = self._words.split(self._sizes)
        self.graph_steps = [
            Step(rows, min(rows, limits.draws), min(rows, limits.sequences), rows * items_per_token)
            for rows in _graph_rows(limits)
        ]

    def clear(self) -> None:
        """Makes every row padding, so that any graph can run and change no page."""
        self._upload([], len(self.rows) // ROW_FIELDS, [], [0, 0, 0])

    def load(self, batch: Sequence[SequenceChunk], least_rows: int = 0) -> Step:
        """Queues one copy. A batch that one of `graph_steps` can serve is padded to the smallest such."""
        rows: list[tuple[int, int, int, int]] = []
        sampled_rows: list[int] = []
        items: tuple[list[int], list[int]] = [], []
        work, prefill_chunks, partials, spare = [0, 0, 0], [], 0, self._spare_partials
        for chunk in batch:
            tokens, position, *_ = chunk
            start, pages = self._visible_pages(chunk)
            skipped, end_split = start // PAGE_TOKENS, _splits_for(position + len(tokens))
            place = ChunkPlace(len(rows), position, len(tokens), len(work) - skipped, chunk.two_way_end)
            work += pages
            extra = (len(tokens) - 1) * end_split  # the same with a window, so that one Step serves all layers
            if len(tokens) - len(chunk.checks) <= MAX_DECODE_TOKENS and extra <= spare and not chunk.two_way_end:
                splits = range(start // SPLIT_TOKENS, end_split)
                self._add_items(items, DECODE, place, splits, partials)
                last_partials = [
                    partials + i * len(splits) + (position + i) // SPLIT_TOKENS - splits.start
                    for i in range(len(tokens))
                ]
                partials, spare = partials + len(tokens) * len(splits), spare - extra
            else:
                self._add_items(items, PREFILL, place, [0], chunk.two_way_end)
                last_partials = [-1] * len(tokens)
                prefill_chunks.append(place)
            if chunk.inserted:
                tokens = list(tokens)
                for index in chunk.inserted.indexes.tolist():
                    tokens[index] = INSERTED
            for at, (token, partial) in enumerate(zip(tokens, last_partials, strict=True), position):
                rows.append((token, at, pages[at // PAGE_TOKENS - skipped], partial))
            sampled_rows += range(len(rows) - len(chunk.draws), len(rows))
        if len(sampled_rows) > len(self.sampled_rows):
            raise ValueError(f"a step takes at most {len(self.sampled_rows)} draws, not {len(sampled_rows)}")
        decode, prefill = (len(fields) // ITEM_FIELDS for fields in items)
        step = Step(len(rows), len(sampled_rows), len(batch), decode, prefill, tuple(prefill_chunks))
        work[:3] = decode, prefill, len(work)
        if not prefill:
            step = next((graph for graph in self.graph_steps if graph.rows >= len(rows)), step)
        self._upload(rows, max(step.rows, least_rows), sampled_rows, work + items[DECODE] + items[PREFILL])
        return step

    def _visible_pages(self, chunk: SequenceChunk) -> tuple[int, Sequence[int]]:
        """Returns the first position that attention may need, and the pages from that position on."""
        start, end = max(0, chunk.position - self._window + 1), pages_for(chunk.end)
        if not self._ring:
            return 0, chunk.pages[:end]
        return start, [self._ring.page(chunk.state, index) for index in range(start // PAGE_TOKENS, end)]

    def _add_items(
        self, items: Sequence[list[int]], kind: int, place: ChunkPlace, splits: Sequence[int], partial: int
    ) -> None:
        """Adds a chunk's items. A query is one head of one token. The last go first, as they have the most work."""
        queries, fields = place.length * self._group, items[kind]
        for first in reversed(range(0, queries, ITEM_QUERIES[kind])):
            for own, split in enumerate(splits, partial):
                fields += place.row, place.position, place.table, first, queries, split, own, len(splits)

    def _upload(self, rows: Sequence[Sequence[int]], padded: int, sampled_rows: list[int], work: list[int]) -> None:
        counts_at, work_at = self._sizes[0], sum(self._sizes[:-1])
        words = np.zeros(work_at + len(work), np.int32)
        words[: padded * ROW_FIELDS].reshape(-1, ROW_FIELDS)[:] = [*rows, *[PADDING_ROW] * (padded - len(rows))]
        words[counts_at:][: 2 + len(sampled_rows)] = len(rows), len(sampled_rows), *sampled_rows
        words[work_at:] = work
        device.upload(self._words, words)


def load_coordinates(target: torch.Tensor, batch: Sequence[SequenceChunk]) -> None:
    """Uploads each row's RoPE coordinates. A token without any has its position on every axis."""
    positions = [at for chunk in batch for at in range(chunk.position, chunk.end)]
    coordinates, row = np.array(positions, np.int32)[:, None].repeat(AXES, 1), 0
    for chunk in batch:
        if chunk.coordinates is not None:
            coordinates[row : row + len(chunk.tokens)] = chunk.coordinates
        row += len(chunk.tokens)
    device.upload(target, coordinates)


class FurtherColumns:
    """Fills the output of `InsertedColumns`. It is cleared only after a step that inserted rows."""

    def __init__(self, target: torch.Tensor, first: int) -> None:
        self._target, self._first, self._is_clear = target, first, True

    def load(self, batch: Sequence[SequenceChunk]) -> None:
        if not self._is_clear:
            self._target.zero_()
        self._is_clear = not any(chunk.inserted for chunk in batch)
        load_inserted(self._target, batch, self._first)


def load_inserted(target: torch.Tensor, batch: Sequence[SequenceChunk], first: int = 0) -> None:
    """Uploads inserted rows straight to their places among the embeddings, with one copy for consecutive rows."""
    parts, row = [], 0
    for chunk in batch:
        if chunk.inserted and len(chunk.inserted.indexes):
            parts.append((row + chunk.inserted.indexes, chunk.inserted.rows[:, first : first + target.shape[1]]))
        row += len(chunk.tokens)
    if parts:
        rows, values = map(np.concatenate, zip(*parts, strict=True))
        starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]
        for start, own in zip(starts, np.split(values, starts[1:]), strict=True):
            device.upload(target[int(rows[start]) :], own)
