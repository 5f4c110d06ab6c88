"""Holds Python's garbage collector back while a process starts, and then frees what the start has left."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Imports make many objects and little garbage. At the usual pace, collecting takes a fifth of their time."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def release_garbage(is_unloading: bool = False) -> None:
    """Ends a process's start. It collects, and has glibc return the free memory that it would otherwise keep.

    What is left lives until a model is unloaded, so later collections, which stop every thread, need not walk it.
    """
    if is_unloading:
        gc.unfreeze()
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
