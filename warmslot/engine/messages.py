"""What a device exchanges with other processes, besides tokens. Slot actors import this, so it stays light."""

from collections.abc import Sequence
from typing import NamedTuple

from warmslot.cache.paged.outline import Outline
from warmslot.errors import GenerationError, InvalidRequestError, UnavailableError, WarmslotError
from warmslot.requests import EngineOutput


class Lease(NamedTuple):
    """The right to command one KV region. Of two leases on one slot, the greater is the newer."""

    slot_id: int
    incarnation: int  # how many actors the slot has had before this one
    counter: int  # one for each request and slot action


class StaleLeaseError(Exception):
    """The lease has ended, or a newer one has been seen. The command changed nothing."""


class RequestFailure(NamedTuple):
    """Ends a request or a slot action with an error."""

    request_id: int
    cause: str
    is_invalid: bool = False  # the request is at fault
    is_unavailable: bool = False

    def error(self) -> WarmslotError:
        kind = InvalidRequestError if self.is_invalid else UnavailableError if self.is_unavailable else GenerationError
        return kind(self.cause)


class ActionResult(NamedTuple):
    """Ends a slot action that has succeeded."""

    request_id: int
    tokens: int
    bytes: int = 0


class TokenRun(NamedTuple):
    """Stands for consecutive outputs of one request that each add only a token, and are cheaper to handle as one."""

    last: EngineOutput
    tokens: Sequence[int]
    times_ms: Sequence[float]  # each one's `predicted_ms`

    @property
    def request_id(self) -> int:
        return self.last.request_id

    def outputs(self) -> list[EngineOutput]:
        """Only the last has its own `sampler_state`."""
        return [
            self.last._replace(token=token, predicted_ms=ms)
            for token, ms in zip(self.tokens, self.times_ms, strict=True)
        ]

    def first(self, count: int) -> "TokenRun":
        return TokenRun(self.outputs()[count - 1], self.tokens[:count], self.times_ms[:count])


DeviceNews = EngineOutput | TokenRun | RequestFailure | ActionResult


class MemoryUse(NamedTuple):
    """The memory that a model has on one device's machine."""

    gpu_bytes: int = 0
    host_bytes: int = 0  # the weights and the KV pool that lie in RAM
    cache_bytes: int = 0  # the pages and checkpoints in the RAM tier
    untouched_bytes: int = 0  # the part of `host_bytes` that still counts as free, as the pool is not full


class EngineStats(NamedTuple):
    steps: int  # the steps since the device was started
    stepped_sequences: int  # the batch sizes of those steps, summed
    free_pages: int
    cached_pages: int  # the pages in the pool that no slot holds
    held_pages: int  # the pages that slots hold
    tiers: dict[str, tuple[int, int | None]]  # the bytes that each holds and may hold; None for no limit
    prefixes: Outline | None
