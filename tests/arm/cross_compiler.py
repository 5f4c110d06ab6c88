"""Makes numba on this host compile for AArch64, which is many times quicker than emulating the compiler.

As a program, it reads kernels from stdin and puts them into the kernel cache, where the emulated Python finds them.
"""

import importlib
import marshal
import os
import pickle
import sys
import traceback
import types

import llvmlite.binding as llvm


def retarget(triple: str, cpu: str, features: str) -> None:
    """Call it before numba is imported. Kernels then compile as usual, but this process must not run them."""
    assert "numba" not in sys.modules
    os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = llvm.get_default_triple = lambda: triple


def describe(function, signature) -> bytes:
    """A kernel's closure holds only literals, and both Pythons have the same bytecode."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    return pickle.dumps(
        (function.__module__, function.__name__, marshal.dumps(function.__code__), constants, signature)
    )


def _compile(description: bytes) -> None:
    from warmslot.kernels.cpu.runtime.compile_cache import compile_kernel

    module, name, code, constants, signature = pickle.loads(description)
    names, cells = vars(importlib.import_module(module)), tuple(map(types.CellType, constants))
    compile_kernel(types.FunctionType(marshal.loads(code), names, name, closure=cells), signature)


if __name__ == "__main__":
    retarget(*sys.argv[1:])
    while sys.stdin.buffer.peek():
        try:
            fault = _compile(pickle.load(sys.stdin.buffer))
        except Exception:
            fault = traceback.format_exc()
        pickle.dump(fault, sys.stdout.buffer)
        sys.stdout.flush()
