"""From PTX to machine code, with no driver, and where both are kept between runs."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from cuda.bindings import nvjitlink

OVERLAP_ARCHITECTURE = 90
"""The first on which a kernel can start before the one ahead of it has ended."""


def entry_name(ptx: str) -> str:
    [name] = re.findall(r"\.entry (\w+)", ptx)
    return name


def assemble(ptx: str, architecture: int) -> tuple[bytes, str]:
    """The cubin, and the assembler's report."""
    if architecture >= OVERLAP_ARCHITECTURE:
        ptx = re.sub(r"\.target sm_\d+", f".target sm_{OVERLAP_ARCHITECTURE}", ptx)
    else:
        ptx = re.sub(r"griddepcontrol\.\w+;", "", ptx)
    options, source = [f"-arch=sm_{architecture}", "-verbose", "-Xptxas=-v", "-no-cache"], ptx.encode()
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        return _output(linker, "linked_cubin"), _output(linker, "info_log").decode()
    except nvjitlink.nvJitLinkError as error:
        raise RuntimeError(f"cannot assemble for sm_{architecture}: {_output(linker, 'error_log').decode()}") from error
    finally:
        nvjitlink.destroy(linker)


def _output(linker: int, name: str) -> bytes:
    output = bytearray(getattr(nvjitlink, f"get_{name}_size")(linker))
    getattr(nvjitlink, f"get_{name}")(linker, output)
    return bytes(output)


@cache
def _folder() -> Path:
    here = Path(__file__).parent
    digest = hashlib.sha256(f"{version('numba-cuda')} {nvjitlink.version()}".encode())
    for source in sorted([*here.glob("*.py"), *here.parent.glob("*.py")]):
        digest.update(source.read_bytes())
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warmslot/cuda" / digest.hexdigest()[:16]


def _cached(name: str, make: Callable[[], bytes]) -> bytes:
    """A cache that cannot be written only costs time."""
    path = _folder() / name.replace(" ", "-")
    with suppress(OSError):
        return path.read_bytes()
    content = make()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)
    return content


def cached_ptx(name: str, make: Callable[[], str]) -> str:
    return _cached(f"{name}.ptx", lambda: make().encode()).decode()


def cached_cubin(name: str, ptx: str, architecture: int) -> bytes:
    """Named after its PTX too, whose entry point has another name in every compilation."""
    digest = hashlib.sha256(ptx.encode()).hexdigest()[:8]
    return _cached(f"{name}.{digest}.sm_{architecture}.cubin", lambda: assemble(ptx, architecture)[0])
