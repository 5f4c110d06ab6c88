"""Keeps compiled kernels between runs.

Nothing in a file or its name depends on the machine, so the folder can be copied to another one. A file that
is missing, damaged or unwritable only costs a compilation.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from cuda.bindings import nvjitlink
from warmslot.kernels.cache_files import cache_home, read_checked, write_checked

FORMAT_VERSION = 2


@cache
def _sources_digest() -> str:
    cuda = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{version('numba-cuda')} for CUDA {nvjitlink.version()[0]}".encode())
    for source in [*sorted(cuda.rglob("*.py")), *sorted(cuda.parent.glob("*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def folder() -> Path:
    """Returns the folder for the kernels of these sources and these versions of numba-cuda and CUDA."""
    return cache_home() / "cuda" / f"v{FORMAT_VERSION}-{_sources_digest()}"


def _path(name: str) -> Path:
    return folder() / name.replace(" ", "-")


def write(name: str, content: bytes) -> None:
    with suppress(OSError):
        write_checked(_path(name), content)


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Returns what is kept under this name, or else makes it and keeps it."""
    with suppress(OSError):
        if (content := read_checked(_path(name))) is not None:
            return content
    write(name, content := make())
    return content
