"""What a device tells the front end besides tokens. Slot actors import this, so it stays light."""

from typing import NamedTuple

from warmslot.errors import GenerationError, InvalidRequestError, UnavailableError, WarmslotError
from warmslot.requests import EngineOutput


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


DeviceNews = EngineOutput | RequestFailure | ActionResult
