"""Keeps compiled kernels between runs.

Nothing in a file or its name depends on the machine, so the folder can be copied to another one. A file holds the
SHA-256 of its content and then the content. One that is missing, damaged or unwritable only costs a compilation.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

FORMAT_VERSION = 2
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def _sources_digest() -> str:
    here = Path(__file__).parent
    digest = hashlib.sha256(version("numba-cuda").encode())
    for source in [*sorted(here.glob("*.py")), *sorted(here.parent.glob("*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def cache_home() -> Path:
    home = os.path.expanduser("~")  # noqa: PTH111 (`Path.home` raises for a user who has none)
    return Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache") / "warmslot"


def folder() -> Path:
    """Returns the folder for the kernels of these sources and this version of numba-cuda."""
    return cache_home() / "cuda" / f"v{FORMAT_VERSION}-{_sources_digest()}"


def _path(name: str) -> Path:
    return folder() / name.replace(" ", "-")


def write(name: str, content: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:  # a temporary file would be its owner's alone
            (written := Path(scratch, "entry")).write_bytes(hashlib.sha256(content).digest() + content)
            written.replace(_path(name))


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Returns what is kept under this name, or else makes it and keeps it."""
    with suppress(OSError):
        stored = _path(name).read_bytes()
        if hashlib.sha256(content := stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return content
    write(name, content := make())
    return content
