"""Turns a batch into the tables that kernels read, and uploads them."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.interface import EngineLimits, Inserted, SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.states.rings import Ring

SPLIT_TOKENS = 256
"""Attention's KV is split at each multiple of this position, and the splits' results are merged in order."""

DECODE, PREFILL = range(2)
ITEM_QUERIES = 16, 128
"""The queries in a *work item*, which one block computes. A decode item has one split and leaves split-KV partials for
`merge_partials`. A prefill item has all splits and merges them itself. In place of its partials' index it has its
chunk's `two_way_end`, so a chunk with two-way attention always gets prefill items."""

WIDE_ROWS = 128
"""The rows of the matmul's widest tile. A step with prefill is padded to a multiple, which costs that tile nothing."""

MAX_DECODE_TOKENS = 64
SPARE_PARTIALS = 8192
"""Partials beyond one query for each sequence, so that a short chunk deep in a long sequence can fill the GPU too."""

DEEPEST_DRAFTS = 16
"""This many draft tokens get partials of their own even at the end of the context."""

ROW_FIELDS, ITEM_FIELDS = 4, 8
TOKEN, POSITION, PAGE, LAST_PARTIAL = range(ROW_FIELDS)
ITEMS_AT, CHUNK_COUNT, ROW_COUNT, FIRST_CHUNK = range(2, 6)
"""The offsets in `work`, after the counts of decode and of prefill items."""

CHUNK_FIELDS = 11  # `work_list.py` names them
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
    prefill_chunks: tuple[ChunkPlace, ...] = ()  # only in a step that is not padded
    of_sampled: "Step | None" = None  # for attention at the sampled rows, unless this step's own counts bound that
    samples: bool = True  # False if the draws come later


def _splits_for(tokens: int) -> int:
    return -(-tokens // SPLIT_TOKENS)


def _padded_rows(rows: int, is_only_decoding: bool) -> int:
    if rows > MAX_DECODE_TOKENS and not is_only_decoding:
        return -(-rows // WIDE_ROWS) * WIDE_ROWS
    return next((size for size in (0, 1, 2, 4, 8, 16, 24) if rows <= size), -(-rows // 16) * 16)


class StepInputs:
    """Holds a step's tables on the device, for the layers that share a cache and a GQA group size.

    The host sends a few words for each chunk, the tokens, and the entries of the page tables that have changed.
    `work_list.py` makes the rows and the work items from them. `work` holds what was sent, then a page table for each
    sequence, and then the items. `counts` holds the numbers of rows and of sampled rows, without padding.
    """

    def __init__(
        self, limits: EngineLimits, group: int, allocate: device.Allocate, ring: Ring | None = None, window: int = 0
    ) -> None:
        """`group` query heads share a KV head. Tables for a sliding-window cache's `ring` cover only the `window`."""
        self.group, self._limits, self._ring, self._window = group, limits, ring, window
        splits, self._table_pages = _splits_for(limits.context_tokens), pages_for(limits.context_tokens)
        of_drafts = min(limits.sequences * limits.draft_tokens, DEEPEST_DRAFTS) * splits
        self._spare_partials = min(SPARE_PARTIALS + of_drafts, limits.batch_tokens * splits)
        self.max_partials = limits.sequences * splits + self._spare_partials
        self._items_per_token = splits * -(-group // ITEM_QUERIES[DECODE])
        items = (self.max_partials + limits.batch_tokens) * -(-group // ITEM_QUERIES[DECODE])
        self._tables_at = FIRST_CHUNK + limits.sequences * (CHUNK_FIELDS + self._table_pages) + limits.batch_tokens
        self._items_at = self._tables_at + limits.sequences * self._table_pages
        sizes = [2, limits.draws, self._items_at + items * ITEM_FIELDS]
        self._words = allocate(sum(sizes), dtype=torch.int32)
        self.counts, self.sampled_rows, self.work = self._words.split(sizes)
        self.rows = allocate(limits.batch_tokens * ROW_FIELDS, dtype=torch.int32)
        self.forget_tables()

    def forget_tables(self) -> None:
        """Has the next step send its page tables whole, as it must if the last was loaded and did not run."""
        self._tables: list[list[int]] = [[] for _ in range(self._limits.sequences)]

    def load(self, batch: Sequence[SequenceChunk]) -> Step:
        """Queues one copy, and returns the step's exact counts. This loop runs for every stream in every step."""
        fields: list[int] = []
        sent: list[int] = []  # each chunk's changed pages and its tokens
        sampled_rows: list[int] = []
        prefill_chunks: list[ChunkPlace] = []
        row = decode = prefill = partials = 0
        sent_at, spare, group = FIRST_CHUNK + len(batch) * CHUNK_FIELDS, self._spare_partials, self.group
        for chunk, number in zip(batch, self._table_numbers(batch), strict=True):
            tokens, position, pages, draw, _, inserted, _, checks, two_way_end, scoring, _ = chunk
            length, start, at = len(tokens), 0, sent_at + len(sent)
            if self._ring:
                start, pages = self._window_pages(chunk, self._ring)
            changed_at = table = self._tables_at + number * self._table_pages
            if pages != self._tables[number]:
                changed_at += self._send_changes(number, pages, sent)
            table, changed = table - start // PAGE_TOKENS, sent_at + len(sent) - at
            sent += _with_inserted(tokens, inserted) if inserted else tokens
            end_split = (position + length - 1) // SPLIT_TOKENS + 1
            extra = (length - 1) * end_split  # the same with a window, so that one Step serves all layers
            if length - len(checks) <= MAX_DECODE_TOKENS and extra <= spare and not two_way_end:
                first_split = start // SPLIT_TOKENS
                splits = end_split - first_split
                fields += row, position, length, table, at, changed, changed_at, decode, first_split, splits, partials
                decode += -(-length * group // ITEM_QUERIES[DECODE]) * splits
                partials, spare = partials + length * splits, spare - extra
            else:
                fields += row, position, length, table, at, changed, changed_at, prefill, 0, 0, two_way_end
                prefill += -(-length * group // ITEM_QUERIES[PREFILL])
                prefill_chunks.append(ChunkPlace(row, position, length, table, two_way_end))
            row += length
            if draw:
                sampled_rows += range(row - 1 - len(checks) - len(scoring), row)
        if (unused := self._limits.draws - len(sampled_rows)) < 0:
            raise ValueError(f"a step takes at most {self._limits.draws} draws, not {len(sampled_rows)}")
        words = [row, len(sampled_rows), *sampled_rows, *[0] * unused, decode, prefill, self._items_at, len(batch), row]
        device.upload(self._words, np.frombuffer(array("i", words + fields + sent), np.int32))
        return Step(row, len(sampled_rows), len(batch), decode, prefill, tuple(prefill_chunks))

    def padded(self, step: Step) -> Step:
        """Returns one of a few steps that bound this one, so that few graphs serve all batches."""
        limits, most = self._limits, max(step.sampled_rows, step.chunks)
        is_only_decoding = not step.prefill_items and step.rows <= max(limits.draws, MAX_DECODE_TOKENS)
        rows = min(_padded_rows(step.rows, is_only_decoding), limits.batch_tokens)
        few = rows if is_only_decoding else min(rows, max(8, 1 << (most - 1).bit_length()))
        return Step(
            rows,
            min(few, limits.draws) if step.sampled_rows else 0,
            min(few, limits.sequences),
            rows * self._items_per_token if step.decode_items else 0,
            -(-rows * self.group // ITEM_QUERIES[PREFILL]) + 1 if step.prefill_items else 0,
        )

    def _table_numbers(self, batch: Sequence[SequenceChunk]) -> Sequence[int]:
        """Gives a sequence the same page table in every step, if the chunks' states tell the sequences apart."""
        if len(batch) > (count := self._limits.sequences):
            raise ValueError(f"a step takes at most {count} chunks, not {len(batch)}")
        numbers = [chunk.state % count for chunk in batch]
        return numbers if len(set(numbers)) == len(numbers) else range(len(numbers))

    def _send_changes(self, number: int, pages: Sequence[int], sent: list[int]) -> int:
        """Adds the table's new end to `sent`, or all of it if more has changed, and returns where that begins."""
        old, new = self._tables[number], list(pages[: self._table_pages])
        both = min(len(old), len(new))
        kept = next(count for count in (both, max(both - 2, 0), 0) if old[:count] == new[:count])
        sent += new[kept:]
        self._tables[number] = new
        return kept

    def _window_pages(self, chunk: SequenceChunk, ring: Ring) -> tuple[int, list[int]]:
        """Returns the first position that attention may need, and the pages from that position on."""
        start = max(0, chunk.position - self._window + 1)
        return start, [ring.page(chunk.state, index) for index in range(start // PAGE_TOKENS, pages_for(chunk.end))]


def _with_inserted(tokens: Sequence[int], inserted: Inserted) -> list[int]:
    marked = np.array(tokens, np.int32)
    marked[inserted.indexes] = INSERTED
    return marked.tolist()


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
