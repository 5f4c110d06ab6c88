"""Runs under qemu: calls the functions that `emulator.py` sends on stdin, and answers on stdout."""

import io
import os
import pickle
import subprocess
import sys
import traceback

from tests.arm.cross_compiler import describe
from warmslot.kernels.cpu.runtime import kernel
from warmslot.kernels.ops import Buffer

kept = {}
"""The runners, buffers and functions that the host refers to by number."""


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference):
        number, fields = reference
        return kept[number] if fields is None else kept.setdefault(number, Buffer(**fields))


def compile_on_host(python: str) -> None:
    """Has the host's Python compile each kernel, for the very CPU and features that were detected here."""
    import llvmlite.binding as llvm
    from numba.core.registry import cpu_target

    from warmslot.kernels.cpu.isa import features  # noqa: F401 (importing it settles numba's target)

    _, cpu, flags = cpu_target.target_context.codegen().magic_tuple()
    command = [python, "-m", "tests.arm.cross_compiler", llvm.get_process_triple(), cpu, flags]
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONHOME", "PYTHONPATH")}
    compiler = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
    load = kernel.compile_kernel

    def compile_kernel(function, signature):
        pickle.dump(describe(function, signature), compiler.stdin)
        compiler.stdin.flush()
        if fault := pickle.load(compiler.stdout):
            raise RuntimeError(fault)
        loaded = load(function, signature)
        assert loaded.cache_hits, "the host's kernel was not found: have the sources changed, or do the wheels differ?"
        return loaded

    kernel.compile_kernel = compile_kernel


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        try:
            number, function, arguments = _Unpickler(io.BytesIO(pickle.load(sys.stdin.buffer))).load()
            value = function(*arguments)
            if callable(value) or hasattr(value, "close"):
                kept[number], answer = value, ("kept", number)
            else:
                answer = "value", value
        except Exception:
            answer = "fault", traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
