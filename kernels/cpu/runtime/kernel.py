"""Declares CPU kernels, and binds them to their arguments.

A kernel is a C function of 64-bit integers and pointers, so one native loop can call any kernel from a table of
numbers. A parameter that is a tuple is passed as its members. The thread pool passes a `Work` as the first one.
"""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, TypeAlias, get_type_hints

import numpy as np
from numba import types
from numpy.typing import NDArray

from warmslot.kernels.cpu.runtime.compile_cache import compile_kernel

MAX_ARGUMENTS = 48

Floats = Annotated[Any, types.CPointer(types.float32)]
Words = Annotated[Any, types.CPointer(types.uint16)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Opaque = Annotated[Any, types.voidptr]  # for `numba.carray(pointer, shape, dtype)`

# A strided array arrives as its address and then the strides, in elements, of all its axes but the last.
Rows = Annotated[Any, types.Tuple((types.CPointer(types.float32), types.int64))]  # (row, column); see `row_at`
Heads = Annotated[Any, types.Tuple((types.CPointer(types.uint16), types.int64, types.int64))]  # (page, head, word)

Argument: TypeAlias = "int | NDArray[Any] | Kernel | None"
"""An array or a kernel is passed by its address, and None as a null pointer."""


class Work(NamedTuple):
    """Tells a kernel to do work units `first` to `last - 1`, and which thread's scratch to use."""

    first: int
    last: int
    thread: int


@dataclass(frozen=True)
class BoundKernel:
    kernel: "Kernel"
    arguments: tuple[Argument, ...]

    @property
    def needed(self) -> list["Kernel"]:
        """The kernel itself, and those that it is given to call."""
        return [self.kernel, *(argument for argument in self.arguments if isinstance(argument, Kernel))]


class Kernel:
    """Decorates a function whose parameters are annotated as `_numba_type` expects. It compiles on first use."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._compiling = function, threading.Lock()
        hints = get_type_hints(function, include_extras=True)
        self._parameters = {name: _numba_type(hint) for name, hint in hints.items() if name != "return"}

    @cached_property
    def compiled(self) -> Any:
        with self._compiling:  # from Python 3.12 on, a cached property has no lock of its own
            if "compiled" not in vars(self):
                vars(self)["compiled"] = compile_kernel(self._function, types.void(*self._parameters.values()))
        return vars(self)["compiled"]

    def bind(self, **arguments: Argument) -> BoundKernel:
        """Fixes all arguments but the `Work`, for a phase of the thread pool."""
        flat: list[Argument] = []
        for name, kind in list(self._parameters.items())[1:]:
            flat.append(value := arguments.pop(name))
            if isinstance(kind, types.Tuple) and value is None:
                flat += [0] * (len(kind) - 1)
            elif isinstance(kind, types.Tuple):
                assert isinstance(value, np.ndarray) and value.ndim == len(kind)
                assert value.strides[-1] == value.itemsize or not value.size
                flat += (stride // value.itemsize for stride in value.strides[:-1])
            else:
                assert not isinstance(value, np.ndarray) or value.flags.c_contiguous
        assert not arguments and len(flat) <= MAX_ARGUMENTS
        return BoundKernel(self, tuple(flat))

    def as_function(self, *arguments: Argument) -> Callable[[], None]:
        """Returns a function that calls the kernel without the GIL. The caller keeps the arrays alive."""
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(self.compiled.address)
        return partial(function, *map(as_word, arguments))


def _numba_type(hint: Any) -> Any:
    """Takes `int`, one of the annotations above, or a NamedTuple of integers."""
    if hasattr(hint, "_fields"):
        return types.NamedUniTuple(types.int64, len(hint._fields), hint)
    return types.int64 if hint is int else hint.__metadata__[0]


def as_word(argument: Argument) -> int:
    if isinstance(argument, Kernel):
        return int(argument.compiled.address)
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument or 0
