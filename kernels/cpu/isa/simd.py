"""Sixteen float32 lanes as a numba type, with + - * /. Memory is a pointer or a flat array, and an element index."""

import inspect
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from warmslot.kernels.cpu.isa.emit import F32, FLOATS, I32, I64, INTS, LANES, Emitter, Value, constant

LOG2_E = 1 / math.log(2)
MEMORY = "memory"
number = types.int64

helper = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Decorates a function that kernels call."""


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


lanes_type = LanesType()


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, FLOATS)


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Turns `function(emitter, *IR values)` into something that kernels call.

    A MEMORY parameter takes any type, and an array arrives as a pointer. A MEMORY result has the first argument's type.
    """

    def decorate(function: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
            values = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args, arguments, strict=True)
            ]
            value = function(Emitter(builder), *values)
            return context.get_dummy_value() if result is types.none else value

        def resolve(_: Any, *given: Any) -> Any:
            kinds = [actual if wanted is MEMORY else wanted for wanted, actual in zip(parameters, given, strict=True)]
            return (given[0] if result is MEMORY else result)(*kinds), generate

        resolve.__name__ = function.__name__
        resolve.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        return intrinsic(resolve)

    return decorate


def row_tile(name: str, max_rows: int, emit: Callable[..., None]) -> Any:
    """Returns an operation `(rows, operands)`. It calls the code that `emit(rows, emitter, operands)` has written."""

    def tile(e: Emitter, rows: Value, operands: Value) -> None:
        for count in range(1, max_rows + 1):
            with e.b.if_then(e.b.icmp_signed("==", rows, I64(count))):
                e.call_new_function(f"{name}_{count}", partial(emit, count), operands)

    return operation(types.none, number, MEMORY)(tile)


def _define_arithmetic(python_operator: Any, instruction: str) -> None:
    @type_callable(python_operator)
    def _type(_: Any) -> Any:
        return lambda a, b: lanes_type if a == b == lanes_type else None

    @lower_builtin(python_operator, LanesType, LanesType)
    def _lower(_: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return getattr(builder, instruction)(*arguments)


for _operator, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_arithmetic(getattr(operator, _operator), _instruction)


@operation(MEMORY, MEMORY, number)
def at(e: Emitter, pointer: Value, index: Value) -> Value:
    return e.b.gep(pointer, [index])


@operation(MEMORY, MEMORY, number)
def optional_at(e: Emitter, pointer: Value, index: Value) -> Value:
    """Is like `at`, but leaves a null pointer null."""
    return e.b.select(e.b.icmp_unsigned("!=", pointer, pointer.type(None)), e.b.gep(pointer, [index]), pointer)


@helper
def row_at(rows: Value, row: int) -> Value:
    """Returns the start of a row of `kernel.Rows`."""
    return at(rows[0], row * rows[1])


@helper
def head_at(heads: Value, page: int, head: int) -> Value:
    """Returns the start of one head's keys or values in a page of `kernel.Heads`."""
    return at(heads[0], page * heads[1] + head * heads[2])


@operation(types.boolean, MEMORY)
def is_given(e: Emitter, pointer: Value) -> Value:
    return e.b.icmp_unsigned("!=", pointer, pointer.type(None))


@operation(lanes_type, MEMORY, number)
def load(e: Emitter, floats: Value, index: Value) -> Value:
    return e.load(FLOATS, e.b.gep(floats, [index]))


@operation(types.none, MEMORY, number, lanes_type)
def store(e: Emitter, floats: Value, index: Value, lanes: Value) -> None:
    e.store(lanes, e.b.gep(floats, [index]))


@operation(types.none, MEMORY, number)
def prefetch(e: Emitter, memory: Value, index: Value) -> None:
    """Prefetches into L1. The address need not be valid."""
    e.prefetch(e.b.gep(memory, [index]), is_near=True)


@operation(types.none, MEMORY, number, lanes_type, number)
def store_first(e: Emitter, floats: Value, index: Value, lanes: Value, count: Value) -> None:
    """Stores the first `count` lanes, and writes the other lanes' memory back as it was."""
    target = e.b.gep(floats, [index])
    e.store(e.b.select(e.lanes_below(count), lanes, e.load(FLOATS, target)), target)


@operation(lanes_type, MEMORY, number, types.boolean)
def load_words(e: Emitter, words: Value, index: Value, is_bf16: Value) -> Value:
    return e.b.select(is_bf16, *(e.load_floats(kind, e.b.gep(words, [index])) for kind in ("bf16", "f16")))


@operation(types.none, MEMORY, number, types.float32)
def store_f16(e: Emitter, words: Value, index: Value, value: Value) -> None:
    e.store(e.b.extract_element(e.to_f16(e.splat(value)), I32(0)), e.b.gep(words, [index]))


@operation(types.none, MEMORY, number, lanes_type, types.boolean)
def store_words(e: Emitter, words: Value, index: Value, lanes: Value, is_bf16: Value) -> None:
    e.store(e.b.select(is_bf16, e.to_bf16(lanes), e.to_f16(lanes)), e.b.gep(words, [index]))


@operation(types.none, MEMORY, number, number, lanes_type, types.boolean)
def scatter_words(e: Emitter, words: Value, index: Value, stride: Value, lanes: Value, is_bf16: Value) -> None:
    converted = e.b.select(is_bf16, e.to_bf16(lanes), e.to_f16(lanes))
    for lane in range(LANES):
        target = e.b.gep(words, [e.b.add(index, e.b.mul(stride, I64(lane)))])
        e.store(e.b.extract_element(converted, I32(lane)), target)


@operation(lanes_type, types.float32)
def splat(e: Emitter, value: Value) -> Value:
    return e.splat(value)


@operation(lanes_type, lanes_type, lanes_type, lanes_type)
def fma(e: Emitter, a: Value, b: Value, c: Value) -> Value:
    return e.fma(a, b, c)


@operation(lanes_type, lanes_type, lanes_type)
def maximum(e: Emitter, a: Value, b: Value) -> Value:
    """Returns `b` where either is NaN."""
    return e.maximum(a, b)


@operation(lanes_type, lanes_type, lanes_type)
def minimum(e: Emitter, a: Value, b: Value) -> Value:
    """Returns `b` where either is NaN."""
    return e.minimum(a, b)


@operation(lanes_type, lanes_type)
def nearest(e: Emitter, lanes: Value) -> Value:
    """Returns the nearest integers, for magnitudes below 2**22."""
    return e.round(lanes)[0]


@operation(lanes_type, lanes_type)
def square_root(e: Emitter, lanes: Value) -> Value:
    return e.call("llvm.sqrt.v16f32", FLOATS, lanes)


@operation(lanes_type, lanes_type, number, number, types.float32)
def keep_between(e: Emitter, lanes: Value, first: Value, end: Value, fill: Value) -> Value:
    return e.b.select(e.lanes_between(first, end), lanes, e.splat(fill))


@operation(lanes_type, lanes_type, number, types.float32)
def keep_flagged(e: Emitter, lanes: Value, bits: Value, fill: Value) -> Value:
    """Lane i stays if bit i is set."""
    flags = e.b.and_(e.splat(e.b.trunc(bits, I32)), ir.Constant(INTS, [1 << lane for lane in range(LANES)]))
    return e.b.select(e.b.icmp_signed("!=", flags, INTS(None)), lanes, e.splat(fill))


@operation(types.float32, lanes_type)
def sum_lanes(e: Emitter, lanes: Value) -> Value:
    return e.reduce(lanes, e.b.fadd)


@operation(types.float32, lanes_type)
def max_lanes(e: Emitter, lanes: Value) -> Value:
    return e.reduce(lanes, e.maximum)


def _exp2(e: Emitter, x: Value) -> Value:
    b = e.b
    capped = e.minimum(x, constant(FLOATS, 126.0))
    whole, exponent = e.round(capped)
    fraction = b.fsub(capped, whole)
    series = [constant(FLOATS, math.log(2) ** power / math.factorial(power)) for power in range(7)]
    power_of_fraction = series.pop()
    for coefficient in reversed(series):
        power_of_fraction = e.fma(power_of_fraction, fraction, coefficient)
    scaled = b.add(b.bitcast(power_of_fraction, INTS), b.shl(exponent, constant(INTS, 23)))
    return b.select(b.fcmp_ordered(">", x, constant(FLOATS, -100.0)), b.bitcast(scaled, FLOATS), FLOATS(None))


@operation(lanes_type, lanes_type)
def exp2(e: Emitter, x: Value) -> Value:
    """Is within 3e-7, and exact at 0. NaN and all below -100 give 0, which keeps slow subnormals out of products."""
    return _exp2(e, x)


@operation(lanes_type, lanes_type)
def exp(e: Emitter, x: Value) -> Value:
    return _exp2(e, e.b.fmul(x, e.splat(F32(LOG2_E))))
