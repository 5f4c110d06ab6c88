"""Describes this machine's devices for --list-devices, in llama-server's words."""

import ctypes
from collections.abc import Iterator
from typing import Any

from warmslot.loading.gpu import load_driver
from warmslot.machine import available_memory_bytes, usable_cores


def describe_devices() -> str:
    cpu = f"CPU: {usable_cores()} cores ({available_memory_bytes() >> 20} MiB free)"
    gpus = _gpus(driver) if (driver := load_driver()) else ()
    return "\n  ".join(["Available devices:", *gpus, cpu])


def _gpus(driver: Any) -> Iterator[str]:
    """Asks the driver itself, so that it works before any extra is installed."""
    count, handle, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    name, free, total = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return
    for index in range(count.value):
        status = (
            driver.cuDeviceGet(ctypes.pointer(handle), index)
            or driver.cuDeviceGetName(name, len(name), handle)
            or driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), handle)
            or driver.cuCtxSetCurrent(context)
            or driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
        )
        memory = f"CUDA error {status}" if status else f"{total.value >> 20} MiB, {free.value >> 20} MiB free"
        yield f"CUDA{index}: {name.value.decode()} ({memory})"
