"""How a slot's procedures reach devices and the disk, so that they run alike in an actor and in a simulation."""

from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import Identity
from warmslot.engine.commands import Command, DeviceCommands, Loaded
from warmslot.kernels.paging import PAGE_TOKENS

P = ParamSpec("P")
T = TypeVar("T")

MAX_BATCH_BYTES = 32 << 20
"""The most bytes of pages that the device copies between two steps. A buffer for a checkpoint may be larger."""


class KvCacheInfo(NamedTuple):
    """What is known of the KV cache once the device has loaded."""

    identity: Identity
    token_bytes: int
    context_tokens: int
    state_bytes: int = 0  # the largest blob of a state; 0 for a model without state
    checkpoints: int = 0  # the most that one sequence keeps
    disk_bytes: int = 0  # the disk tier's budget
    model_name: str = ""  # for `warmslot cache` to show

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes

    def batch_pages(self, buffer: memoryview) -> int:
        return max(1, min(len(buffer), MAX_BATCH_BYTES) // self.page_bytes)


class Export(Command[Sequence[bytes | memoryview]]):
    """A command that answers with blobs. They come back through the worker's buffer, and last until its next use."""


class Load(Command[Loaded]):
    """A command whose first argument is blobs. They lie back to back from the start of the worker's buffer."""

    def __init__(
        self,
        method: Callable[Concatenate[DeviceCommands, Sequence[memoryview], P], Loaded],
        blobs: Sequence[memoryview],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        self.blobs = blobs
        self.method, self.args, self.kwargs = method, args, kwargs

    def bind(self, device: DeviceCommands) -> Callable[[], Loaded]:
        return lambda: self.method(device, self.blobs, *self.args, **self.kwargs)


class Sleep:
    """A procedure awaits this to be resumed a little later."""

    def __await__(self) -> Generator["Sleep", None, None]:
        yield self


Procedure = Coroutine[Any, Any, None]
"""A coroutine that awaits only commands to the slot's own device, and `Sleep`."""


class SourceReplica(Protocol):
    def ask(self, command: Command[T]) -> T:
        """Returns the answer of another replica's device."""


class TransferWorker(Protocol):
    """Runs procedures one at a time and in order. Their commands arrive after those that the slot has sent."""

    @property
    def store(self) -> DiskStore | None: ...

    @property
    def buffer(self) -> memoryview:
        """The buffer has room for a page and a state at least."""

    def run(self, procedure: Procedure) -> None: ...

    def ask(self, command: Command[T]) -> T:
        """Blocks for the answer, where a procedure cannot await it."""
