"""Allocates large arrays as anonymous mappings."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray


def reserve_bytes(count: int, *, huge_pages: bool = True) -> NDArray[np.uint8]:
    """Returns zeroed, page-aligned bytes that take memory only where they are touched."""
    mapping = mmap.mmap(-1, max(1, count), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE") and count >= 4 << 20:
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8, count)


def reserve_floats(rows: int, columns: int) -> NDArray[np.float32]:
    return reserve_bytes(rows * columns * 4).view(np.float32).reshape(rows, columns)
