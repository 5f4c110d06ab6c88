"""The GPU as torch offers it: facts, memory, events and graphs. In the simulator, the host plays it."""

import math
import mmap
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import psutil
import torch

from warmslot.kernels.cuda.compiler import SIMULATED

DEVICE = torch.device("cpu" if SIMULATED else "cuda")


class DeviceInfo(NamedTuple):
    name: str
    capability: tuple[int, int]
    free_bytes: int
    total_bytes: int


def describe() -> DeviceInfo | None:
    """None if torch finds no GPU. Asking opens a CUDA context, whose memory then counts as used."""
    if SIMULATED:
        memory = psutil.virtual_memory()
        return DeviceInfo("numba's CUDA simulator", (8, 0), memory.available, memory.total)
    if not torch.cuda.is_available():
        return None
    torch.cuda.empty_cache()
    return DeviceInfo(_properties().name, divmod(architecture(), 10), *torch.cuda.mem_get_info())


@cache
def _properties() -> Any:
    return torch.cuda.get_device_properties(DEVICE)


def architecture() -> int:
    return _properties().major * 10 + _properties().minor


def multiprocessors() -> int:
    return 2 if SIMULATED else _properties().multi_processor_count


def shared_bytes_per_block() -> int:
    """The simulator has the least of any supported GPU."""
    return 99 << 10 if SIMULATED else _properties().shared_memory_per_block_optin


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """In the simulator it takes memory only where it is touched."""
    if not SIMULATED:
        return torch.zeros(shape, dtype=dtype, device=DEVICE)
    mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(mapping, dtype=dtype).view(shape)


def pinned(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeroed host memory for `copy_(..., non_blocking=True)` in either direction."""
    return zeros(*shape, dtype=dtype) if SIMULATED else torch.zeros(shape, dtype=dtype, pin_memory=True)


class Moment:
    """When the device gets past all the work queued so far."""

    def __init__(self) -> None:
        if SIMULATED:
            self._time_s = time.perf_counter()
        else:
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        if not SIMULATED:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        return self._time_s - earlier._time_s if SIMULATED else earlier._event.elapsed_time(self._event) / 1e3


def capture(launches: Callable[[], None]) -> Callable[[], None]:
    """Records the launches as a CUDA graph, and returns what replays it. They also run once, to load their kernels."""
    if SIMULATED:
        return launches
    launches()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        launches()
    return graph.replay
