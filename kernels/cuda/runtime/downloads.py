"""Copies device memory to the host, so that the caller waits neither for the device nor for RAM."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from warmslot.kernels.cuda.runtime import device

MOST_PINNED_BYTES = 256 << 20
"""The caller waits once the copies under way take this much pinned memory, which torch never gives back."""

Result = TypeVar("Result")

_worker = ThreadPoolExecutor(1, "warmslot-downloads")
_under_way: deque[tuple[threading.Event, int]] = deque()  # the end and the size of each copy, oldest first


def queue_download(
    source: torch.Tensor, written: device.Event | None, keep: Callable[[torch.Tensor], Result]
) -> Callable[[], Result]:
    """Queues a copy into pinned memory, and returns a function that waits for what `keep` makes of it.

    The copy starts after the event `written`, and any work that is queued later waits for it. `keep` runs on another
    thread, and must not hold on to its argument.
    """
    while _under_way and (_under_way[0][0].is_set() or sum(size for _, size in _under_way) >= MOST_PINNED_BYTES):
        _under_way.popleft()[0].wait()
    with device.side_stream():
        if written:
            written.hold_stream()
        copy, copied = device.download(source), device.Event(sleeps=True)
    copied.hold_stream()
    _under_way.append((ended := threading.Event(), source.nbytes))
    return _worker.submit(_finish, copy, copied, keep, ended).result


@device.detect_device_loss()
def _finish(
    copy: torch.Tensor, copied: device.Event, keep: Callable[[torch.Tensor], Result], ended: threading.Event
) -> Result:
    try:
        copied.wait()
        return keep(copy)
    finally:
        ended.set()
