"""Errors whose message is written for the user."""

ERROR_PREFIX = "warmslot: error: "
"""The command starts its one line of error with this, and the client looks for it in a server's log."""


class WarmslotError(Exception):
    """The base of every error that Warmslot raises on purpose."""


class StartupError(WarmslotError):
    """The server cannot start. The message is one line that names the cause."""


class NotEnoughMemoryError(StartupError):
    """The model does not fit in memory, though it might if it were split over more devices."""

    def __init__(self, message: str, missing_bytes: int = 0, is_on_gpu: bool = False) -> None:
        super().__init__(message)
        self.missing_bytes, self.is_on_gpu = missing_bytes, is_on_gpu


class OnlyDraftsError(StartupError):
    """What was opened as a model can only draft for another one."""


class InvalidRequestError(WarmslotError):
    """The request is at fault. The message names the field or the sizes."""


class GenerationError(WarmslotError):
    """A valid request was lost, for instance with the actor that held it."""


class UnavailableError(GenerationError):
    """No replica can take the request now."""
