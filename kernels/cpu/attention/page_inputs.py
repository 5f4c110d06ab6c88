"""Builds a step's page tables, and cuts its attention into the pieces of work that `paged.py` describes."""

from collections.abc import Iterator, Sequence

import numpy as np

from warmslot.kernels.cpu.attention.kv_readers import SPLIT_PAGES, SPLIT_TOKENS
from warmslot.kernels.cpu.attention.paged import PIECE_FIELDS, PIECE_TOKENS
from warmslot.kernels.cpu.kv_quant.kv_groups import PACK_FIELDS
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.states.base import PooledRing

SPARE_ROWS = 16
"""How many rows may keep partials of a whole context, beyond one of each sequence."""

NEVER = 2**31 - 1
PREFETCHED_PAGES = 4


class PageInputs:
    """The tables for the paged layers, with their `tail` if they have one, or for the sliding-window cache."""

    def __init__(self, limits: EngineLimits, window: PooledRing | None = None, tail: PooledRing | None = None) -> None:
        self.window, self.tail, self._splits = window, tail, -(-limits.context_tokens // SPLIT_TOKENS)
        self.context_tokens = limits.context_tokens
        self.max_partials = (limits.sequences + SPARE_ROWS) * self._splits
        self.row_pages, self.tail_row_pages, self.last_partials = np.zeros((3, limits.batch_tokens), np.int32)
        self.row_tables = np.zeros(limits.batch_tokens, np.int32)  # where each row's page table starts
        entries = limits.sequences * pages_for(limits.context_tokens) * (2 if tail else 1)
        self.page_table = np.zeros(entries + PREFETCHED_PAGES, np.int32)
        self.pieces = np.zeros((limits.batch_tokens + self.max_partials) * PIECE_FIELDS, np.int32)
        self.packs = np.zeros((pages_for(limits.batch_tokens) + limits.sequences) * PACK_FIELDS, np.int32)

    def load(self, batch: Sequence[SequenceChunk]) -> int:
        """Returns the number of pieces."""
        table: list[int] = []
        pieces: list[int] = []
        row, partials, spare = 0, 0, self.max_partials - len(batch) * self._splits
        for chunk in batch:
            length = len(chunk.tokens)
            positions, rows = range(chunk.position, chunk.position + length), slice(row, row + length)
            first_split, pages = self._pages(chunk, pages_for(positions.stop))
            start = len(table) - first_split * SPLIT_PAGES
            splits = range(first_split, positions[-1] // SPLIT_TOKENS + 1)
            table += pages
            self.row_tables[rows] = start
            self.row_pages[rows] = [table[start + at // PAGE_TOKENS] for at in positions]
            is_short = (length <= PIECE_TOKENS or bool(chunk.checks)) and not chunk.two_way_end
            if length == 1 or (is_short and len(splits) > 1 and (length - 1) * len(splits) <= spare):
                own_splits = (at // SPLIT_TOKENS - first_split for at in positions)
                self.last_partials[rows] = [partials + i * len(splits) + split for i, split in enumerate(own_splits)]
                partials, spare = partials + length * len(splits), spare - (length - 1) * len(splits)
            else:
                self.last_partials[rows], splits = -1, range(-1, 0)
            parts = [
                (row + at - positions.start, min(PIECE_TOKENS, alike.stop - at), *fields, chunk.two_way_end)
                for alike, fields in self._tail_ranges(chunk, rows, table, start)
                for at in alike[::PIECE_TOKENS]
            ]
            for split in splits:
                for part in parts:
                    pieces += split, *part
            row += length
        self.page_table[: len(table)] = table
        self.pieces[: len(pieces)] = pieces
        return len(pieces) // PIECE_FIELDS

    def load_packs(self, batch: Sequence[SequenceChunk]) -> int:
        """Lists the pages that get half a KVarN group in this step, and returns their number."""
        assert self.tail
        packs: list[int] = []
        for chunk in batch:
            for index in range(chunk.position // PAGE_TOKENS, chunk.end // PAGE_TOKENS):
                group, half = divmod(index - 1, 2)
                sources = (self.tail.page(chunk.state, 2 * group + part) for part in range(2))
                packs += chunk.pages[index], half if group > 0 else -1, *sources
        self.packs[: len(packs)] = packs
        return len(packs) // PACK_FIELDS

    def _pages(self, chunk: SequenceChunk, end: int) -> tuple[int, Sequence[int]]:
        """Returns the first split that the chunk may see, and the pages from there on."""
        if not (ring := self.window):
            return 0, chunk.pages[:end]
        split = ring.shape.kept(chunk.position)[0].start // SPLIT_TOKENS
        return split, [ring.page(chunk.state, index) for index in range(split * SPLIT_PAGES, end)]

    def _tail_ranges(
        self, chunk: SequenceChunk, rows: slice, table: list[int], start: int
    ) -> Iterator[tuple[range, tuple[int, ...]]]:
        """Adds the tail's pages to the table. Yields tokens that have the same tail, and their pieces' parts."""
        position, end = chunk.position, chunk.end
        if not (ring := self.tail):
            yield range(position, end), (0, start, 0, 0, 0, NEVER)
            return
        form, first_start = ring.shape.tail_of, len(table)
        table += (ring.page(chunk.state, index) for index in range(pages_for(min(end, form.first_tokens))))
        oldest = form.tail_start(position) // PAGE_TOKENS
        tail_start = len(table) - oldest
        table += (ring.page(chunk.state, index) for index in range(oldest, pages_for(end)))
        self.tail_row_pages[rows] = [ring.page(chunk.state, at // PAGE_TOKENS) for at in range(position, end)]
        for at in range(position - position % form.grain, end, form.grain):
            fields = first_start, start, tail_start, 0, form.first_tokens, form.tail_start(max(at, position))
            yield range(max(at, position), min(at + form.grain, end)), fields
