"""Where a step's rows lie in pages, and the pieces of attention over those."""

from collections.abc import Iterator, Sequence

import numpy as np

from warmslot.kernels.cpu.attention.kv_readers import SPAN_PAGES, SPAN_TOKENS
from warmslot.kernels.cpu.attention.paged import PIECE_FIELDS, PIECE_TOKENS
from warmslot.kernels.cpu.kv_quant.kv_groups import ENDING_FIELDS
from warmslot.kernels.cpu.recurrent.states import PooledRing
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

SPARE_ROWS = 16
"""How many rows may keep shares of a whole context, beyond one of each sequence."""

NEVER = 2**31 - 1
PREFETCHED_PAGES = 4


class PageInputs:
    """For the pool's pages, with or without a tail, or else for those of a window's ring."""

    def __init__(self, limits: EngineLimits, window: PooledRing | None = None, tail: PooledRing | None = None) -> None:
        self._window, self.tail, self._spans = window, tail, -(-limits.context_tokens // SPAN_TOKENS)
        self.max_shares = (limits.sequences + SPARE_ROWS) * self._spans
        self.row_pages, self.tail_row_pages, self.last_shares = np.zeros((3, limits.batch_tokens), np.int32)
        entries = limits.sequences * pages_for(limits.context_tokens) * (2 if tail else 1)
        self.page_table = np.zeros(entries + PREFETCHED_PAGES, np.int32)
        self.pieces = np.zeros((limits.batch_tokens + self.max_shares) * PIECE_FIELDS, np.int32)
        self.endings = np.zeros((pages_for(limits.batch_tokens) + limits.sequences) * ENDING_FIELDS, np.int32)

    def load(self, batch: Sequence[SequenceChunk]) -> int:
        """Answers how many pieces there are."""
        table: list[int] = []
        pieces: list[int] = []
        row, shares, spare = 0, 0, self.max_shares - len(batch) * self._spans
        for chunk in batch:
            length = len(chunk.tokens)
            positions, rows = range(chunk.position, chunk.position + length), slice(row, row + length)
            first_span, pages = self._pages(chunk, pages_for(positions.stop))
            start, spans = len(table) - first_span * SPAN_PAGES, range(first_span, positions[-1] // SPAN_TOKENS + 1)
            table += pages
            self.row_pages[rows] = [table[start + at // PAGE_TOKENS] for at in positions]
            is_short = length <= PIECE_TOKENS or bool(chunk.checks)
            if length == 1 or (is_short and len(spans) > 1 and (length - 1) * len(spans) <= spare):
                own_spans = (at // SPAN_TOKENS - first_span for at in positions)
                self.last_shares[rows] = [shares + i * len(spans) + span for i, span in enumerate(own_spans)]
                shares, spare = shares + length * len(spans), spare - (length - 1) * len(spans)
            else:
                self.last_shares[rows], spans = -1, range(-1, 0)
            parts = [
                (row + at - positions.start, min(PIECE_TOKENS, alike.stop - at), *fields)
                for alike, fields in self._stretches(chunk, rows, table, start)
                for at in alike[::PIECE_TOKENS]
            ]
            for span in spans:
                for part in parts:
                    pieces += span, *part
            row += length
        self.page_table[: len(table)] = table
        self.pieces[: len(pieces)] = pieces
        return len(pieces) // PIECE_FIELDS

    def load_endings(self, batch: Sequence[SequenceChunk]) -> int:
        """The pages that get half a group in this step. Answers how many they are."""
        assert self.tail
        endings: list[int] = []
        for chunk in batch:
            for index in range(chunk.position // PAGE_TOKENS, (chunk.position + len(chunk.tokens)) // PAGE_TOKENS):
                group, half = divmod(index - 1, 2)
                sources = (self.tail.page(chunk.state, 2 * group + part) for part in range(2))
                endings += chunk.pages[index], half if group > 0 else -1, *sources
        self.endings[: len(endings)] = endings
        return len(endings) // ENDING_FIELDS

    def _pages(self, chunk: SequenceChunk, end: int) -> tuple[int, Sequence[int]]:
        """The first span that the chunk may see, and the pages from there on."""
        if not (ring := self._window):
            return 0, chunk.pages[:end]
        span = ring.shape.kept(chunk.position)[0].start // SPAN_TOKENS
        return span, [ring.page(chunk.state, index) for index in range(span * SPAN_PAGES, end)]

    def _stretches(
        self, chunk: SequenceChunk, rows: slice, table: list[int], start: int
    ) -> Iterator[tuple[range, tuple[int, ...]]]:
        """Adds the tail's pages to the table. Yields tokens that have the same tail, and their pieces' last fields."""
        position, end = chunk.position, chunk.position + len(chunk.tokens)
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
            fields = first_start, start, tail_start, 0, form.first_tokens, form.tail_start(at)
            yield range(max(at, position), min(at + form.grain, end)), fields
