"""Declares and launches CUDA kernels."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Annotated, Any, get_type_hints

import numpy as np
import torch

from warmslot.kernels.cuda.runtime import compiler, device, kernel_cache, simulator, switches, toolchain
from warmslot.kernels.cuda.runtime.driver import LoadedKernel

Floats = Annotated[Any, np.dtype(np.float32)]
Ints = Annotated[Any, np.dtype(np.int32)]
Words = Annotated[Any, np.dtype(np.uint32)]
Shorts = Annotated[Any, np.dtype(np.uint16)]
Bytes = Annotated[Any, np.dtype(np.uint8)]
"""These annotate pointer parameters. A pointer to any other dtype, a record included, is declared in the same way."""

_WEIGHTS = "weights"
DECLARED: list["Kernel"] = []


def _kind(hint: Any) -> Any:
    if hasattr(hint, "_fields"):
        return hint(*map(_kind, get_type_hints(hint, include_extras=True).values()))
    return hint.__metadata__[0] if hasattr(hint, "__metadata__") else hint


def _flatten(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, tuple) else [value]


class Kernel:
    """A function whose parameters are annotated as int (64 bits), float (32), a pointer, or a named tuple of those.

    A `lockstep` kernel keeps each warp together: it branches only on what all lanes share, and reaches memory only
    through primitives. Its loops of constant length are unrolled, and it must call `follow_previous_kernel`; only the
    parameter named `weights` may be read before that. Any other kernel may branch freely and index its pointers.

    A block has at most `threads` threads. That number and `shared_bytes` are the defaults of a launch. Every variant is
    made when its module is imported, and compiled when first needed.
    """

    def __init__(
        self, function: Callable[..., None], threads: int, lockstep: bool, variant: str, shared_bytes: int
    ) -> None:
        self.function, self.threads, self.lockstep, self.shared_bytes = function, threads, lockstep, shared_bytes
        self.name = f"{function.__name__} {variant}".strip()
        hints = get_type_hints(function, include_extras=True)
        self._kinds = {name: _kind(hint) for name, hint in hints.items() if name != "return"}
        DECLARED.append(self)

    def to_ptx(self) -> str:
        compile_ = partial(compiler.to_ptx, self.function, list(self._kinds.values()), self.threads, self.lockstep)
        if not self.is_shipped:
            return compile_()
        return kernel_cache.cached(f"{self.name}.ptx", lambda: compile_().encode()).decode()

    @property
    def is_shipped(self) -> bool:
        return self.function.__module__.startswith("warmslot.kernels.cuda.")

    @cached_property
    def loaded(self) -> LoadedKernel:
        architecture, ptx = device.architecture(), self.to_ptx()
        kinds = [
            ctypes.c_int64 if kind is int else ctypes.c_float if kind is float else ctypes.c_void_p
            for kind in _flatten(self._kinds.values())
        ]
        cubin = toolchain.cached_cubin(self.name, ptx, architecture)
        may_overlap = self.lockstep and architecture >= toolchain.OVERLAP_ARCHITECTURE
        overlaps = may_overlap and not switches.is_set(switches.NO_DEPENDENT_LAUNCH)
        return LoadedKernel(cubin, toolchain.entry_name(ptx), tuple(kinds), overlaps)

    def prepare(self) -> None:
        """Compiles and loads the kernel now, rather than in the middle of a request."""
        if not compiler.SIMULATED:
            _ = self.loaded

    def launch(self, grid: tuple[int, ...], threads: int = 0, shared_bytes: int = 0, **arguments: Any) -> None:
        """Queues the kernel on torch's current stream. A pointer is a contiguous tensor of any dtype, or None."""
        grid, threads, shared_bytes = (*grid, 1, 1)[:3], threads or self.threads, shared_bytes or self.shared_bytes
        assert arguments.keys() == self._kinds.keys() and 0 < threads <= self.threads
        assert min(grid) > 0 and max(grid[1:]) < 1 << 16 and shared_bytes <= device.shared_bytes_per_block()
        if compiler.SIMULATED:
            self._simulate(grid, threads, shared_bytes, arguments)
        else:
            values = _flatten(arguments[name] for name in self._kinds)
            words = tuple(value.data_ptr() if isinstance(value, torch.Tensor) else value or 0 for value in values)
            self.loaded.launch(grid, threads, shared_bytes, words)

    def _simulate(self, grid: tuple[int, ...], threads: int, shared_bytes: int, arguments: dict[str, Any]) -> None:
        values = {name: _simulated(kind, arguments[name]) for name, kind in self._kinds.items()}
        if _WEIGHTS in values:
            values[_WEIGHTS].flags.writeable = False
        assert not self.lockstep or threads % simulator.WARP == 0
        body = simulator.thread_body(partial(self.function, **values), threads, self.lockstep, shared_bytes)
        compiler.simulate(body, grid, threads // simulator.WARP if self.lockstep else threads)


def _simulated(kind: Any, value: Any) -> Any:
    if isinstance(kind, tuple):
        return type(kind)(*map(_simulated, kind, value))
    if not isinstance(kind, np.dtype):
        assert kind is float or isinstance(value, int), "the driver takes no other kind of integer"
        return np.float32(value) if kind is float else int(value)
    return np.empty(0, kind) if value is None else value.view(-1).view(torch.uint8).numpy().view(kind)


def kernel(threads: int, lockstep: bool = False, variant: str = "", shared_bytes: int = 0) -> Callable[..., Kernel]:
    """Returns a decorator that makes a function a `Kernel`."""
    return partial(Kernel, threads=threads, lockstep=lockstep, variant=variant, shared_bytes=shared_bytes)
