"""LoRA adapters of a matmul, in the form in which both backends apply them.

A row pays only for the adapters whose scale is not 0 for it, and gets the same bits whichever others are loaded. First
it is *shrunk* to a few numbers for each adapter, and those are then *expanded* into the output, a tile at a time.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_ADAPTERS = 64
"""A row has a scale for each of this many adapters."""

BLOCK_RANK = 4
"""Each rank is padded with zeros to blocks of this size."""

TILE_FIELDS = 3
"""A tile has its first block and the end of its blocks, and then the number of blocks in all the tiles before it."""


class LowRank(NamedTuple):
    """One adapter's change of one matrix: `up @ down`, times the adapter's scale in the row's chunk."""

    adapter: int
    rank: int
    rows: int
    read: Callable[[], tuple[NDArray[np.float32], NDArray[np.float32]]]  # down as (rank, columns), up as (rows, rank)
    first: int = 0  # the matrix's first column in the matmul's output


class LowRankLayout:
    """Lays out all the adapters of one matmul. They must be in the order of their first columns."""

    def __init__(self, parts: Sequence[LowRank], columns: int, width: int, tile_columns: int) -> None:
        self._parts, self._columns, self._tile_columns = parts, columns, tile_columns
        blocks = [-(-part.rank // BLOCK_RANK) for part in parts]
        self._starts = [0, *accumulate(blocks)]
        self.owners = np.repeat([part.adapter for part in parts], blocks).astype(np.int32)  # each block's adapter
        self.tiles = np.zeros((-(-width // tile_columns), TILE_FIELDS), np.int32)
        for index in reversed(range(len(parts))):
            self.tiles[self._tiles_of(parts[index]), 0] = self._starts[index]
        for index, part in enumerate(parts):
            self.tiles[self._tiles_of(part), 1] = self._starts[index + 1]
        counts = self.tiles[:, 1] - self.tiles[:, 0]
        self.tiles[:, 2] = np.cumsum(counts) - counts
        self.rank = BLOCK_RANK * len(self.owners)
        self.ups_start = self.rank * columns
        self.size = self.ups_start + int(counts.sum()) * BLOCK_RANK * tile_columns

    def read(self) -> NDArray[np.float16]:
        """Returns the down matrices as (rank, columns), and from `ups_start` on each tile as (its rank, column)."""
        downs = np.zeros((self.rank, self._columns), np.float16)
        ups = np.zeros((self.rank, len(self.tiles) * self._tile_columns), np.float16)
        for part, start in zip(self._parts, self._starts, strict=False):
            (down, up), own = part.read(), slice(BLOCK_RANK * start, BLOCK_RANK * start + part.rank)
            downs[own], ups[own, part.first : part.first + part.rows] = down, up.T
        tiles = zip(np.hsplit(ups, len(self.tiles)), BLOCK_RANK * self.tiles, strict=True)
        return np.concatenate([downs, *(tile[first:end] for tile, (first, end, _) in tiles)], axis=None)

    def _tiles_of(self, part: LowRank) -> slice:
        return slice(part.first // self._tile_columns, -(-(part.first + part.rows) // self._tile_columns))
