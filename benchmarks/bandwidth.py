"""Measures how fast memory is read. That caps one stream's decoding, which reads every matrix for each token."""

import argparse
import mmap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import psutil
from llvmlite import ir
from numba.extending import intrinsic

_BUFFER_BYTES = 2 << 30  # far beyond any cache
_LINE_WORDS = 8
_PASSES = 3
# Reading several places at once, and asking for lines early, keeps more loads in flight. What is best varies by CPU.
_PATTERNS = [(places, ahead_bytes) for places in (1, 2, 4, 8) for ahead_bytes in (0, 1024, 4096)]


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), int32(0), int32(3), int32(1)])

    return numba.void(numba.int64), emit


@intrinsic
def _fold_line(context: Any, address: Any) -> Any:
    """ORs a whole cache line, read by the widest loads that the CPU has, into one word."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(64), _LINE_WORDS)
        fold = builder.module.declare_intrinsic(
            "llvm.vector.reduce.or.v8i64", (), ir.FunctionType(line.element, [line])
        )
        return builder.call(fold, [builder.load(builder.inttoptr(arguments[0], line.as_pointer()), align=64)])

    return numba.int64(numba.int64), emit


@cache
def _reader(places: int, ahead_bytes: int) -> Callable[[int, int], int]:
    @numba.njit("int64(int64, int64)", nogil=True)
    def read(start: int, size: int) -> int:
        stride = size // places
        folded = 0
        for line in range(start, start + stride, _LINE_WORDS * 8):
            for place in range(places):
                if ahead_bytes:
                    _prefetch(line + place * stride + ahead_bytes)
                folded |= _fold_line(line + place * stride)
        return folded

    return read


def read_bandwidth(threads: int) -> float:
    """Returns the bytes per second in the best pass of any pattern."""
    buffer = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    words = np.frombuffer(buffer, np.int64)
    words[:] = 1  # untouched pages would all be the one zero page
    # An odd number of lines for each place, so that the places do not compete for the same cache sets.
    share = ((_BUFFER_BYTES // threads // 512 - 67) | 1) * 512
    starts = [words.ctypes.data + thread * share for thread in range(threads)]
    readers = [_reader(*pattern) for pattern in _PATTERNS]
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for read in readers * _PASSES:
            began = time.perf_counter()
            folded = set(pool.map(read, starts, [share] * threads))
            seconds.append(time.perf_counter() - began)
            assert folded == {1}
    return share * threads / min(seconds)


def add_threads_flag(parser: argparse.ArgumentParser) -> None:
    cores = psutil.cpu_count(logical=False)
    parser.add_argument("-t", "--threads", type=int, default=cores, help="(default: %(default)s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_threads_flag(parser)
    print(f"{read_bandwidth(parser.parse_args().threads) / 1e9:.1f} GB/s")
