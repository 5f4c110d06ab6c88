"""Wraps torch's view of the GPU: properties, memory, events and graphs. In the simulator, the host stands in."""

import math
import mmap
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from warmslot.kernels.cuda.runtime.compiler import AMPERE, SIMULATED
from warmslot.kernels.errors import DeviceLostError

DEVICE = torch.device("cpu" if SIMULATED else "cuda")

Allocate = Callable[..., torch.Tensor]
"""Either `zeros`, or a function that only counts the memory that it would take."""


class DeviceInfo(NamedTuple):
    name: str
    capability: tuple[int, int]
    free_bytes: int
    total_bytes: int


def describe() -> DeviceInfo | None:
    """Returns None if torch finds no GPU. It opens a CUDA context, whose memory then counts as used."""
    if SIMULATED:
        memory = psutil.virtual_memory()
        return DeviceInfo("numba's CUDA simulator", (8, 0), memory.available, memory.total)
    if not torch.cuda.is_available():
        return None
    torch.cuda.empty_cache()
    return DeviceInfo(_properties().name, divmod(architecture(), 10), *torch.cuda.mem_get_info())


def release_memory() -> None:
    """Gives the memory of freed tensors back to the driver, for other processes to use."""
    if not SIMULATED:
        torch.cuda.empty_cache()


@cache
def _properties() -> Any:
    return torch.cuda.get_device_properties(DEVICE)


def architecture() -> int:
    return _properties().major * 10 + _properties().minor


def is_ampere_or_newer() -> bool:
    return SIMULATED or architecture() >= AMPERE


def multiprocessors() -> int:
    return 2 if SIMULATED else _properties().multi_processor_count


def shared_bytes_per_block() -> int:
    """Returns the GPU's limit, or in the simulator the smallest limit of any supported GPU."""
    return 64 << 10 if SIMULATED else _properties().shared_memory_per_block_optin


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Allocates device memory. In the simulator, only the parts that are touched take memory."""
    if not SIMULATED or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device=DEVICE)
    mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(mapping, dtype=dtype).view(shape)


def without_memory(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def pinned(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocates host memory for a queued copy. torch does not hand it out again until the copy is done."""
    return torch.empty(shape, dtype=dtype, pin_memory=not SIMULATED)


def _in_pinned_memory(values: NDArray[Any]) -> torch.Tensor:
    tensor = pinned(*values.shape, dtype=getattr(torch, values.dtype.name))
    np.copyto(tensor.numpy(), values)
    return tensor


def upload(target: torch.Tensor, values: NDArray[Any]) -> None:
    """Queues a copy to the start of `target`, without waiting for the device."""
    target[: len(values)].copy_(_in_pinned_memory(values), non_blocking=True)


def to_device(values: NDArray[Any]) -> torch.Tensor:
    return _in_pinned_memory(values).to(DEVICE, non_blocking=True)


def download(source: torch.Tensor) -> torch.Tensor:
    """Queues a copy to the host, and returns the tensor that will hold it."""
    return pinned(*source.shape, dtype=source.dtype).copy_(source, non_blocking=True)


def read_on_side_stream(source: torch.Tensor) -> NDArray[Any]:
    """Copies to the host without waiting for the main stream, so nothing queued there may write the source."""
    with side_stream():
        return pinned(*source.shape, dtype=source.dtype).copy_(source).numpy()


def side_stream() -> AbstractContextManager[object]:
    return nullcontext() if SIMULATED else torch.cuda.stream(_stream("copies"))


@cache
def _stream(purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream()


def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """Multiplies 16-bit matrices into float32, which torch does directly only on a GPU."""
    if SIMULATED:
        torch.mm(a.float(), b.float(), out=out)
    else:
        torch.mm(a, b, torch.float32, out=out)


def attend_causally(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Computes causal attention for queries at the last positions. Several query heads may share a KV head."""
    if SIMULATED:
        visible = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril(keys.shape[2] - queries.shape[2])
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
    # torch's `causal_lower_right` ends in this call, but it would import torch's compiler and allocate a mask.
    return torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, values, is_causal=True)[0]


class Event:
    """A CUDA event, which completes when the device gets past all the work queued before it."""

    def __init__(self, sleeps: bool = False) -> None:
        """A thread that waits for it spins, unless it `sleeps`."""
        if SIMULATED:
            self._time_s = time.perf_counter()
        else:
            self._event = torch.cuda.Event(enable_timing=True, blocking=sleeps)
            self._event.record()

    def wait(self) -> None:
        if not SIMULATED:
            self._event.synchronize()

    def hold_stream(self) -> None:
        """Makes what is queued from now on wait for the event. The host goes on."""
        if not SIMULATED:
            self._event.wait()

    def seconds_since(self, earlier: "Event") -> float:
        return self._time_s - earlier._time_s if SIMULATED else earlier._event.elapsed_time(self._event) / 1e3


@contextmanager
def detect_device_loss() -> Iterator[None]:
    """Raises DeviceLostError if an error has spoiled the CUDA context, which shows in that even waiting fails."""
    try:
        yield
    except RuntimeError as error:
        try:
            Event().wait()
        except RuntimeError:
            cause = str(error).partition("\n")[0]
            raise DeviceLostError(f"the GPU has failed ({cause}); `warmslot doctor` checks it") from error
        raise


def capture(launches: Callable[[], None]) -> Callable[[], None]:
    """Records the launches as a CUDA graph without running them, and returns what replays it.

    `torch.cuda.graph` would wait for the step in flight, so this calls the graph itself.
    """
    if SIMULATED:
        return launches
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_stream("capture")):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    return graph.replay
