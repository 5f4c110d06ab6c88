"""The calls of macOS that describe Apple silicon and place threads on it."""

import ctypes
import sys
from functools import cache

QOS_CLASS_USER_INITIATED = 0x19


def sysctl(name: str) -> bytes:
    """Returns nothing if the system lacks the name, as every system but macOS does."""
    if sys.platform != "darwin":
        return b""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    has_failed = _libc().sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]


def sysctl_number(name: str) -> int:
    return int.from_bytes(sysctl(name), sys.byteorder)


def prefer_performance_cores() -> None:
    """macOS cannot pin a thread. It chooses the kind of core by the calling thread's quality of service."""
    if sys.platform == "darwin":
        _libc().pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
