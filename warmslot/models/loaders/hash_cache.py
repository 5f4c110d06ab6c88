"""Hashes tensors, and keeps the hashes between starts for as long as the tensors' files are unchanged.

A file counts as unchanged if it has the same device, inode, size, mtime and ctime, and the same bytes at a few places.
Every write moves the ctime, and no program can set it back. A fault of this cache only costs the time of hashing.
"""

import dataclasses
import hashlib
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from warmslot.kernels.cache_files import cache_home, read_checked, write_checked
from warmslot.kernels.thread_names import LOADING_THREADS
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.version import VERSION

logger = logging.getLogger("warmslot.models")

FORMAT_VERSION = 1
"""An entry holds a SHA-256, which also covers the tensors' places and their files' stamps, and then a hash a line."""

MAX_ENTRIES = 256
FINE_TICK_NS, COARSE_TICK_NS = 100_000_000, 3_000_000_000
"""Two writes within this time may get the same ctime. The second is for file systems that keep whole seconds."""

_SAMPLES, _SAMPLE_BYTES = 32, 4096
_THREADS = 8


class _Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    samples: str  # for read-only images, whose files may all have one time


def tensor_hashes(tensors: Sequence[Tensor]) -> list[str]:
    """Returns the hash of each tensor's bytes and factors, in hexadecimal."""
    files = set[str]()
    places = [_place(tensor, files) for tensor in tensors]
    paths, began_ns = sorted(files), time.time_ns()
    try:
        name = repr((paths, [tensor.name for tensor in tensors]))  # so a rewritten file's entry replaces its last
        entry = cache_home() / "hashes" / hashlib.sha256(name.encode()).hexdigest()[:32]
        stamps = list(map(_stamp, paths))
    except OSError:
        return _hash_all(tensors)
    salt = repr((FORMAT_VERSION, VERSION, places, stamps)).encode()
    with suppress(OSError):
        if (content := read_checked(entry, salt)) is not None:
            return content.decode().split()
    for path in paths:
        _flush(path)
    hashes = _hash_all(tensors)
    try:
        if paths and all(_is_settled(stamp, began_ns) for stamp in stamps) and stamps == list(map(_stamp, paths)):
            write_checked(entry, "\n".join(hashes).encode(), salt)
            _drop_oldest(entry.parent)
    except OSError as error:
        logger.warning("the next start hashes the weights again: cannot write to %s (%s)", entry.parent, error.strerror)
    return hashes


def _hash_all(tensors: Sequence[Tensor]) -> list[str]:
    logger.debug("hashing %d tensors", len(tensors))
    with ThreadPoolExecutor(_THREADS, LOADING_THREADS) as pool:
        return list(pool.map(_hash, tensors))


def _hash(tensor: Tensor) -> str:
    digest = tensor.hashed()
    if tensor.factors:
        digest.update(repr(tensor.factors).encode())
    return digest.hexdigest()


def _place(value: Any, files: set[str]) -> Any:
    """Describes a tensor by all its fields and those of its sources, and adds the files that they name to `files`."""
    if isinstance(value, StoredTensor):
        files.add(value.path)
    if isinstance(value, Tensor):
        return [type(value).__name__, *(_place(getattr(value, each.name), files) for each in dataclasses.fields(value))]
    if isinstance(value, np.ndarray):
        return xxh3_128(value.tobytes()).hexdigest()
    return [_place(each, files) for each in value] if isinstance(value, tuple) else value


def _stamp(path: str) -> _Stamp:
    with Path(path).open("rb", buffering=0) as file:  # a network file system refreshes the times on opening
        status, samples = os.fstat(file.fileno()), xxh3_128()
        for at in range(_SAMPLES):
            samples.update(os.pread(file.fileno(), _SAMPLE_BYTES, status.st_size * at // _SAMPLES))
    times = status.st_mtime_ns, status.st_ctime_ns
    return _Stamp(status.st_dev, status.st_ino, status.st_size, *times, samples.hexdigest())


def _is_settled(stamp: _Stamp, now_ns: int) -> bool:
    """Tells whether a write from now on would give the file another ctime."""
    return now_ns - stamp.ctime_ns > (FINE_TICK_NS if stamp.ctime_ns % 1_000_000_000 else COARSE_TICK_NS)


def _flush(path: str) -> None:
    """A write through a memory map moves the ctime only if its page has been saved since the last such write."""
    with suppress(OSError), Path(path).open("rb") as file:
        os.fsync(file.fileno())


def _drop_oldest(folder: Path) -> None:
    with suppress(OSError):  # another server is at work in the folder
        entries = sorted(filter(Path.is_file, folder.iterdir()), key=lambda entry: entry.stat().st_mtime_ns)
        for entry in entries[:-MAX_ENTRIES]:
            entry.unlink()
