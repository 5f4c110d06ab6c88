"""Assembles PTX into machine code, which needs no driver."""

import hashlib
import re

from cuda.bindings import nvjitlink
from warmslot.kernels.cuda.runtime import kernel_cache
from warmslot.kernels.cuda.runtime.compiler import AMPERE, BEFORE_AMPERE, FROM_AMPERE

OVERLAP_ARCHITECTURE = 90
"""The first architecture on which a kernel can start before the previous one has ended."""


def entry_name(ptx: str) -> str:
    [name] = re.findall(r"\.entry (\w+)", ptx)
    return name


def adapted(ptx: str, architecture: int) -> str:
    """Returns the PTX with only the instructions that the architecture has."""
    if architecture < OVERLAP_ARCHITECTURE:
        ptx = re.sub(r"griddepcontrol\.\w+;", "", ptx)
    if architecture < AMPERE:
        return re.sub(rf"{FROM_AMPERE}\n.*\n{BEFORE_AMPERE}", "", ptx)
    target = AMPERE if architecture < OVERLAP_ARCHITECTURE else OVERLAP_ARCHITECTURE
    return re.sub(r"\.target sm_\d+", f".target sm_{target}", ptx)


def assemble(ptx: str, architecture: int) -> tuple[bytes, str]:
    """Returns the cubin and the assembler's report."""
    options = [f"-arch=sm_{architecture}", "-Xptxas=-v", "-no-cache"]
    source = adapted(ptx, architecture).encode()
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


def cached_cubin(name: str, ptx: str, architecture: int) -> bytes:
    return kernel_cache.cached(cubin_name(name, ptx, architecture), lambda: assemble(ptx, architecture)[0])


def cubin_name(name: str, ptx: str, architecture: int) -> str:
    """The name depends on the PTX too, because its entry point is named anew in every compilation."""
    digest = hashlib.sha256(f"{nvjitlink.version()} {ptx}".encode()).hexdigest()[:8]
    return f"{name}.{digest}.sm_{architecture}.cubin"
