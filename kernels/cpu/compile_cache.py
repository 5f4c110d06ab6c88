"""Where compiled kernels are kept between runs."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numba


@cache
def _folder() -> Path:
    """Numba watches only a kernel's own file, so the folder is named after all the sources that kernels draw on."""
    here = Path(__file__).parent
    digest = hashlib.sha256()
    for source in sorted([*here.glob("*.py"), *here.parent.glob("*.py")]):
        digest.update(source.read_bytes())
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warmslot/kernels" / digest.hexdigest()[:16]
    )


@contextmanager
def compile_cache() -> Iterator[None]:
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_folder())
    try:
        yield
    finally:
        numba.config.CACHE_DIR = before
