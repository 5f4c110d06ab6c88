"""What every backend offers: it builds a `Program` from operations, and runs it on batch after batch."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.draws import Draw, Drawn
from warmslot.kernels.ops import Buffer
from warmslot.kernels.paging import PAGE_TOKENS, pages_for


@dataclass(frozen=True)
class RecurrentShape:
    layers: int = 0
    key_heads: int = 0
    key_size: int = 0  # a multiple of 16, as is value_size
    value_heads: int = 0
    value_size: int = 0
    taps: int = 1  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def layer_floats(self) -> int:
        return (self.taps - 1) * self.channels + self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class KvShape:
    """A page holds f16 keys and values of every paged layer in one piece, so it can be copied or shared as a unit.

    What the other layers keep of a sequence is its *state*, which cannot be rewound: that of the recurrent layers, and
    the keys and values of the ring layers, which hold little more than their window.
    """

    layers: int  # that are paged
    kv_heads: int
    head_size: int
    ring_layers: int = 0
    window: int = 0  # of those
    recurrent: RecurrentShape = RecurrentShape()

    @property
    def has_state(self) -> bool:
        return bool(self.ring_layers or self.recurrent.layers)

    @property
    def ring(self) -> "KvShape":
        """Of the pages that a ring is made of."""
        return KvShape(self.ring_layers, self.kv_heads, self.head_size)

    def ring_pages(self, batch_tokens: int) -> int:
        """Of one state. The page of position p is the ring's (p // PAGE_TOKENS) % ring_pages."""
        return pages_for(self.window + batch_tokens) + 1 if self.ring_layers else 0

    def window_start(self, position: int) -> int:
        """The first token that the one at `position` sees in a ring."""
        return max(0, position - self.window + 1) if self.ring_layers else position

    @property
    def recurrent_bytes(self) -> int:
        return 4 * self.recurrent.layers * self.recurrent.layer_floats

    def state_image_bytes(self, position: int) -> int:
        return self.recurrent_bytes + (position - self.window_start(position)) * self.ring.token_bytes

    def state_bytes(self, batch_tokens: int) -> int:
        """Of one state on the device."""
        return self.recurrent_bytes + self.ring_pages(batch_tokens) * self.ring.page_bytes

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * 2

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes


@dataclass(frozen=True)
class Capacity:
    """The largest batch and pool that a program is built for."""

    batch_tokens: int  # at least `sequences`
    sequences: int
    context_tokens: int  # of one sequence
    pages: int
    states: int = 0  # for a model that has any: those of the running sequences, and copies


class Inserted(NamedTuple):
    """Rows that stand in for some tokens' embeddings."""

    indexes: NDArray[np.int32]  # within the segment, ascending
    rows: NDArray[np.float32]


class Segment(NamedTuple):
    """Consecutive tokens of one sequence. Decoding is a segment of one token.

    That one token may be negative: `~i` stands for the token of draw `i` of the step submitted just before, which the
    host has not seen yet. Only a program with two steps in flight is given such a token.
    """

    tokens: Sequence[int]
    position: int  # of the first of them
    pages: Sequence[int]  # of the sequence, from its start to the last of them
    draw: Draw | None = None  # how to sample the token that follows, if it is wanted
    state: int = (
        0  # which one it advances; that has seen exactly the tokens before `position`, or anything if that is 0
    )
    inserted: Inserted | None = None
    coordinates: NDArray[np.int32] | None = None  # (tokens, 3), for RoPE with axes


Image = bytes | memoryview
"""KV outside the pool, alike on every backend: little-endian f16, as [token][layer][key, value][head][channel]."""


class Program(ABC):
    """Steps, and the calls that read or write pages and states, take effect in the order in which they are made.

    A `submit` or `collect` that raises leaves its step over.
    """

    numerics: str
    """Names the arithmetic: programs that agree in it compute the same KV from the same weights and tokens."""

    has_short_sums = False
    """Whether it rounds the input of a Q8_0 matmul for 16-bit sums, which its twin must then do too."""

    steps_in_flight: int
    """How many steps may be submitted and not yet collected: 1 or 2."""

    last_step_s: float
    """How long the device worked on the step last collected, without the time that it queued or lay finished."""

    @abstractmethod
    def submit(self, batch: Sequence[Segment]) -> None:
        """Starts a step that writes the segments' KV. It keeps no reference to them, as their lists go on changing."""

    @abstractmethod
    def collect(self) -> list[Drawn]:
        """Waits for the oldest step in flight, and answers its draws, in order."""

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        """Runs the `HiddenStates` operation for the step just submitted.

        Answers with what reads a row for each of that step's tokens, once it has been collected.
        """
        raise NotImplementedError

    def run(self, batch: Sequence[Segment]) -> list[Drawn]:
        """A whole step, with no other in flight."""
        self.submit(batch)
        return self.collect()

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read_rows(self, page: int, count: int) -> bytes:
        """The image of the page's first tokens."""

    @abstractmethod
    def write_rows(self, page: int, offset: int, image: Image, shift: int = 0) -> None:
        """Writes the image's tokens from `offset` on, and keeps no reference to it.

        Their keys are rotated to lie `shift` positions later than they were computed for; 0 keeps every bit.
        """

    def copy_state(self, source: int, target: int, position: int) -> None:
        """`position` is how many tokens the state has seen, here and below."""
        raise NotImplementedError

    def read_state(self, state: int, position: int) -> bytes:
        """Its image, alike on every backend.

        For each recurrent layer, in little-endian f32: the convolution's last inputs as [token][channel], oldest first,
        and S as [value head][key channel][value channel]. Then the `Image` of the ring layers from `window_start` on.
        """
        raise NotImplementedError

    def write_state(self, state: int, position: int, image: Image) -> None:
        """Keeps no reference to the image."""
        raise NotImplementedError

    @abstractmethod
    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        """A copy of the first rows, as the last run left them."""

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        """Fills the first rows, so that an operation can be checked on its own."""

    @abstractmethod
    def close(self) -> None: ...


class BlockingProgram(Program):
    """One that computes on the caller's time, so that nothing is gained by submitting ahead."""

    steps_in_flight = 1

    @abstractmethod
    def compute(self, batch: Sequence[Segment]) -> list[Drawn]: ...

    def submit(self, batch: Sequence[Segment]) -> None:
        started_at = time.perf_counter()
        self._answers = self.compute(batch)
        self.last_step_s = time.perf_counter() - started_at

    def collect(self) -> list[Drawn]:
        return self._answers
