"""Reads single rows from the files of a table that stays on disk, while a model is served."""

import os
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels.errors import DeviceLostError

PickRows = Callable[[NDArray[np.int64]], NDArray[np.uint8]]


class RowFile:
    """Keeps the file open, so that moving, deleting or replacing it does no harm."""

    def __init__(self, path: str, modified_ns: int) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._path, self._modified_ns = path, modified_ns or os.fstat(self._descriptor).st_mtime_ns

    def pick(self, first: int, row_bytes: int, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """`first` is the offset of row 0. All reads are announced first, so that a drive works on many at once."""
        descriptor, offsets = self._descriptor, (first + rows * row_bytes).tolist()
        for offset in offsets if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(descriptor, offset, row_bytes, os.POSIX_FADV_WILLNEED)
        data = b"".join([os.pread(descriptor, row_bytes, offset) for offset in offsets])
        if len(data) < row_bytes * len(rows) or os.fstat(descriptor).st_mtime_ns != self._modified_ns:
            raise DeviceLostError(f"{self._path} has changed since the server opened it")
        return np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
