"""Measures the host's part of the CUDA engine's steps, with no GPU.

The real cuda-bindings call a driver that does nothing, which takes a C compiler to build. torch's streams, events and
graphs have stand-ins too, so their own time is not counted. With --before, another checkout takes turns with this one.
"""

import argparse
import json
import math
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).parents[1]
STREAMS, DEPTHS = (1, 32, 256), (1024, 32_768)
PREFILL_TOKENS, PREFILL_STREAMS, EVICTED_AT_ONCE = 512, 8, 8

_SMALL_COPY_BYTES = 1 << 16
_MAP_NORESERVE = 0x4000


class _Idle:
    """Stands for an event, a stream or a graph. A replay is one call to the driver."""

    cuda_stream = 0

    def __init__(self, *_: object, **__: object) -> None: ...

    record = synchronize = wait = capture_begin = capture_end = __init__

    def elapsed_time(self, end: object) -> float:
        return 1.0

    def replay(self) -> None:
        from cuda.bindings import driver

        driver.cuGraphLaunch(0, 0)


def _stand_in_for_the_gpu() -> None:
    """Device memory is address space that is never touched, because the copies that a GPU would make are skipped."""
    import torch

    from warmslot.kernels.cuda.runtime import device, kernel, storage, toolchain

    pinned_at, torch_copy, torch_zeros = set(), torch.Tensor.copy_, torch.zeros

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch_zeros(shape, dtype=dtype)
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(mapping, dtype=dtype).view(shape)

    def pinned(*shape: int, dtype: torch.dtype) -> torch.Tensor:
        if (tensor := torch.empty(shape, dtype=dtype)).nbytes > _SMALL_COPY_BYTES:
            pinned_at.add(tensor.data_ptr())
        return tensor

    def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        is_awaited = not non_blocking and target.data_ptr() in pinned_at
        return torch_copy(target, source) if target.nbytes <= _SMALL_COPY_BYTES or is_awaited else target

    def any_zeros(*shape: Any, device: object = None, **options: Any) -> torch.Tensor:
        return (zeros if device else torch_zeros)(*shape, **options)

    h100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=227 << 10)
    replacements: dict[object, dict[str, object]] = {
        torch: {"zeros": any_zeros},
        torch.Tensor: {"copy_": copy},
        torch.cuda: {
            "get_device_properties": lambda _: h100,
            "stream": nullcontext,
            "graph": lambda *_, **__: nullcontext(),
        }
        | dict.fromkeys(["synchronize", "current_stream", "Stream", "Event", "CUDAGraph"], _Idle),
        device: {"DEVICE": torch.device("cpu"), "zeros": zeros, "pinned": pinned},
        storage.Storage: {"upload": _Idle},
        kernel.Kernel: {"to_ptx": lambda _: ".entry nothing"},
        toolchain: {"cached_cubin": lambda *_: b"nothing"},
    }
    for owner, attributes in replacements.items():
        for name, value in attributes.items():
            setattr(owner, name, value)


def _median_ms(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return 1e3 * median(times)


def _measures() -> Iterator[tuple[str, float]]:
    """Times whole steps of the engine, with the default sampler chain. The streams share a cached prompt."""
    from benchmarks.gpu_models import driving, random_prompt, random_weights
    from benchmarks.gpu_speed import Sizes
    from warmslot.collector import release_garbage
    from warmslot.kernels.interface import EngineLimits
    from warmslot.kernels.paging import pages_for

    def decoding(driver: Any, streams: int, depth: int) -> None:
        driver.begin(0, shared := random_prompt(Sizes().model, depth), 1, cached=True)
        list(driver.outputs())
        for slot_id in range(streams):
            driver.begin(slot_id, [*shared, slot_id], -1, cached=True)
        counts = (sum(output.token is not None for output in driver.engine.step()) for _ in range(100))
        assert streams in counts, "the streams never decode together"
        release_garbage()  # as a device actor does

    small, hybrid = random_weights(Sizes().model, "q4_0"), random_weights(Sizes().hybrid, "iq4_nl")
    for streams in STREAMS:
        for depth in DEPTHS:
            with driving(small, EngineLimits(2048, streams, depth + 1024, pages_for(depth) + 16 * streams)) as driver:
                decoding(driver, streams, depth)
                yield f"Decoding {streams} at a depth of {depth:,}, 8B", _median_ms(driver.engine.step, 100)
    for name, weights, states in ("8B", small, 0), ("27B hybrid", hybrid, 5 * (1 + PREFILL_STREAMS)):
        with driving(weights, EngineLimits(PREFILL_TOKENS, 1 + PREFILL_STREAMS, 1 << 15, 1024, states)) as driver:
            decoding(driver, PREFILL_STREAMS, 64)
            driver.begin(PREFILL_STREAMS, random_prompt(Sizes().model, 32_000, 1), 1)
            work = f"A step of {PREFILL_TOKENS} tokens, of which {PREFILL_STREAMS} decode, {name}"
            yield work, _median_ms(driver.engine.step, 50)
    with driving(small, EngineLimits(2048, 1, 8192, 128), ram_mb=2048) as driver:
        driver.begin(0, random_prompt(Sizes().model, 8000), 1, cached=True)
        list(driver.outputs())
        driver.cancel(0)
        times = []
        for _ in range(9):
            times.append(_median_ms(lambda: all(driver.engine.cache.evict() for _ in range(EVICTED_AT_ONCE)), 1))
            time.sleep(0.1)  # as the step that needed the pages would
        assert driver.engine.cache.ram_bytes == len(times) * EVICTED_AT_ONCE << 23
        yield f"Evicting a page of 8 MiB, {EVICTED_AT_ONCE} in a row", median(times) / EVICTED_AT_ONCE


def _measure_in(checkout: Path, driver_folder: str) -> dict[str, float]:
    variables = {"PYTHONPATH": str(checkout), "LD_LIBRARY_PATH": driver_folder, "NUMBA_ENABLE_CUDASIM": "0"}
    return json.loads(subprocess.check_output([sys.executable, "-P", __file__, "--child"], env=os.environ | variables))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_host", description=__doc__)
    parser.add_argument("--before", type=Path, metavar="CHECKOUT", help="another checkout of Warmslot to compare with")
    parser.add_argument("-r", "--rounds", type=int, default=3, help="(default: 3)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        _stand_in_for_the_gpu()
        print(json.dumps(dict(_measures())))
        return
    if options.before and not (options.before / "warmslot").is_dir():
        parser.error(f"{options.before} is no checkout of Warmslot")
    checkouts = [ROOT, options.before.resolve()] if options.before else [ROOT]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("libcuda_stand_in.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", f"{folder}/libcuda.so.1", source], check=True)
        rounds = [[_measure_in(checkout, folder) for checkout in checkouts] for _ in range(max(1, options.rounds))]
    print("| Host time of | ms |" + " Before | Ratio |" * bool(options.before))
    print("|---|---:|" + "---:|---:|" * bool(options.before))
    for name in rounds[0][0]:
        now, *before = (median(each[index][name] for each in rounds) for index in range(len(checkouts)))
        print(f"| {name} | {now:.3f} |" + "".join(f" {each:.3f} | {now / each:.2f} |" for each in before))


if __name__ == "__main__":
    main()
