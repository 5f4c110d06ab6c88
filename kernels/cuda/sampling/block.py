"""Reductions over the threads of a sampling block. Every thread must call, and all get the same result.

The values are integers, so no result depends on how the work was divided. The threads number a power of two.

numba compiles a function anew, shared arrays included, for each Python constant that it is given. So the sampler passes
numpy constants to the functions that have such arrays.
"""

from typing import Any

import numpy as np

from warmslot.kernels.cuda.runtime.compiler import SIMULATED, device_function
from warmslot.kernels.cuda.runtime.primitives import block_size, shared_array, sync_block, thread_index

MAX_THREADS = 512
_GROUP = 32
_MAX_GROUPS = MAX_THREADS // _GROUP
_PITCH = _GROUP + 1  # each group's values start at another bank
_VALUES = _MAX_GROUPS * _PITCH


def block_threads(vocab_size: int) -> int:
    """The simulator pays for each thread, so there their number follows the vocabulary."""
    return min(1 << (vocab_size // 256).bit_length(), MAX_THREADS) if SIMULATED else MAX_THREADS


@device_function
def thread_count() -> Any:
    """Returns the block size. On a GPU it is a constant, which spares every strided loop a 64-bit division."""
    return block_size() if SIMULATED else MAX_THREADS


@device_function
def _group_count() -> Any:
    return (thread_count() + _GROUP - 1) // _GROUP


@device_function
def _combine(a: Any, b: Any, greatest: np.bool_) -> Any:
    return max(a, b) if greatest else a + b


@device_function
def _gather(values: Any, groups: Any, value: Any, greatest: np.bool_) -> None:
    """Shares each thread's value, and the sum or the greatest of each group's."""
    thread = thread_index()
    values[thread + thread // _GROUP] = value
    sync_block()
    if thread < _group_count():
        result = np.int64(0)
        for member in range(min(thread_count(), _GROUP)):
            result = _combine(result, values[thread * _PITCH + member], greatest)
        groups[thread] = result
    sync_block()


@device_function
def _reduce(value: Any, greatest: np.bool_) -> Any:
    values = shared_array(_VALUES, np.int64)
    groups = shared_array(_MAX_GROUPS, np.int64)
    _gather(values, groups, value, greatest)
    result = np.int64(0)
    for group in range(_group_count()):
        result = _combine(result, groups[group], greatest)
    return result


@device_function
def block_sum(value: Any) -> Any:
    return _reduce(value, np.False_)


@device_function
def block_max(value: Any) -> Any:
    """Returns the greatest of the threads' values, none of which may be negative."""
    return _reduce(value, np.True_)


@device_function
def _walk(values: Any, index: Any, count: Any, wanted: Any) -> tuple[Any, Any]:
    last = index + count - 1
    while index < last and values[index] < wanted:
        wanted -= values[index]
        index += 1
    return index, wanted


@device_function
def thread_reaching(value: Any, wanted: Any) -> tuple[Any, Any]:
    """Returns the thread at which the values add up to `wanted`, else the last, and how much is wanted of it.

    A barrier must separate two calls.
    """
    values = shared_array(_VALUES, np.int64)
    groups = shared_array(_MAX_GROUPS, np.int64)
    _gather(values, groups, value, np.False_)
    group, wanted = _walk(groups, np.int64(0), _group_count(), wanted)
    index, wanted = _walk(values, group * _PITCH, min(thread_count(), _GROUP), wanted)
    return index - group, wanted
