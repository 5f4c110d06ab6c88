"""Compiles Python to PTX, or runs it in numba's simulator. No other module imports numba.cuda."""

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar, cast
from unittest.mock import patch

import numpy as np
from llvmlite import ir
from numba import cuda, from_dtype, types
from numba.cuda.core import config

SIMULATED = bool(config.ENABLE_CUDASIM)
"""Whether NUMBA_ENABLE_CUDASIM was set when numba was first imported."""

OLDEST_ARCHITECTURE = 75
AMPERE = 80
"""The first architecture with asynchronous copies, bf16, and an mma over 16 columns."""

FROM_AMPERE, BEFORE_AMPERE = "// from sm_80:", "// before sm_80:"
"""These comments mark a line of PTX and its stand-in, between which `toolchain.py` chooses."""

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda asks for it at its first compilation; numpy 2.5 has none

Function = TypeVar("Function", bound=Callable[..., Any])

_REGISTER_TYPES = {"f": types.float32, "r": types.uint32, "l": types.int64}
_SHARED_SPACE = 3
_UNROLL = '!900000 = distinct !{!900000, !900001}\n!900001 = !{!"llvm.loop.unroll.full"}\n'


def device_function(function: Function) -> Function:
    return function if SIMULATED else cuda.jit(device=True, forceinline=True)(function)


def on_device(name: str) -> Callable[[Function], Function]:
    """Decorates the simulator's version of a function that numba.cuda has under this dotted name."""

    def choose(stand_in: Function) -> Function:
        if SIMULATED:
            return stand_in
        from numba.cuda import cudadecl

        found = attrgetter(name)(cuda)
        if template := getattr(cudadecl, f"Cuda_{name.replace('.', '_')}", None):  # numba types it only as an attribute
            cudadecl.register_global(found, types.Function(template))
        return found

    return choose


def _built_in(define: Callable[..., Any]) -> Callable[[Function], Function]:
    def choose(stand_in: Function) -> Function:
        if SIMULATED:
            return stand_in
        from numba.cuda.extending import intrinsic

        return cast(Function, intrinsic(define))

    return choose


def ptx(
    text: str, gives: str = "", takes: str = "", pure: bool = False, on_turing: str | None = None
) -> Callable[[Function], Function]:
    """Decorates the simulator's version of some inline PTX.

    A letter stands for a register: f for float32, r for 32 bits, l for int64. `takes` has a word for each argument, of
    several letters for a tuple; the word @ takes two arguments, a pointer and an index, and makes one address. Unless
    `pure`, the text keeps its place among memory accesses and branches. `on_turing` replaces it on sm_75.
    """
    if on_turing is not None:
        text = f"{FROM_AMPERE}\n{text}\n{BEFORE_AMPERE} {on_turing}\n"
    results = [_REGISTER_TYPES[letter] for letter in gives]
    result = types.UniTuple(results[0], len(results)) if len(results) > 1 else (results or [types.none])[0]
    constraints = [f"={letter}" for letter in gives] + list(takes.replace("@", "l").replace(" ", ""))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _operands(context, builder, takes, signature.args[0], arguments[0])
        outputs = [context.get_value_type(kind) for kind in results]
        output = ir.LiteralStructType(outputs) if len(outputs) > 1 else (outputs or [ir.VoidType()])[0]
        kind = ir.FunctionType(output, [operand.type for operand in operands])
        code = ir.InlineAsm(kind, text, ",".join(constraints + ([] if pure else ["~{memory}"])), side_effect=not pure)
        value = builder.call(code, operands, attrs=() if pure else ("convergent",))
        if len(outputs) > 1:
            return context.make_tuple(builder, result, [builder.extract_value(value, i) for i in range(len(outputs))])
        return value if outputs else context.get_dummy_value()

    def define(typing_context: Any, *arguments: Any) -> Any:
        return result(types.StarArgTuple.from_types([types.unliteral(kind) for kind in arguments])), emit

    return _built_in(define)


def _operands(context: Any, builder: Any, takes: str, kinds: Sequence[Any], packed: Any) -> list[Any]:
    assert len(kinds) == len(takes.split()) + takes.count("@"), "wrong number of arguments"
    given = iter([(builder.extract_value(packed, i), kind) for i, kind in enumerate(kinds)])
    operands = []
    for word in takes.split():
        value, kind = next(given)
        if word == "@":
            element = builder.gep(value, [context.cast(builder, *next(given), types.int64)])
            operands.append(builder.ptrtoint(element, ir.IntType(64)))
            continue
        parts = (
            [(builder.extract_value(value, i), part) for i, part in enumerate(kind)] if word[1:] else [(value, kind)]
        )
        for letter, (part, part_kind) in zip(word, parts, strict=True):
            assert isinstance(part_kind, types.Float) == (letter == "f"), f"{part_kind} in a register of kind {letter}"
            operands.append(context.cast(builder, part, part_kind, _REGISTER_TYPES[letter]))
    return operands


def _define_registers(typing_context: Any, count: Any, fill: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_block(builder.function.entry_basic_block):
            builder.position_at_start(builder.block)
            array = builder.alloca(ir.ArrayType(arguments[1].type, count.literal_value))
        first = builder.bitcast(array, arguments[1].type.as_pointer())
        for index in range(count.literal_value):
            builder.store(arguments[1], builder.gep(first, [ir.IntType(64)(index)]))
        return first

    element = types.unliteral(fill)  # or numba would take every element to be the literal for good
    return (types.CPointer(element)(count, element), emit) if isinstance(count, types.IntegerLiteral) else None


@_built_in(_define_registers)
def registers(count: int, fill: Any) -> Any:
    """Makes an array of a constant size, which stays in registers if every index is constant after unrolling."""
    return [fill] * count


def _define_shared_start(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), "shared_bytes", _SHARED_SPACE)
        memory.align = 128
        return builder.zext(builder.ptrtoint(memory, ir.IntType(32)), ir.IntType(64))

    return types.int64(), emit


@_built_in(_define_shared_start)
def shared_start() -> Any:
    """Returns the address of the shared memory that the launch asked for. A kernel calls this once."""
    return 0


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, np.dtype):
        return types.CPointer(from_dtype(kind))
    if isinstance(kind, tuple):
        return types.NamedTuple([_numba_type(field) for field in kind], type(kind))
    return {int: types.int64, float: types.float32}[kind]


def to_ptx(function: Callable[..., None], kinds: Sequence[Any], threads: int, unroll: bool) -> str:
    """Returns PTX that suits every architecture. It needs no driver.

    A parameter's kind is int, float, the dtype that it points to, or a named tuple of kinds. With `unroll`, every loop
    of a constant length is unrolled; numba has no way to ask for that, so its IR is marked on the way to NVVM.
    """
    from numba.cuda import compiler, dispatcher
    from numba.cuda.cudadrv import nvvm

    capability = divmod(OLDEST_ARCHITECTURE, 10)
    with patch.object(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=capability)):
        library, _ = compiler._compile_pyfunc_with_fixup(
            function,
            tuple(map(_numba_type, kinds)),
            device=False,
            cc=capability,
            abi="numba",
            launch_bounds=(threads, 1),
        )
    modules = list(dict.fromkeys(library.llvm_strs))  # numba repeats a module for each call of a device function
    if unroll:
        modules = [
            re.sub(r"(?m)^ *br label .*$", r"\g<0>, !llvm.loop !900000", text) + "\n" + _UNROLL for text in modules
        ]
    return nvvm.compile_ir(modules, arch=f"compute_{OLDEST_ARCHITECTURE}", opt=3).decode().rstrip("\0")


def simulate(body: Callable[[], None], grid: tuple[int, ...], threads: int) -> None:
    cuda.jit(body)[grid, threads]()
