"""What every backend offers: it builds a `ModelRunner` from operations, and runs it on batch after batch."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.kv_format import KvFormat, row_bytes
from warmslot.kernels.ops import Buffer
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput

MAX_STEP_DRAFTS = 64
"""Drafted tokens that one step checks, of all its sequences together."""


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
    def input_floats(self) -> int:
        """Of a row of `DeltaNet.x`."""
        return self.channels + self.value_heads * (self.value_size + 2)

    @property
    def layer_floats(self) -> int:
        return (self.taps - 1) * self.channels + self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class EngineLimits:
    """The largest batch and pool that a runner is built for."""

    batch_tokens: int  # at least `sequences`
    sequences: int
    context_tokens: int  # of one sequence
    pages: int
    states: int = 0  # for a model that has any: those of the running sequences, and then copies
    draft_tokens: int = 0  # of one chunk, at most MAX_STEP_DRAFTS

    @property
    def draws(self) -> int:
        """Of one step."""
        return min(self.batch_tokens, self.sequences + min(self.sequences * self.draft_tokens, MAX_STEP_DRAFTS))


@dataclass(frozen=True)
class KvShape:
    """A page holds the keys and values of every paged layer in one piece, so it can be copied or shared as a unit.

    All else that is kept of a sequence is its *state*, which cannot be rewound: that of the recurrent layers, the f16
    keys and values of the ring layers, which hold little more than their window, and the paged layers' exact tail.
    """

    layers: int  # that are paged
    kv_heads: int
    head_size: int
    ring_layers: int = 0
    window: int = 0  # of those
    recurrent: RecurrentShape = RecurrentShape()
    format: KvFormat = KvFormat()  # of the paged layers

    @cached_property
    def has_state(self) -> bool:
        return bool(self.recurrent.layers or self.rings)

    @property
    def ring(self) -> "KvShape":
        """Of the pages that the window layers' ring is made of."""
        return KvShape(self.ring_layers, self.kv_heads, self.head_size)

    @property
    def window_ring(self) -> "RingShape":
        return RingShape(self.ring, window=self.window)

    @property
    def tail_ring(self) -> "RingShape":
        layers, floats = self.layers if self.format.tail_tokens else 0, self.format.tail_type
        pages = KvShape(layers, self.kv_heads, self.head_size, format=KvFormat(floats, floats))
        return RingShape(pages, tail_of=self.format)

    @property
    def rings(self) -> list["RingShape"]:
        """Those that have any layers, in the order of a state's blob."""
        return [ring for ring in (self.window_ring, self.tail_ring) if ring.pages.layers]

    def window_start(self, position: int) -> int:
        """The first token that the one at `position` sees in a ring."""
        return max(0, position - self.window + 1) if self.ring_layers else position

    @property
    def recurrent_bytes(self) -> int:
        return 4 * self.recurrent.layers * self.recurrent.layer_floats

    def state_blob_bytes(self, position: int) -> int:
        return self.recurrent_bytes + sum(ring.blob_bytes(position) for ring in self.rings)

    def largest_state_blob_bytes(self, context_tokens: int) -> int:
        """A tail is longest just before some tokens leave it."""
        return max(map(self.state_blob_bytes, range(max(0, context_tokens - self.format.grain), context_tokens + 1)))

    def states_bytes(self, limits: EngineLimits) -> int:
        """Of all states on the device, if none shared a page."""
        in_rings = sum(ring.pool_pages(limits) * ring.pages.page_bytes for ring in self.rings)
        drafts = limits.sequences * limits.draft_tokens * 4 * self.recurrent.layers * self.recurrent.input_floats
        return limits.states * self.recurrent_bytes + in_rings + drafts

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Of one head of one token: its key, and its value."""
        return row_bytes(self.format.keys, self.head_size, True), row_bytes(self.format.values, self.head_size, False)

    @property
    def token_bytes(self) -> int:
        return self.layers * self.kv_heads * sum(self.row_bytes)

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes


@dataclass(frozen=True)
class RingShape:
    """The newest tokens of a state, for a window or else for a tail. `rings.py` deals out its pages."""

    pages: KvShape
    window: int = 0
    tail_of: KvFormat = KvFormat()

    def kept(self, position: int) -> tuple[range, ...]:
        """The tokens before `position` that the one there sees in it."""
        if self.window:
            return (range(max(0, position - self.window + 1), position),)
        return range(min(position, self.tail_of.first_tokens)), range(self.tail_of.tail_start(position), position)

    def blob_bytes(self, position: int) -> int:
        return sum(map(len, self.kept(position))) * self.pages.token_bytes

    def state_pages(self, draft_tokens: int = 0) -> int:
        """The most that a state holds between steps."""
        if self.window:
            return pages_for(self.window + draft_tokens) + 1
        return pages_for(self.tail_of.first_tokens + self.tail_of.tail_tokens + self.tail_of.grain + draft_tokens)

    def pool_pages(self, limits: EngineLimits) -> int:
        if not self.pages.layers:
            return 0
        of_step = pages_for(limits.batch_tokens) + 2 * limits.sequences
        return max(1, limits.states) * self.state_pages(limits.draft_tokens) + of_step


class Inserted(NamedTuple):
    """Rows that stand in for some tokens' embeddings."""

    indexes: NDArray[np.int32]  # within the chunk, ascending
    rows: NDArray[np.float32]


class SequenceChunk(NamedTuple):
    """Consecutive tokens of one sequence. Decoding is a chunk of one token.

    That one token may be negative: `~i` stands for the token of draw `i` of the step submitted just before, which the
    host has not seen yet. Only a runner with two steps in flight on one device is given such a token.

    Its last `len(checks)` tokens are drafts. They are computed like any others, and each has a draw at the row before.
    Until its state next changes, that state may be advanced, copied or read from the position of any draft or from the
    chunk's end, which is how drafts are rejected. Only the first `EngineLimits.sequences` states take drafts.
    """

    tokens: Sequence[int]
    position: int  # of the first of them
    pages: Sequence[int]  # of the sequence, from its start to the last of them
    draw: SamplerInput | None = None  # how to sample the token that follows, if it is wanted
    state: int = 0  # which one it advances; that has seen just the tokens before `position`, or anything if that is 0
    inserted: Inserted | None = None
    coordinates: NDArray[np.int32] | None = None  # (tokens, 3), for RoPE with axes
    checks: Sequence[SamplerInput] = ()  # fewer than its tokens, and none without `draw`

    @property
    def draws(self) -> tuple[SamplerInput, ...]:
        """One for each of its last rows."""
        return (*self.checks, self.draw) if self.draw else ()


KvBlob = bytes | memoryview
"""KV outside the pool, alike on every backend: the rows of `kv_codec.py`, as [token][layer][key, value][head]."""


class ModelRunner(ABC):
    """Steps, and the calls that read or write pages and states, take effect in the order in which they are made.

    A `submit` or `collect` that raises leaves its step over.
    """

    numerics: str
    """Names the arithmetic: runners that agree in it compute the same KV from the same weights and tokens."""

    has_short_sums = False
    """Whether it rounds the input of a Q8_0 matmul for 16-bit sums, which its reference must then do too."""

    steps_in_flight: int
    """How many steps may be submitted and not yet collected."""

    is_staged = False
    """Whether those are worked on at once, by one device each. It then takes no token that the host has not seen."""

    last_step_s: float
    """How long the device worked on the step last collected, without the time that it queued or lay finished."""

    @abstractmethod
    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        """Starts a step that writes the chunks' KV. It keeps no reference to them, as their lists go on changing."""

    @abstractmethod
    def collect(self) -> list[SamplerOutput]:
        """Waits for the oldest step in flight, and answers its draws, in order."""

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        """Runs the `HiddenStates` operation for the step just submitted.

        Answers with what reads a row for each of that step's tokens, once it has been collected.
        """
        raise NotImplementedError

    def propose(self, heads: Sequence[SequenceChunk], lengths: Sequence[int]) -> list[list[int]]:
        """Drafts up to so many tokens after each chunk, if the runner has a model to draft with.

        Each has its sequence's one pending token, the draw after that, and pages for the drafts too. No step is in
        flight. It changes no sequence, so the step that follows may take any part of a draft, or leave it out.
        """
        return [[] for _ in heads]

    def run(self, batch: Sequence[SequenceChunk]) -> list[SamplerOutput]:
        """A whole step, with no other in flight."""
        self.submit(batch)
        return self.collect()

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read_rows(self, page: int, count: int) -> bytes:
        """The blob of the page's first tokens. A grouped side is all zeros unless those are the whole page."""

    @abstractmethod
    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        """Writes the blob's tokens from `offset` on, and keeps no reference to it.

        Their keys are rotated to lie `shift` positions later than they were computed for; 0 keeps every bit.
        A format with a tail takes no shift.
        """

    def copy_state(self, source: int, target: int, position: int) -> None:
        """`position` is how many tokens the state has seen, here and below."""
        raise NotImplementedError

    def read_state(self, state: int, position: int) -> bytes:
        """Its blob, alike on every backend.

        For each recurrent layer, in little-endian f32: the convolution's last inputs as [token][channel], oldest first,
        and S as [value head][key channel][value channel]. Then, for each ring, the `KvBlob` of the tokens it keeps.
        """
        raise NotImplementedError

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        """Keeps no reference to the blob."""
        raise NotImplementedError

    @abstractmethod
    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        """A copy of the first rows, as the last run left them."""

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        """Fills the first rows: of an input that no operation writes, or to check an operation on its own."""

    def check(self) -> None:  # noqa: B027 - most have no other process
        """Raises DeviceLostError if a process that it needs has died."""

    @abstractmethod
    def close(self) -> None: ...


class BlockingRunner(ModelRunner):
    """One that computes on the caller's time, so that nothing is gained by submitting ahead."""

    steps_in_flight = 1

    @abstractmethod
    def compute(self, batch: Sequence[SequenceChunk]) -> list[SamplerOutput]: ...

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        started_at = time.perf_counter()
        self._answers = self.compute(batch)
        self.last_step_s = time.perf_counter() - started_at

    def collect(self) -> list[SamplerOutput]:
        return self._answers
