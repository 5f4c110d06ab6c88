"""Loads a cubin into torch's CUDA context and launches it.

numba's own launcher cannot give a block more than 48 KB of shared memory, nor let a kernel start early.
"""

from typing import Any

import torch

from cuda.bindings import driver
from warmslot.kernels.cuda.runtime import device

_Attribute = driver.CUfunction_attribute


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reports {status.name}")
    return results[0] if results else None


class LoadedKernel:
    """A kernel in the driver. If it `overlaps`, it uses programmatic dependent launch."""

    def __init__(self, cubin: bytes, entry: str, parameters: tuple[type, ...], overlaps: bool) -> None:
        torch.cuda.synchronize()  # makes torch's context current in this thread
        self._parameters = parameters
        self._module = _checked(driver.cuModuleLoadData(cubin))
        self._function = function = _checked(driver.cuModuleGetFunction(self._module, entry.encode()))
        static_bytes = _checked(driver.cuFuncGetAttribute(_Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        self._set(
            _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device.shared_bytes_per_block() - static_bytes
        )
        self._config = driver.CUlaunchConfig()
        self._config.blockDimY = self._config.blockDimZ = 1
        if overlaps:
            # Kernels share a multiprocessor only if they divide its cache alike.
            self._set(_Attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs, self._config.numAttrs = [early], 1

    def _set(self, attribute: Any, value: int) -> None:
        _checked(driver.cuFuncSetAttribute(self._function, attribute, value))

    def launch(self, grid: tuple[int, ...], threads: int, shared_bytes: int, values: tuple[float, ...]) -> None:
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        _checked(driver.cuLaunchKernelEx(config, self._function, (values, self._parameters), 0))
