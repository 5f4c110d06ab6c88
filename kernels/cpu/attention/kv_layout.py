"""Describes a page: layer by layer and head by head, the keys and then the values. Sizes count 16-bit words.

A *side* is one head's keys or values. It is the matrix by which attention multiplies, as (terms, lanes): keys are
(channels, tokens), and values (tokens, channels). A float side is just that. A quantised side has its codes
(`kv_codes.py`), and then f16 factors:

    q8_0, q4_0     for each 32 channels, the tokens' scales
    KVarN keys     the tokens' gains; then the channels' steps in a group's first page, and their lows in its second
    KVarN values   the tokens' steps and their lows; then the page's part of the channels' gains
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.kv_format import BLOCK_CHANNELS, KvType, code_bits, is_grouped, row_bytes
from warmslot.kernels.paging import PAGE_TOKENS


@dataclass(frozen=True)
class Side:
    """The layout of one head's keys or values."""

    kind: KvType
    head_size: int
    is_key: bool

    @property
    def row_words(self) -> int:
        return row_bytes(self.kind, self.head_size, self.is_key) // 2

    @property
    def bits(self) -> int:
        return code_bits(self.kind)

    @property
    def square(self) -> int:
        return 16 if self.head_size % 32 else 32

    def code_places(self) -> NDArray[np.int32]:
        """Returns each channel's first bit in a row of a blob."""
        channels = np.arange(self.head_size, dtype=np.int32)
        if is_grouped(self.kind):
            return channels * self.bits
        block, index = np.divmod(channels, BLOCK_CHANNELS)
        inside = 8 * index if self.bits == 8 else 8 * (index % 16) + 4 * (index // 16)
        return block * (16 + BLOCK_CHANNELS * self.bits) + 16 + inside

    def factor_places(self) -> NDArray[np.int32]:
        """Returns for each f16 factor: its word in a blob's row, its word in the side for token 0, and its stride."""
        codes = self.head_size * self.bits // 16
        count, start = self.row_words - codes, PAGE_TOKENS * codes
        if not is_grouped(self.kind):
            return np.array([(i * self.row_words // count, start + i * PAGE_TOKENS, 1) for i in range(count)], "i")
        own = 1 if self.is_key else 2
        places = [(codes + i, start + i * PAGE_TOKENS, 1) for i in range(own)]
        places += [(codes + own + i, start + own * PAGE_TOKENS + i, count - own) for i in range(count - own)]
        return np.array(places, "i")
