"""Errors whose message is written for the user."""


class WarmslotError(Exception):
    """The base of every error that Warmslot raises on purpose."""


class StartupError(WarmslotError):
    """The server cannot start. The message is one line that names the cause."""


class NotEnoughMemoryError(StartupError):
    """More devices might do."""


class InvalidRequestError(WarmslotError):
    """The request is at fault. The message names the field or the sizes."""


class GenerationError(WarmslotError):
    """A valid request was lost, for instance with the actor that held it."""


class UnavailableError(GenerationError):
    """No replica can take the request now."""
