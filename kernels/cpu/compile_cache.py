"""Where compiled kernels are kept between runs."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
def compile_cache(name: str) -> Iterator[None]:
    """One process at a time for each kernel: two that add variants to numba's index at once can get each other's."""
    with ExitStack() as stack:
        with suppress(OSError):  # numba finds another place if it cannot write here
            _folder().mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((_folder() / f"{name}.lock").open("w")), fcntl.LOCK_EX)
        stack.callback(setattr, numba.config, "CACHE_DIR", numba.config.CACHE_DIR)
        numba.config.CACHE_DIR = str(_folder())
        yield
