"""What the driver may ask of a front end, and the messages between them. `driver.py` has the calls in return."""

from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple, Protocol

from warmslot.actors.supervision.retries import Loss
from warmslot.actors.transport.token_server import Credentials
from warmslot.api.http.errors import ApiError
from warmslot.api.http.forwarding import Action, ForwardedRequest, Notes
from warmslot.api.monitoring.activity import Overview
from warmslot.api.resumable.streams import StreamKey
from warmslot.cache.hashes import Identity
from warmslot.engine.messages import RequestFailure
from warmslot.kernels.interface import EngineLimits
from warmslot.models.spec import ModelSpec
from warmslot.settings import Settings

PROCESS_MODULE = "warmslot.api.front_ends.front_end"


class Start(NamedTuple):
    """What a front end's process is started with. It has no secret but that of its link."""

    link: int | Credentials  # an inherited descriptor, or the way to the driver from another node
    listeners: tuple[int, ...] = ()  # inherited descriptors; without any, it listens on its own


class Welcome(NamedTuple):
    settings: Settings  # without the hub's token, which comes with a model that may have to be downloaded
    number: int
    token_host: str  # the address at which devices can reach the front end


class Lease(NamedTuple):
    """Keeps a model awake for one request."""

    key: int  # stands for one loading of the model
    name: str
    adapter_scales: list[float]


class ModelFacts(NamedTuple):
    settings: Settings
    spec: ModelSpec
    template_source: str
    limits: EngineLimits
    identity: Identity
    name: str


class FrontEndCalls(Protocol):
    """A `key` is that of a `Lease`. `lost_devices` has a count for each replica."""

    def start(self, welcome: Welcome) -> Awaitable[list[str]]:
        """Answers once it accepts clients, with its URLs if it listens on its own."""

    def drain(self) -> Awaitable[None]: ...
    def close(self) -> Awaitable[None]: ...
    def report_metrics(self) -> Awaitable[None]: ...
    def overview(self, key: int, tenant: bytes) -> Awaitable[Overview | None]: ...

    def expect_device(self, key: int, replica: int, lost_devices: Sequence[int]) -> Awaitable[Credentials]: ...
    def fail_requests(self, key: int, failures: Sequence[RequestFailure]) -> None: ...
    def close_model(self, key: int, cause: str) -> None: ...
    def lose(self, key: int, request_ids: Sequence[int], loss: Loss, lost_devices: Sequence[int]) -> None: ...

    def has_stream(self, key: StreamKey) -> Awaitable[bool]: ...
    def streams_of(self, tenant: bytes) -> Awaitable[list[dict[str, Any]]]: ...
    def end_stream(self, key: StreamKey, error: ApiError, before: int) -> Awaitable[None]: ...

    def serve(self, request: ForwardedRequest, exchange: int) -> Awaitable[Notes]:
        """Answers another front end's client, through the driver's `respond`."""

    def respond(self, exchange: int, action: Action, arguments: tuple[Any, ...]) -> Awaitable[None]: ...
