"""How a CPU kernel is declared, and bound to its arguments.

A kernel is a C function `(first, last, thread, *arguments)` that does work units `first` to `last - 1`. Every argument
is a 64-bit integer or a pointer, so one native loop can call any kernel from a table of numbers.
What Python calls directly is compiled the same way, with parameters of its own.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, TypeAlias, get_type_hints

import numpy as np
from numba import types
from numpy.typing import NDArray

from warmslot.kernels.cpu.runtime.compile_cache import compile_kernel

MAX_ARGUMENTS = 27

Floats = Annotated[Any, types.CPointer(types.float32)]
Halves = Annotated[Any, types.CPointer(types.uint16)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Opaque = Annotated[Any, types.voidptr]  # for `numba.carray(pointer, shape, dtype)`

Argument: TypeAlias = "int | NDArray[Any] | Kernel | None"
"""An array or a kernel is passed by its address, and None as a null pointer."""


@dataclass(frozen=True)
class BoundKernel:
    kernel: "Kernel"
    arguments: tuple[Argument, ...]

    @property
    def needed(self) -> list["Kernel"]:
        """The kernel itself, and those that it is given to call."""
        return [self.kernel, *(argument for argument in self.arguments if isinstance(argument, Kernel))]


class Kernel:
    """Decorates a function whose parameters are annotated with `int` or a pointer type above. Compiles on first use."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        hints = get_type_hints(function, include_extras=True)
        self._parameters = {
            name: types.int64 if hint is int else hint.__metadata__[0]
            for name, hint in hints.items()
            if name != "return"
        }

    @cached_property
    def compiled(self) -> Any:
        return compile_kernel(self._function, types.void(*self._parameters.values()))

    def bind(self, **arguments: Argument) -> BoundKernel:
        names = list(self._parameters)[3:]
        assert arguments.keys() == set(names) and len(names) <= MAX_ARGUMENTS
        assert all(each.flags.c_contiguous for each in arguments.values() if isinstance(each, np.ndarray))
        return BoundKernel(self, tuple(arguments[name] for name in names))

    def as_function(self, *arguments: Argument) -> Callable[[], None]:
        """The call releases the GIL. The caller keeps the arrays alive."""
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(self.compiled.address)
        return partial(function, *map(as_word, arguments))


def as_word(argument: Argument) -> int:
    if isinstance(argument, Kernel):
        return int(argument.compiled.address)
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument or 0
