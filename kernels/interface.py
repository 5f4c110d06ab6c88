"""What every backend offers: it builds a `ModelRunner` from operations, and runs it on batch after batch."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.ops import Buffer
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput

MAX_STEP_DRAFTS = 64
"""The most draft tokens that one step verifies, over all its sequences."""


@dataclass(frozen=True)
class EngineLimits:
    """The largest batch and pool that a runner is built for."""

    batch_tokens: int  # at least `sequences`
    sequences: int
    context_tokens: int  # the longest sequence
    pages: int
    states: int = 0  # one for each running sequence, and then the copies; 0 if the model has no state
    draft_tokens: int = 0  # the most in one chunk, up to MAX_STEP_DRAFTS

    @property
    def draws(self) -> int:
        """The most tokens that one step samples."""
        return min(self.batch_tokens, self.sequences + min(self.sequences * self.draft_tokens, MAX_STEP_DRAFTS))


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

    is_pipeline_parallel = False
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
