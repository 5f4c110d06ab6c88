"""Calls functions and runners in an aarch64 Python under qemu. The references, which need torch, stay on the host."""

import io
import itertools
import os
import pickle
import subprocess
import sys
from importlib import import_module

from numba.cloudpickle import Pickler

from tests.arm.sysroot import PYTHON, QEMU, ROOT, SYSROOT, WHEELS
from warmslot.kernels.ops import Buffer
from warmslot.kernels.weights import Weight


class Emulator:
    def __init__(self, cpu: str, compiles_on_host: bool = True) -> None:
        """`cpu` is qemu's name for it."""
        variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        variables |= {"PYTHONHOME": str(SYSROOT / "usr"), "PYTHONPATH": str(WHEELS), "OPENBLAS_NUM_THREADS": "1"}
        command = [QEMU, "-cpu", cpu, "-L", SYSROOT, PYTHON, "-s", "-m", "tests.arm.guest"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, env=variables
        )
        self._numbers = itertools.count()
        self._buffers: dict[Buffer, int] = {}
        if compiles_on_host:
            self.call(lambda python: import_module("__main__").compile_on_host(python), sys.executable)

    def call(self, function, *arguments):
        """Returns the result. One that can be called or closed stays in the guest, and a `Remote` stands for it."""
        pickler = _Pickler(message := io.BytesIO())
        pickler.persistent_id = self._reference
        pickler.dump((next(self._numbers), function, arguments))
        pickle.dump(message.getvalue(), self._process.stdin)
        self._process.stdin.flush()
        if not self._process.stdout.peek():
            raise RuntimeError(f"the emulated Python ended with status {self._process.wait()}")
        kind, value = pickle.load(self._process.stdout)
        if kind == "fault":
            raise RuntimeError(f"in the emulated Python:\n{value}")
        return Remote(self, value) if kind == "kept" else value

    def runner(self, *arguments):
        """Builds a `CpuRunner` of two threads."""
        return self.call(lambda: import_module("warmslot.kernels.cpu.runner").CpuRunner)(*arguments, 2)

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _reference(self, value):
        """A buffer is equal only to itself, so it must be the same object in every call."""
        if isinstance(value, Buffer):
            return self._buffers.setdefault(value, next(self._numbers)), vars(value)
        return (value._number, None) if isinstance(value, Remote) else None


class Remote:
    def __init__(self, emulator: Emulator, number: int) -> None:
        self._emulator, self._number = emulator, number

    def __getattr__(self, name):
        return self._emulator.call(getattr, self, name)

    def __call__(self, *arguments, **keywords):
        return self._emulator.call(lambda function, a, k: function(*a, **k), self, arguments, keywords)


class _Pickler(Pickler):
    def reducer_override(self, value):
        """Reads a weight here, since its function may need torch."""
        if not isinstance(value, Weight):
            return super().reducer_override(value)
        fields = {name: _constant(field()) if callable(field) else field for name, field in vars(value).items()}
        return (lambda fields: Weight(**fields)), (fields,)


def _constant(value):
    return lambda: value
