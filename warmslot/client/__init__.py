"""The Python API: an async client of the HTTP routes, for a server that it starts or one that is running."""

from warmslot.client.chunks import Chunk, Usage
from warmslot.client.client import Client, connect, start
from warmslot.client.generation import Generation

__all__ = ["Chunk", "Client", "Generation", "Usage", "connect", "start"]
