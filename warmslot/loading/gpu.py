"""Finds out whether this machine has a GPU that the CUDA kernels can run on, and if not, why."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distributions, version
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmslot.errors import StartupError
from warmslot.machine import is_simulated
from warmslot.settings import Rank

if TYPE_CHECKING:
    from warmslot.kernels.cuda.runtime.device import DeviceInfo

OLDEST_ARCHITECTURE = 75
EXTRAS = {12: "cuda12", 13: "cuda"}
"""The extra that installs torch and the compiler for each version of CUDA. A driver also runs older versions."""

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_CUDA_ERROR_STUB_LIBRARY, _CUDA_ERROR_NO_DEVICE = 34, 100
_DRIVER_RELEASE = Path("/proc/driver/nvidia/version")


class UnusableGpuError(StartupError):
    """The GPU cannot serve the model. With `--device auto`, the server logs the reason and uses the CPU."""


class FailedCheckError(StartupError):
    """The kernels gave wrong numbers on the GPU, or their check crashed or hung. Plainer launches may still work."""


class NoGpuError(UnusableGpuError):
    def __init__(self, message: str = "no NVIDIA GPU was found") -> None:
        super().__init__(message)


def load_driver() -> Any:
    """Returns NVIDIA's driver library, or None if there is none. Loading it touches no GPU."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def visible_gpus() -> list[str]:
    """Lists the GPUs by their names in CUDA_VISIBLE_DEVICES, without opening any."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(takewhile(lambda name: name and not name.startswith("-"), named.split(",")))
    count = ctypes.c_uint()
    with suppress(OSError):
        if not (library := ctypes.CDLL("libnvidia-ml.so.1")).nvmlInit_v2():
            library.nvmlDeviceGetCount_v2(ctypes.pointer(count))
            library.nvmlShutdown()
    return list(map(str, range(count.value)))


def named_gpus(indexes: Sequence[int]) -> list[str]:
    """Returns the names of these GPUs, or of all if none is given. A GPU that does not exist has an empty name."""
    if not indexes:
        return visible_gpus()
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(map(str, indexes))
    return ["".join(visible_gpus()[index:][:1]) for index in indexes]


def visible_to(rank: Rank, ranks: Sequence[Rank]) -> str:
    """Returns CUDA_VISIBLE_DEVICES for a rank's process. It runs on the first, and NCCL reaches the others directly."""
    return ",".join(dict.fromkeys(each.gpu for each in (rank, *ranks)))


def driver_release() -> str:
    if _DRIVER_RELEASE.exists():
        return " ".join(_DRIVER_RELEASE.read_text().partition("\n")[0].split())
    return "simulated" if is_simulated() else f"for CUDA {_cuda_version(load_driver())}"


def open_gpu() -> "DeviceInfo":
    """Opens the first visible GPU. This imports torch and creates a CUDA context, so no front end calls it."""
    cuda_major = max(EXTRAS) if is_simulated() else _check_first_gpu()
    advice = f"the {EXTRAS[cuda_major]} extra: run `make serve`, or `pip install '.[{EXTRAS[cuda_major]}]'`"
    if not (find_spec("torch") and find_spec("numba_cuda")):
        raise UnusableGpuError(f"the GPU needs {advice}")
    if (installed := int(version("cuda-bindings").partition(".")[0])) > cuda_major:
        raise UnusableGpuError(f"the NVIDIA driver runs CUDA {cuda_major} and not {installed}, so it needs {advice}")
    if installed < max(EXTRAS) and any(distributions(name="nvidia-nvvm")):
        raise UnusableGpuError(
            f"CUDA {installed} cannot use the compiler of a newer one: run `pip uninstall nvidia-nvvm`"
        )

    from warmslot.kernels.cuda.runtime.device import describe

    try:
        if gpu := describe():
            return gpu
    except RuntimeError as error:  # the GPU is full, or another process has it exclusively
        cause = str(error).partition("\n")[0]
        raise UnusableGpuError(f"the GPU cannot be opened ({cause}); see what nvidia-smi says") from error
    raise UnusableGpuError(f"the installed torch cannot use the GPU: install its build for CUDA {installed}")


def _check_first_gpu() -> int:
    """Returns the newest version of CUDA in `EXTRAS` that the driver runs.

    It asks the driver itself, so that nobody is told to install an extra for a GPU that is too old.
    """
    driver = load_driver()
    status = driver.cuInit(0) if driver else _CUDA_ERROR_NO_DEVICE
    if status in (_CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY):
        raise NoGpuError
    handle, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := (
        status
        or driver.cuDeviceGet(ctypes.pointer(handle), 0)
        or driver.cuDeviceGetName(name, len(name), handle)
        or driver.cuDeviceGetAttribute(ctypes.pointer(major), _CAPABILITY_MAJOR, handle)
        or driver.cuDeviceGetAttribute(ctypes.pointer(minor), _CAPABILITY_MINOR, handle)
    ):
        raise UnusableGpuError(f"the NVIDIA driver fails with CUDA error {status}; see what nvidia-smi says")
    if (architecture := 10 * major.value + minor.value) < OLDEST_ARCHITECTURE:
        needed = f"the kernels need sm_{OLDEST_ARCHITECTURE} or newer"
        raise UnusableGpuError(f"the {name.value.decode()} is sm_{architecture}; {needed}")
    if (cuda_major := _cuda_version(driver) // 1000) < min(EXTRAS):
        raise UnusableGpuError(
            f"the NVIDIA driver runs CUDA {cuda_major}; the kernels need CUDA {min(EXTRAS)} or newer"
        )
    return min(cuda_major, max(EXTRAS))


def _cuda_version(driver: Any) -> int:
    found = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.pointer(found))
    return found.value
