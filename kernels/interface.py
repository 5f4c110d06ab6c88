"""What every backend offers: it builds a `Program` from operations, and runs it on one batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.draws import Draw, Drawn
from warmslot.kernels.ops import Buffer

PAGE_TOKENS = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class KvShape:
    """A page holds f16 keys and values of every layer in one piece, so it can be copied or shared as a unit."""

    layers: int
    kv_heads: int
    head_size: int

    @property
    def page_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * PAGE_TOKENS * self.head_size * 2


@dataclass(frozen=True)
class Capacity:
    """The largest batch and pool that a program is built for."""

    batch_tokens: int  # at least `sequences`
    sequences: int
    context_tokens: int  # of one sequence
    pages: int


class Segment(NamedTuple):
    """Consecutive tokens of one sequence. Decoding is a segment of one token."""

    tokens: Sequence[int]
    position: int  # of the first of them
    pages: Sequence[int]  # of the sequence, from its start to the last of them
    draw: Draw | None = None  # how to sample the token that follows, if it is wanted


class Program(Protocol):
    def run(self, batch: Sequence[Segment]) -> list[Drawn]:
        """Writes the segments' KV and answers their draws, in order."""

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        """A copy of the first rows, as the last run left them."""

    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        """Fills the first rows, so that an operation can be checked on its own."""

    def close(self) -> None: ...
