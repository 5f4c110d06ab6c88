"""Warmslot, an LLM inference server. `__all__` is the whole public API.

Every actor imports this module, so the client is loaded only when it is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from warmslot.errors import GenerationError, InvalidRequestError, StartupError, WarmslotError

if TYPE_CHECKING:
    from warmslot.client import Chunk, Client, Generation, Usage, connect, start

__all__ = [
    "Chunk",
    "Client",
    "Generation",
    "GenerationError",
    "InvalidRequestError",
    "StartupError",
    "Usage",
    "WarmslotError",
    "connect",
    "start",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("warmslot.client"), name)
