"""Compiles CPU kernels, and keeps them between starts in files that are named after all that determines their code.

Numba's own cache depends on the path of a kernel's file, overlooks the modules that the kernel imports, and fails when
its files are damaged or cannot be written. A fault of this cache only costs the time of compiling.
"""

import ast
import fcntl
import hashlib
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler, CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.core.types.containers import BaseTuple

from warmslot.kernels.cache_files import cache_home, read_checked, write_checked

logger = logging.getLogger("warmslot.kernels")

FORMAT_VERSION = 1
"""A file holds the SHA-256 of its name and payload, and then the payload: numba's pickle of the compiled kernel."""

NUMBA_OPTIONS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")
LOCK_TIMEOUT_S = 60
"""How long to wait for another process that compiles the same kernel. That process may have been stopped."""

_IMPORTED_AT = time.time()
_IMPORTED_FILE = Path(__file__).stat()


def compile_kernel(function: Callable[..., None], signature: Any) -> CFunc:
    """Returns the function as a C function, from the cache if it is there."""
    sources = _sources(function.__module__)
    name = f"{function.__name__}_{_digest(function, signature, sources)}"
    function.__qualname__ = name  # or two variants, compiled by different processes, could have the same symbol
    kernel = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"}, _FlatCompiler)
    folder = _folder()
    if folder and _are_as_imported(sources):
        kernel._cache = entry = _Entry(folder / f"{name}.kernel")  # type: ignore[attr-defined]
        with entry.compiling_alone():
            kernel.compile()
    else:
        kernel.compile()
    return kernel


class _FlatCompiler(Compiler):
    """Gives the C function a parameter for each member of a tuple, as numba does for the function that it wraps.

    Numba's wrapper would take an aggregate, and targets such as AArch64 do not always pass one like its members.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        context = self.state.targetctx  # this compiler's own copy
        context.create_cfunc_wrapper = partial(self._wrap, context.create_cfunc_wrapper)

    def _wrap(self, create_wrapper: Callable[..., None], library: Any, descriptor: Any, *rest: Any) -> None:
        flat = copy(descriptor)
        flat.argtypes = [word for kind in flat.argtypes for word in (kind if isinstance(kind, BaseTuple) else [kind])]
        create_wrapper(library, flat, *rest)


class _Entry:
    """One kernel's file, with the two methods that numba calls on a cache."""

    def __init__(self, path: Path) -> None:
        self._path, self._salt = path, path.name.encode()

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        try:
            payload = read_checked(self._path, self._salt)
        except OSError:
            return None
        if payload is None:
            logger.debug("%s is damaged, so its kernel is compiled again", self._path)
            return None
        rtsys.initialize(context)  # `context.refresh()` would also import all that compiling needs, in about 0.2 s
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        assert not result.library.has_dynamic_globals, "a kernel that holds addresses is valid in one process only"
        try:
            write_checked(self._path, dumps(result._reduce()), self._salt)
        except OSError as error:
            _warn_once(f"cannot write to {self._path.parent} ({error.strerror})")

    @contextmanager
    def compiling_alone(self) -> Iterator[None]:
        """Lets replicas that start together share the work. The files are safe without this lock."""
        with ExitStack() as stack:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(self._path.with_suffix(".lock").open("a"))
                deadline = time.monotonic() + LOCK_TIMEOUT_S
                while not self._path.exists() and time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.05)
            yield


def _folder() -> Path | None:
    try:
        return cache_home() / "kernels"
    except OSError as error:
        _warn_once(error.strerror)
        return None


@cache
def _warn_once(cause: str) -> None:
    logger.warning("%s, so every start compiles the CPU kernels; set XDG_CACHE_HOME to a writable folder", cause)


def _digest(function: Callable[..., None], signature: Any, sources: list[Path]) -> str:
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    assert ast.literal_eval(repr(constants)) == constants, "the variants of a kernel may differ only in literals"
    toolchain = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
    target = cpu_target.target_context.codegen().magic_tuple()
    options = [getattr(numba.config, option) for option in NUMBA_OPTIONS]
    kernel = function.__module__, function.__code__.co_firstlineno, str(signature), constants
    digest = hashlib.sha256(repr((FORMAT_VERSION, toolchain, target, options, kernel)).encode())
    for source in sources:
        digest.update(hashlib.sha256(_read(source)).digest())
    return digest.hexdigest()[:32]


def _sources(module: str) -> list[Path]:
    """Returns the files of the module and of all of our modules that it imports, directly or not."""
    found, pending = set[str](), {module}
    while pending:
        found |= pending
        pending = {imported for name in pending for imported in _imports(name)} - found
    return [_file(name) for name in sorted(found)]


@cache
def _imports(module: str) -> set[str]:
    """Returns our modules that are imported at the top of the file, since a kernel can use no others."""
    names = set[str]()
    for node in ast.parse(_read(_file(module))).body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names)}
    return {name for name in names if name.startswith("warmslot.") and getattr(sys.modules.get(name), "__file__", None)}


def _file(module: str) -> Path:
    return Path(sys.modules[module].__file__ or "")


@cache
def _read(source: Path) -> bytes:
    """A file that has been removed since its import reads as empty, and counts as changed."""
    try:
        return source.read_bytes()
    except OSError:
        return b""


def _are_as_imported(sources: list[Path]) -> bool:
    """Tells whether the files still hold the code that this process runs. After an upgrade they do not.

    An installer can keep a file's mtime, but not its ctime. A swapped folder keeps both, but replaces this file.
    """
    try:
        has_changed = any(_IMPORTED_AT < source.stat().st_ctime <= time.time() for source in sources)
        return not has_changed and os.path.samestat(_IMPORTED_FILE, Path(__file__).stat())
    except OSError:
        return False
