"""Compiles every kernel to machine code, with no GPU or driver, and finds what would make one slow."""

import importlib
import pkgutil
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

from warmslot.kernels import cuda
from warmslot.kernels.cuda.runtime import kernel_cache, toolchain
from warmslot.kernels.cuda.runtime.compiler import AMPERE, OLDEST_ARCHITECTURE, SIMULATED
from warmslot.kernels.cuda.runtime.kernel import DECLARED, Kernel


class Report(NamedTuple):
    kernel: str
    architecture: int
    registers: int
    spilled_bytes: int  # a thread's local memory: register spills, and arrays indexed at run time
    hot_float64: int  # the number of float64 instructions in loops

    @property
    def faults(self) -> list[str]:
        counts = {"bytes of spills": self.spilled_bytes, "float64 instructions in a hot loop": self.hot_float64}
        return [f"{count} {what}" for what, count in counts.items() if count]


def shipped_kernels() -> list[Kernel]:
    for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}."):
        importlib.import_module(module.name)
    return [kernel for kernel in DECLARED if kernel.is_shipped]


def check(architectures: Iterable[int], kernels: Iterable[Kernel] | None = None, workers: int = 1) -> Iterator[Report]:
    """Yields a report for each kernel, by default every shipped one, on each architecture (90 means sm_90).

    The compiled kernels stay in the kernel cache.
    """
    architectures = list(architectures)
    if SIMULATED:
        raise RuntimeError("nothing can be compiled while NUMBA_ENABLE_CUDASIM is set")
    if min(architectures) < OLDEST_ARCHITECTURE:
        raise RuntimeError(f"the kernels need sm_{OLDEST_ARCHITECTURE} or newer")
    indexes = [DECLARED.index(kernel) for kernel in (shipped_kernels() if kernels is None else kernels)]
    # numba compiles under one lock, so threads would not help. A forked process already has the kernels.
    with ProcessPoolExecutor(min(workers, len(indexes)), get_context("fork")) as compilers:
        for reports in compilers.map(partial(_reports, architectures), indexes):
            yield from reports


def _reports(architectures: list[int], index: int) -> list[Report]:
    ptx = DECLARED[index].to_ptx()
    oldest = AMPERE if ".bf16.bf16" in ptx else OLDEST_ARCHITECTURE  # older GPUs hold bf16 weights as f16
    return [_report(DECLARED[index], ptx, architecture) for architecture in architectures if architecture >= oldest]


def _report(kernel: Kernel, ptx: str, architecture: int) -> Report:
    cubin, log = toolchain.assemble(ptx, architecture)
    if kernel.is_shipped:
        kernel_cache.write(toolchain.cubin_name(kernel.name, ptx, architecture), cubin)
    registers = max(map(int, re.findall(r"(?i)used (\d+) registers", log)))
    spilled_bytes = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", log)))
    hot = [ptx] if kernel.lockstep else _loops(ptx)  # the grid of a lockstep kernel counts as a loop
    float64 = {line for text in hot for line in text.splitlines() if re.match(r"\s*[@a-z].*\.f64\b", line)}
    return Report(kernel.name, architecture, registers, spilled_bytes, len(float64))


def _loops(ptx: str) -> list[str]:
    """Returns the text from each label to a later branch to it."""
    labels = {label[1]: label.start() for label in re.finditer(r"(?m)^([$\w]+):", ptx)}
    return [ptx[labels[branch[1]] : branch.start()] for branch in re.finditer(r"\bbra(?:\.uni)?\s+([$\w]+);", ptx)]
