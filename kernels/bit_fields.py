"""Says where in a block of bytes some small integers lie, and reads and writes them there."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Addresses = NDArray[np.int64]
"""Places of bits. Bit b of byte n, from the low end, is at 8 n + b."""


def addresses(byte_count: int) -> Addresses:
    """Returns a row of eight addresses for each byte. Slicing and reshaping it describes a format."""
    return np.arange(8 * byte_count).reshape(byte_count, 8)


def planes(stored: Addresses, width: int, run: int = 1) -> Addresses:
    """Cuts bytes into values of `width` bits. Each `run` bytes give all their lowest values, then their next ones."""
    return stored.reshape(-1, run, 8 // width, width).swapaxes(1, 2).reshape(-1, width)


@dataclass(frozen=True, eq=False)
class Field:
    """Some integers of one width. Each stands for `step * number - zero`, where its number is unsigned."""

    bits: Addresses  # (values, width), lowest bit first
    zero: int = 0
    step: int = 1
    is_signed: bool = False  # it is stored in two's complement, so its number has the top bit flipped

    @property
    def count(self) -> int:
        return len(self.bits)

    @property
    def width(self) -> int:
        return self.bits.shape[1]

    @cached_property
    def parts(self) -> list[tuple[int, int]]:
        """The ranges of a number's bits that lie side by side within one byte, for every value."""
        is_cut = ((np.diff(self.bits) != 1) | (self.bits[:, 1:] % 8 == 0)).any(0)
        return list(pairwise(sorted({0, self.width, *(np.flatnonzero(is_cut) + 1).tolist()})))

    def numbers(self, blocks: NDArray[np.uint8]) -> NDArray[np.unsignedinteger]:
        """Reads the numbers from blocks that lie along the last axis."""
        found = np.zeros((*blocks.shape[:-1], self.count), np.min_scalar_type((1 << self.width) - 1))
        for first, end in self.parts:
            byte, shift = np.divmod(self.bits[:, first], 8)
            part = blocks.take(byte, -1) >> shift.astype(np.uint8) & (1 << end - first) - 1
            found |= part.astype(found.dtype) << first
        found ^= self._flipped
        return found

    def values(self, blocks: NDArray[np.uint8]) -> NDArray[np.int32]:
        return self.step * self.numbers(blocks).astype(np.int32) - self.zero

    def write(self, blocks: NDArray[np.uint8], numbers: NDArray[np.integer]) -> None:
        """Is the inverse of `numbers`. It is too slow for a loader."""
        stored = np.broadcast_to(numbers, (*blocks.shape[:-1], self.count)).astype(np.int64) ^ self._flipped
        for first, end in self.parts:
            mask = (1 << end - first) - 1
            for index, address in enumerate(self.bits[:, first].tolist()):
                byte, shift = divmod(address, 8)
                others = blocks[..., byte] & 255 - (mask << shift)
                blocks[..., byte] = others | (stored[..., index] >> first & mask) << shift

    @property
    def _flipped(self) -> int:
        return 1 << self.width - 1 if self.is_signed else 0
