"""Asks the operating system which of ARM's optional instructions the CPU has. LLVM does not always know."""

import ctypes
import platform
import sys

from warmslot.kernels.cpu.runtime import darwin

AT_HWCAP, AT_HWCAP2 = 16, 26
_LINUX_BITS = {"dotprod": (AT_HWCAP, 20), "i8mm": (AT_HWCAP2, 13)}
_MACOS_NAMES = {"dotprod": "hw.optional.arm.FEAT_DotProd", "i8mm": "hw.optional.arm.FEAT_I8MM"}


def arm_features() -> list[str]:
    """Returns those that the kernels use, by LLVM's names. Other CPUs have none."""
    if platform.machine() not in ("aarch64", "arm64"):
        return []
    if sys.platform == "linux":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return [name for name, (word, bit) in _LINUX_BITS.items() if getauxval(word) >> bit & 1]
    return [name for name, key in _MACOS_NAMES.items() if darwin.sysctl_number(key)]
