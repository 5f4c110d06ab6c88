"""The interface of every backend: a `ModelRunner` is built from operations, and runs them on batch after batch."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.low_rank import MAX_ADAPTERS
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
    image_room: int = 0  # the part of `batch_tokens` that is there only for an image that must be computed in one step
    scored_tokens: int = 0  # the most prompt tokens whose logprobs one step computes

    @property
    def draws(self) -> int:
        """The most tokens that one step samples."""
        drafts = min(self.sequences * self.draft_tokens, MAX_STEP_DRAFTS)
        return min(self.batch_tokens, self.sequences + drafts + self.scored_tokens)


class Inserted(NamedTuple):
    """Rows that replace the embeddings of some tokens, such as an image's or those from an earlier pipeline stage."""

    indexes: NDArray[np.int32]  # of the tokens within the chunk, ascending
    rows: NDArray[np.float32]


class SequenceChunk(NamedTuple):
    """Consecutive tokens of one sequence: a piece of a chunked prefill, or the one token of a decode step.

    That one token may be negative: `~i` stands for the token of draw `i` of the step submitted just before, which the
    host has not seen yet. Only a runner with two steps in flight on one device is given such a token,
    or a draw with `unseen`.

    The last `len(checks)` tokens are drafts. They are computed like any others, and each is verified by a draw at the
    row before it. Until the state next changes, it may be advanced, copied or read from the position of any draft or
    from the chunk's end, which is how drafts are rejected. Only the first `EngineLimits.sequences` states take drafts.
    """

    tokens: Sequence[int]
    position: int  # the position of the first token
    pages: Sequence[int]  # the sequence's pages, from its start to the chunk's end
    draw: SamplerInput | None = None  # how to sample the token that follows, if it is wanted
    state: int = 0  # the state to advance, which has seen just the tokens before `position` unless that is 0
    inserted: Inserted | None = None
    coordinates: NDArray[np.int32] | None = None  # (tokens, 3), for RoPE with axes and for `LookUp`
    checks: Sequence[SamplerInput] = ()  # the draws that verify drafts: fewer than the tokens, none without `draw`
    two_way_end: int = 0  # if it starts in an image whose tokens see each other: that image's end, which it must reach
    scoring: Sequence[SamplerInput] = ()  # with `draw` and without drafts: the draws of the rows just before the last
    adapters: Sequence[float] = ()  # the scale of each LoRA adapter; those beyond its end have 0

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def draws(self) -> tuple[SamplerInput, ...]:
        """The draws of the chunk's last rows, in order."""
        return (*self.scoring, *self.checks, self.draw) if self.draw else ()


def sampled_chunks(batch: Sequence[SequenceChunk]) -> list[SequenceChunk]:
    """Cuts a batch down to the tokens that have a draw, which are the rows of a `sampled_only` buffer."""
    return [
        each._replace(tokens=each.tokens[-count:], position=each.end - count, inserted=None, two_way_end=0)
        for each in batch
        if (count := len(each.draws))
    ]


def adapter_scales(batch: Sequence[SequenceChunk], sampled_only: bool) -> NDArray[np.float32]:
    """Returns the adapters' scales for each row of a step, or for each row that has a draw."""
    scales = np.zeros((len(batch), MAX_ADAPTERS), np.float32)
    for own, chunk in zip(scales, batch, strict=True):
        own[: len(chunk.adapters)] = chunk.adapters
    return scales.repeat([len(chunk.draws if sampled_only else chunk.tokens) for chunk in batch], 0)


KvBlob = bytes | memoryview
"""Serialised KV, alike on every backend: the rows of `kv_codec.py`, as [token][layer][key, value][head]."""


class QueuedBlob:
    """A blob that may still be on its way from a device."""

    def __init__(self, size: int, wait: Callable[[], KvBlob]) -> None:
        self._size = size
        self._blob: KvBlob | Callable[[], KvBlob] = wait

    def __len__(self) -> int:
        return self._size

    def result(self) -> KvBlob:
        if callable(self._blob):
            self._blob = self._blob()
        return self._blob


def arrived(blob: KvBlob | QueuedBlob) -> KvBlob:
    return blob.result() if isinstance(blob, QueuedBlob) else blob


class KvStore(ABC):
    """Holds KV pages and sequences' states."""

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read_rows(self, page: int, count: int) -> bytes:
        """Returns the blob of the page's first tokens. A KVarN side is all zeros unless those fill the page."""

    def queue_read(self, page: int, count: int) -> bytes | QueuedBlob:
        """Reads as `read_rows` does, but need not wait for the device. The page may be written again at once."""
        return self.read_rows(page, count)

    @abstractmethod
    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        """Writes the blob's tokens from `offset` on, and keeps no reference to it.

        The keys are rotated to lie `shift` positions later than they were computed for; 0 keeps every bit.
        A format with a tail takes no shift.
        """

    def copy_state(self, source: int, target: int, position: int) -> None:
        """Copies a state. Here and below, `position` is the number of tokens that the state has seen."""
        raise NotImplementedError

    def read_state(self, state: int, position: int) -> bytes:
        """Returns the state's blob, which has the same format on every backend.

        For each recurrent layer, in little-endian f32: the convolution's last inputs as [token][channel], oldest first,
        and S as [value head][key channel][value channel]. Then the rows of the history, oldest first, with zeros for
        those before the sequence's start. Then, for each ring, the `KvBlob` of the tokens it keeps.
        """
        raise NotImplementedError

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        """Replaces the state, and keeps no reference to the blob."""
        raise NotImplementedError

    def check(self) -> None:  # noqa: B027 - most stores have no other process
        """Raises DeviceLostError if a process that it needs has died."""


class ModelRunner(KvStore):
    """Runs a model's steps, and holds its KV pages and its sequences' states.

    Steps, and the calls that read or write pages and states, take effect in the order in which they are made.
    If `submit` or `collect` raises, that step is over.
    """

    numerics: str
    """Names the arithmetic: runners that agree in it compute the same KV from the same weights and tokens."""

    has_short_sums = False
    """Whether it rounds the input of a Q8_0 matmul for 16-bit sums, which the reference must then do too."""

    steps_in_flight: int
    """How many steps may be submitted and not yet collected."""

    is_pipeline_parallel = False
    """Whether the steps in flight are on different devices at once. Such a runner takes no negative token."""

    step_sizes: Sequence[int] = ()
    """The numbers of rows, ascending, that the device computes with little waste. Empty if any is as good."""

    last_step_s: float
    """How long the device worked on the step last collected, without the time that it queued or lay finished."""

    @abstractmethod
    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        """Starts a step that writes the chunks' KV. It keeps no reference to the chunks, whose lists go on changing."""

    def submit_forward(self, batch: Sequence[SequenceChunk]) -> None:
        """Starts a step as `submit` does, but for its sampling, so that draws which need the host can come later.

        The chunks' draws only mark the rows to sample. Only a runner that takes negative tokens is asked for this.
        """
        raise NotImplementedError

    def submit_draws(self, draws: Sequence[SamplerInput]) -> None:
        """Completes the step of `submit_forward`, which must happen before another step is submitted."""
        raise NotImplementedError

    @abstractmethod
    def collect(self) -> list[SamplerOutput]:
        """Waits for the oldest step in flight, and returns the outputs of its draws in order."""

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        """Runs the `HiddenStates` operation for the step just submitted.

        Returns a function that gives a row for each of that step's tokens, once the step has been collected.
        """
        raise NotImplementedError

    def propose(self, chunks: Sequence[SequenceChunk], lengths: Sequence[int]) -> list[list[int]]:
        """Drafts up to `lengths[i]` tokens after each chunk, if the runner has a model to draft with.

        Each chunk has its sequence's pending token, the draw after that, and pages for the drafts too. No step may be
        in flight. No sequence changes, so the step that follows may take any part of a draft, or leave it out.
        """
        return [[] for _ in chunks]

    def run(self, batch: Sequence[SequenceChunk]) -> list[SamplerOutput]:
        """Runs a whole step. No other may be in flight."""
        self.submit(batch)
        return self.collect()

    @abstractmethod
    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        """Returns a copy of the buffer's first rows, as the last step left them."""

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        """Fills the buffer's first rows, to give an input that no operation writes or to check one operation."""

    @abstractmethod
    def close(self) -> None: ...


class BlockingRunner(ModelRunner):
    """A runner that computes on the caller's thread, so nothing is gained by submitting ahead."""

    steps_in_flight = 1

    @abstractmethod
    def compute(self, batch: Sequence[SequenceChunk]) -> list[SamplerOutput]: ...

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        started_at = time.perf_counter()
        self._outputs = self.compute(batch)
        self.last_step_s = time.perf_counter() - started_at

    def collect(self) -> list[SamplerOutput]:
        return self._outputs
