"""Atomics, C library calls and indirect calls, as operations for kernels."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import I32, I64, Emitter, Value
from warmslot.kernels.cpu.isa.features import IS_X86
from warmslot.kernels.cpu.isa.simd import MEMORY, number, operation
from warmslot.kernels.cpu.runtime.kernel import MAX_ARGUMENTS


@operation(number, MEMORY, number)
def load_shared(e: Emitter, words: Value, index: Value) -> Value:
    return e.b.load_atomic(e.b.gep(words, [index]), "seq_cst", 8)


@operation(number, MEMORY, number, number)
def add_shared(e: Emitter, words: Value, index: Value, amount: Value) -> Value:
    return e.b.atomic_rmw("add", e.b.gep(words, [index]), amount, "seq_cst")


@operation(types.boolean, MEMORY, number, number, number)
def replace_shared(e: Emitter, words: Value, index: Value, old: Value, new: Value) -> Value:
    return e.b.extract_value(e.b.cmpxchg(e.b.gep(words, [index]), old, new, "seq_cst", "seq_cst"), 1)


@operation(types.none)
def relax(e: Emitter) -> None:
    if IS_X86:
        e.call("llvm.x86.sse2.pause", ir.VoidType())
    elif e.b.module.triple.startswith(("aarch64", "arm64")):  # its `yield` takes no time on most cores
        e.call("llvm.aarch64.isb", ir.VoidType(), I32(15))


@operation(types.none, number, number, number, number, MEMORY)
def call_kernel(e: Emitter, address: Value, first: Value, last: Value, thread: Value, arguments: Value) -> None:
    """Always passes MAX_ARGUMENTS: in the C calling conventions a callee ignores those it does not take."""
    _call(e, address, [first, last, thread, *(e.load(I64, arguments, 8 * i) for i in range(MAX_ARGUMENTS))])


@operation(types.none, number, MEMORY)
def call_address(e: Emitter, address: Value, arguments: Value) -> None:
    """Calls a compiled `Kernel`. The tuple is flat, and has exactly the types of the kernel's C parameters."""
    _call(e, address, cgutils.unpack_tuple(e.b, arguments))


def _call(e: Emitter, address: Value, arguments: list[Value]) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    e.b.call(e.b.inttoptr(address, signature.as_pointer()), arguments)


@operation(types.none)
def yield_core(e: Emitter) -> None:
    e.call("sched_yield", I32)


@operation(types.none, types.int32)
def sleep_microseconds(e: Emitter, count: Value) -> None:
    e.call("usleep", I32, count)


@operation(number, types.int32, MEMORY, number)
def read_pipe(e: Emitter, descriptor: Value, room: Value, count: Value) -> Value:
    return e.call("read", I64, descriptor, room, count)


@operation(number, types.int32, MEMORY, number)
def write_pipe(e: Emitter, descriptor: Value, data: Value, count: Value) -> Value:
    return e.call("write", I64, descriptor, data, count)
