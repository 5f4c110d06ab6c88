"""How a slot's logic reaches the device and the disk, so that it runs alike in an actor and in a simulation."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from warmslot.cache.hashes import Identity
from warmslot.kernels.paging import PAGE_TOKENS

if TYPE_CHECKING:
    from warmslot.cache.disk.store import DiskStore
    from warmslot.engine.commands import DeviceCommands

MAX_BATCH_BYTES = 32 << 20
"""Of pages that the device copies between two steps, though a buffer that must hold a checkpoint may be larger."""


class KvCacheInfo(NamedTuple):
    """What is known once the device has loaded."""

    identity: Identity
    token_bytes: int
    context_tokens: int
    state_bytes: int = 0  # of the largest blob of a state; 0 for a model without any
    checkpoints: int = 0  # of one sequence
    disk_bytes: int = 0  # the disk tier's budget

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes

    def batch_pages(self, buffer: memoryview) -> int:
        return max(1, min(len(buffer), MAX_BATCH_BYTES) // self.page_bytes)


class ReplacedError(Exception):
    """The slot actor that made a call has a successor."""


class Call(NamedTuple):
    """Of a method of the device's `DeviceCommands`."""

    method: str
    arguments: tuple[Any, ...]
    source_replica: Any = None  # another replica's device, if the call is for that one
    sender: tuple[int, int] | None = None  # the slot's id and incarnation, on a call to its own device

    def apply(self, commands: "DeviceCommands") -> Any:
        return getattr(commands, self.method)(*self.arguments)


def call(method: Callable[..., object], *arguments: object, source_replica: object = None) -> Call:
    return Call(method.__name__, arguments, source_replica)


Procedure = Generator[Call | None, Any, None]
"""Yields a call and is sent its answer, or yields None to be resumed a little later."""


class TransferWorker(Protocol):
    """Runs procedures one at a time and in order. Their calls arrive after the commands that the slot has sent."""

    @property
    def store(self) -> "DiskStore | None": ...

    @property
    def buffer(self) -> memoryview:
        """Has room for a page and a state at least. The blobs of a `load` lie back to back from its start."""

    def run(self, procedure: Procedure) -> None: ...

    def ask(self, call: Call) -> Any:
        """For a procedure that cannot yield where it stands."""
