"""Tells a step where each sequence's exact tail lies, and which pages to fill with groups from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.runtime.kernel import Ints
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.states.rings import Ring

PACK_COUNT, FIRST_PACK, FIRST_ROW = range(3)
PACK_FIELDS = 4
PACKED_PAGE, HALF, SOURCES = range(3)
NO_GROUP = -1


class Tail(NamedTuple):
    """The `TailTable` and the sizes from `KvFormat` as a kernel takes them. `tokens` is 0 if there is no tail."""

    table: Ints
    tokens: int
    grain: int
    first_tokens: int
    is_bf16: int


@device_function
def tail_start(tail: Any, position: Any) -> Any:
    """Computes `KvFormat.tail_start` for a position that the warp shares."""
    return max(tail.first_tokens, position - tail.tokens & -tail.grain)


@device_function
def tail_page(tail: Any, row: Any, position: Any) -> Any:
    """Returns the page that holds a position in the tail of this row's sequence."""
    listed = p.load_int(tail.table, FIRST_ROW + 2 * row + (position >= tail.first_tokens))
    return p.load_int(tail.table, listed + position // PAGE_TOKENS)


def most_packs(rows: int, chunks: int) -> int:
    return rows // PAGE_TOKENS + chunks


class TailTable:
    """Holds the count and the offset of the packs, two offsets for each row, each chunk's pages, and the packs.

    A row's offsets say where its sequence's page 0 is, or would be, listed: for the first tokens, and for the newest. A
    *pack* is a page, which half of its group it gets, and the two pages of the tail that hold the group.
    """

    def __init__(self, kv: KvShape, limits: EngineLimits, ring: Ring, allocate: device.Allocate) -> None:
        self._format, self._ring, rows = kv.format, ring, limits.batch_tokens
        pages = limits.sequences * (kv.tail_ring.state_pages() + 2) + pages_for(rows)
        size = FIRST_ROW + 2 * rows + pages + PACK_FIELDS * most_packs(rows, limits.sequences)
        self._words, is_bf16 = allocate(size, dtype=torch.int32), int(kv.format.tail_type == "bf16")
        self.tail = Tail(self._words, kv.format.tail_tokens, kv.format.grain, kv.format.first_tokens, is_bf16)

    def load(self, batch: Sequence[SequenceChunk]) -> None:
        places: list[int] = []
        pages: list[int] = []
        packs: list[int] = []
        pages_at, firsts = FIRST_ROW + 2 * sum(len(each.tokens) for each in batch), pages_for(self._format.first_tokens)
        for chunk in batch:
            oldest = self._format.tail_start(chunk.position) // PAGE_TOKENS
            places += (pages_at + len(pages), pages_at + len(pages) + firsts - oldest) * len(chunk.tokens)
            pages += (self._ring.page(chunk.state, i) for i in (*range(firsts), *range(oldest, pages_for(chunk.end))))
            for index in range(chunk.position // PAGE_TOKENS, chunk.end // PAGE_TOKENS) if firsts else ():
                group, half = divmod(index - 1, 2)
                sources = (self._ring.page(chunk.state, 2 * group + i) if group > 0 else NO_GROUP for i in range(2))
                packs += chunk.pages[index], half, *sources
        words = [len(packs) // PACK_FIELDS, pages_at + len(pages), *places, *pages, *packs]
        device.upload(self._words, np.array(words, np.int32))
