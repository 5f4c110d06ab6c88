"""Stands in for NVIDIA's driver and for torch.cuda, and refuses what they would refuse."""

import ctypes
import math
import mmap
import os
import time
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver

from tests.cuda.emulator.machine import Launch, Module
from warmslot.kernels.cuda.runtime import device, toolchain
from warmslot.loading import gpu

NAME = os.environ.get("EMULATED_GPU", "H100")
_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_KB = {"H100": (9, 0, 132, 227), "T4": (7, 5, 40, 64)}[NAME]
CARD = SimpleNamespace(
    name=f"emulated {NAME}",
    major=_MAJOR,
    minor=_MINOR,
    multi_processor_count=_MULTIPROCESSORS,
    shared_memory_per_block_optin=_SHARED_KB << 10,
)
SUCCESS = driver.CUresult.CUDA_SUCCESS
_Attribute = driver.CUfunction_attribute
_PARAMETER_TYPES = {
    ctypes.c_int64: ("u64", np.int64),
    ctypes.c_void_p: ("u64", np.int64),
    ctypes.c_float: ("f32", np.float32),
}


class Graph:
    capturing = None

    def __init__(self):
        self.launches = []

    def capture_begin(self, capture_error_mode):
        assert not Graph.capturing
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None

    def replay(self):
        for launch in self.launches:
            launch()


class Event:
    passed_s = 0.0  # the events up to this time are known to have completed

    def __init__(self, enable_timing=False, blocking=False):
        self._is_timed = enable_timing

    def record(self):
        self._time_s = time.perf_counter()

    def wait(self):
        assert not Graph.capturing

    def synchronize(self):
        Event.passed_s = max(Event.passed_s, self._time_s)

    def elapsed_time(self, end):
        assert self._is_timed and end._is_timed and end._time_s <= Event.passed_s
        return 1e3 * (end._time_s - self._time_s)


class Gpu:
    def __init__(self):
        self._allocations = set()
        self._ptx_by_cubin = {}
        self._library = torch.library.Library("aten", "IMPL")

    def install(self):
        self._cached_cubin, toolchain.cached_cubin = toolchain.cached_cubin, self._noting_cubin
        device.DEVICE, device.zeros = torch.device("cpu"), self._zeros
        device.pinned = lambda *shape, dtype: torch.full(shape, -1).to(dtype)
        gpu._check_first_gpu = lambda: max(gpu.EXTRAS)
        gpu._cuda_version = lambda _: 1000 * max(gpu.EXTRAS)
        vars(driver).update({name: getattr(self, name) for name in dir(self) if name.startswith("cu")})
        vars(torch.cuda).update(
            get_device_properties=lambda _: CARD,
            is_available=lambda: True,
            mem_get_info=lambda: (80 << 30, 80 << 30),
            synchronize=self._require_no_capture,
            current_stream=lambda: SimpleNamespace(cuda_stream=int(bool(Graph.capturing))),
            Stream=object,
            stream=nullcontext,
            Event=Event,
            CUDAGraph=Graph,
        )
        self._library.impl("mm.dtype_out", _multiply, "CPU")
        self._library.impl("_scaled_dot_product_flash_attention", _flash_attention, "CPU")

    def _noting_cubin(self, name, ptx, architecture):
        self._ptx_by_cubin[cubin := self._cached_cubin(name, ptx, architecture)] = toolchain.adapted(ptx, architecture)
        return cubin

    def _zeros(self, *shape, dtype=torch.float32):
        """Allocates sparse memory with a gap after it, so that an overrun is caught."""
        self._require_no_capture()
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.zeros(shape, dtype=dtype)
        mapping = mmap.mmap(-1, size + 4096, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        tensor = torch.frombuffer(mapping, dtype=dtype, count=math.prod(shape)).view(shape)
        self._allocations.add(bounds := (tensor.data_ptr(), tensor.data_ptr() + size))
        weakref.finalize(mapping, self._allocations.discard, bounds)
        return tensor

    def _require_no_capture(self):
        assert not Graph.capturing, "that would spoil the graph that is being captured"

    def cuModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF")
        return SUCCESS, cubin

    def cuModuleGetFunction(self, cubin, name):
        assert b".text." + name + b"\0" in cubin
        module = Module(self._ptx_by_cubin[cubin])
        module.dynamic_bytes = (48 << 10) - module.static_bytes
        return SUCCESS, module

    def cuFuncGetAttribute(self, attribute, module):
        assert attribute == _Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        return SUCCESS, module.static_bytes

    def cuFuncSetAttribute(self, module, attribute, value):
        if attribute == _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            assert module.static_bytes + value <= CARD.shared_memory_per_block_optin
            module.dynamic_bytes = value
        return (SUCCESS,)

    def cuLaunchKernelEx(self, config, module, parameters, extra):
        values, types = parameters
        assert [_PARAMETER_TYPES[kind][0] for kind in types] == list(module.parameters.values())
        assert config.sharedMemBytes <= module.dynamic_bytes and int(config.hStream) == bool(Graph.capturing)
        arguments = [_PARAMETER_TYPES[kind][1](kind(v).value or 0) for v, kind in zip(values, types, strict=True)]
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        launch = partial(Launch, module, grid, config.blockDimX, config.sharedMemBytes, arguments, self._allocations)
        if Graph.capturing:
            Graph.capturing.launches.append(lambda: launch().run())
        else:
            launch().run()
        return (SUCCESS,)


def _multiply(a, b, out_dtype, *, out):
    assert a.dtype == b.dtype and out.dtype == out_dtype and out.shape == (len(a), b.shape[1])
    return out.copy_(a.float() @ b.float())


def _flash_attention(queries, keys, values, dropout_p=0.0, is_causal=False):
    assert is_causal and all(part.dtype == torch.float16 and part.stride(-1) == 1 for part in (queries, keys, values))
    visible = torch.arange(keys.shape[2]) <= torch.arange(keys.shape[2] - queries.shape[2], keys.shape[2])[:, None]
    floats = (part.float() for part in (queries, keys, values))
    mixed, unused = torch.nn.functional.scaled_dot_product_attention(*floats, visible, enable_gqa=True), torch.empty(0)
    return mixed.half(), unused, unused, unused, 0, 0, unused, unused, unused
