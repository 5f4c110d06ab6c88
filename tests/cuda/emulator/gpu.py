"""Stands in for NVIDIA's driver and for torch.cuda, and refuses what they would refuse."""

import ctypes
import math
import mmap
import time
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver

from tests.cuda.emulator.machine import Launch, Module
from warmslot.kernels.cuda.runtime import device, toolchain
from warmslot.loading import gpu

H100 = SimpleNamespace(
    name="emulated H100", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=227 << 10
)
SUCCESS = driver.CUresult.CUDA_SUCCESS
_Attribute = driver.CUfunction_attribute
_PARAMETER_TYPES = {
    ctypes.c_int64: ("u64", np.int64),
    ctypes.c_void_p: ("u64", np.int64),
    ctypes.c_float: ("f32", np.float32),
}


class Graph:
    def __init__(self):
        self.launches = []

    def replay(self):
        for launch in self.launches:
            launch()


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self):
        self._time_s = time.perf_counter()

    def synchronize(self):
        self._has_passed = True

    def elapsed_time(self, end):
        assert self._is_timed and end._is_timed and end._has_passed
        return 1e3 * (end._time_s - self._time_s)


class Gpu:
    def __init__(self):
        self._allocations = set()
        self._ptx_by_cubin = {}
        self._captured = None  # the graph, while one is being captured on stream 1
        self._library = torch.library.Library("aten", "IMPL")

    def install(self):
        self._cached_cubin, toolchain.cached_cubin = toolchain.cached_cubin, self._noting_cubin
        device.DEVICE, device.zeros = torch.device("cpu"), self._zeros
        device.pinned = lambda *shape, dtype: torch.full(shape, -1).to(dtype)
        gpu._check_first_gpu = lambda: None
        gpu._cuda_version = lambda _: 1000 * gpu.CUDA_MAJOR
        vars(driver).update({name: getattr(self, name) for name in dir(self) if name.startswith("cu")})
        vars(torch.cuda).update(
            get_device_properties=lambda _: H100,
            is_available=lambda: True,
            mem_get_info=lambda: (80 << 30, 80 << 30),
            synchronize=self._require_no_capture,
            current_stream=lambda: SimpleNamespace(cuda_stream=int(bool(self._captured))),
            Stream=object,
            stream=nullcontext,
            Event=Event,
            CUDAGraph=Graph,
            graph=self._capturing,
        )
        self._library.impl("mm.dtype_out", _multiply, "CPU")
        self._library.impl("_scaled_dot_product_flash_attention", _flash_attention, "CPU")

    def _noting_cubin(self, name, ptx, architecture):
        self._ptx_by_cubin[cubin := self._cached_cubin(name, ptx, architecture)] = ptx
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
        assert not self._captured, "that would spoil the graph that is being captured"

    @contextmanager
    def _capturing(self, graph, capture_error_mode):
        self._captured = graph
        yield
        self._captured = None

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
            assert module.static_bytes + value <= H100.shared_memory_per_block_optin
            module.dynamic_bytes = value
        return (SUCCESS,)

    def cuLaunchKernelEx(self, config, module, parameters, extra):
        values, types = parameters
        assert [_PARAMETER_TYPES[kind][0] for kind in types] == list(module.parameters.values())
        assert config.sharedMemBytes <= module.dynamic_bytes and int(config.hStream) == bool(self._captured)
        arguments = [_PARAMETER_TYPES[kind][1](kind(v).value or 0) for v, kind in zip(values, types, strict=True)]
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        launch = partial(Launch, module, grid, config.blockDimX, config.sharedMemBytes, arguments, self._allocations)
        if self._captured:
            self._captured.launches.append(lambda: launch().run())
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
