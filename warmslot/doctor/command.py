"""`warmslot doctor`, which reports the hardware, checks the kernels or a whole server, and tunes the kernels."""

import argparse
import asyncio
import logging
import os
import platform
import re
import tempfile
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

from warmslot.doctor import record
from warmslot.doctor.kernels import compare_kernels
from warmslot.doctor.report import Report
from warmslot.errors import StartupError, WarmslotError
from warmslot.loading.gpu import OLDEST_ARCHITECTURE, UnusableGpuError, driver_release, open_gpu
from warmslot.machine import available_memory_bytes, is_simulated, usable_cores
from warmslot.settings import Settings

COMPILER_BYTES = 1 << 30
"""One compiling process may use this much memory."""


def _architecture(text: str) -> int:
    if not (match := re.fullmatch(r"sm_([0-9]{2,3})", text)) or int(match[1]) < OLDEST_ARCHITECTURE:
        raise argparse.ArgumentTypeError(f"expected sm_{OLDEST_ARCHITECTURE} or newer, such as sm_90, got {text!r}")
    return int(match[1])


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "warmslot doctor",
        description="Reports the hardware, and compares each kernel with its reference in torch on the device.",
        allow_abbrev=False,
    )
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="(default: auto)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--serve", action="store_true", help="check a whole server instead")
    mode.add_argument("--tune", action="store_true", help="instead, time every way to launch a model's GPU kernels")
    mode.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also write the hardware, the checks, the GPU's bandwidth and the tuned choices there, for a bug report",
    )
    mode.add_argument(
        "--compile-for",
        type=_architecture,
        nargs="+",
        action="extend",
        metavar="sm_NN",
        help="instead, compile every CUDA kernel into the kernel cache, with no GPU; fails on spills and on float64",
    )
    parser.add_argument("-m", "--model", help="for --tune, or for --serve (default: a small one with random weights)")
    parser.add_argument(
        "--kernels",
        nargs="+",
        metavar="PATTERN",
        help="for --compile-for: only those whose names match, as in 'matmul*'",
    )
    options = parser.parse_args(arguments)
    if options.kernels and not options.compile_for:
        parser.error("--kernels needs --compile-for")
    if options.model and not (options.serve or options.tune):
        parser.error("--model needs --serve or --tune")
    if options.tune and (not options.model or options.device == "cpu"):
        parser.error("--tune needs --model, and a GPU")
    return options


def doctor(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    if options.tune:
        _tune(options.model)
        return
    if options.compile_for:
        faults = _compile(options.compile_for, options.kernels or ["*"])
    elif options.serve:
        faults = asyncio.run(_check_server(options.model, options.device))
    else:
        faults = _check_kernels(options.device, Report(options.report))
    if failures := sum(map(bool, faults)):
        raise WarmslotError(f"{failures} of {len(faults)} checks failed")
    print(f"All {len(faults)} checks passed.")


def _show(name: str, fault: str) -> str:
    print(f"FAILED  {name}: {fault}" if fault else f"ok      {name}", flush=True)
    return fault


def _require(packages: Iterable[str], purpose: str) -> None:
    if missing := [package for package in packages if not find_spec(package.replace("-", "_"))]:
        raise StartupError(f"{purpose} needs {' and '.join(missing)}, which the cuda and dev extras install")


def _check_kernels(device: str, report: Report) -> list[str]:
    memory = f"{available_memory_bytes() / 1e9:.1f} GB of memory available"
    print(f"CPU: {platform.machine()}, {usable_cores()} cores, {memory}")
    print("Libraries:", ", ".join(f"{name} {version}" for name, version in record.libraries().items()))
    gpu = None
    if device == "cuda" or (device == "auto" and not is_simulated()):
        try:
            gpu = open_gpu()
        except UnusableGpuError as error:
            report.add_unusable_gpu(str(error))
            if device == "cuda":
                raise
            print(f"GPU: {error}")
    if gpu:
        memory = f"{gpu.free_bytes / 1e9:.1f} of {gpu.total_bytes / 1e9:.1f} GB free"
        print(f"GPU: {gpu.name}, sm_{gpu.capability[0]}{gpu.capability[1]}, {memory}; driver {driver_release()}")
        report.add_gpu(gpu)
    _require(["torch"], "comparing kernels with their references")
    print(f"Kernels on the {'GPU' if gpu else 'CPU'}:", flush=True)
    faults = []
    for name, fault in compare_kernels("cuda" if gpu else "cpu", thorough=True):
        faults.append(_show(name, fault))
        report.add_check(name, fault)
    for name, rate in report.add_bandwidths().items() if gpu else ():
        print(f"Bandwidth of {name}: {rate / 1e9:,.1f} GB/s")
    if gpu and any(faults):
        record.forget(record.fingerprint(gpu))
    elif gpu:
        from warmslot.kernels.reference.comparisons import FEATURES

        record.add(record.fingerprint(gpu), features=FEATURES)
    return faults


def _tune(model: str) -> None:
    from warmslot.doctor.preflight import preflight
    from warmslot.loading.model import open_model

    open_gpu()  # before a model is downloaded in vain
    logging.basicConfig(format="%(message)s")
    logging.getLogger("warmslot.doctor").setLevel(logging.INFO)
    settings = Settings.of(model=model, device="cuda")
    _, stage = preflight(open_model(settings).weights, settings, tunes_at_length=True)
    for name, (plan, seconds, default_seconds) in stage.choices:
        print(f"{name}: plan {plan} takes {seconds * 1e6:,.1f} us, and the default {default_seconds * 1e6:,.1f} us")
    faster = sum(choice.seconds < choice.default_seconds for _, choice in stage.choices)
    print(f"{faster} of {len(stage.choices)} launches are faster than their default. The next start uses them.")


async def _check_server(model: str | None, device: str) -> list[str]:
    from warmslot.doctor.serving import check_server
    from warmslot.doctor.small_model import write_small_model

    logging.basicConfig(format="server: %(message)s")
    logging.getLogger("warmslot.server").setLevel(logging.INFO)
    is_toy = device == "cuda" and is_simulated()
    with tempfile.TemporaryDirectory() as folder:
        model = model or str(write_small_model(Path(folder), is_toy))
        return [_show(*result) async for result in check_server(model, device, *((3, 2) if is_toy else (1500, 48)))]


def _compile(architectures: list[int], patterns: list[str]) -> list[str]:
    _require(["numba-cuda", "torch"], "compiling for a GPU")
    os.environ["NUMBA_ENABLE_CUDASIM"] = "0"

    from warmslot.kernels.cuda.runtime import kernel_cache
    from warmslot.kernels.cuda.runtime.compile_check import check, shipped_kernels

    if not (kernels := [each for each in shipped_kernels() if any(fnmatch(each.name, name) for name in patterns)]):
        raise WarmslotError(f"no kernel's name matches {' or '.join(patterns)}")
    try:
        print(f"The kernel cache is {kernel_cache.folder()}.", flush=True)
    except FileNotFoundError as error:
        print(f"No kernel is kept, as {error.strerror} and XDG_CACHE_HOME is not set.", flush=True)
    workers = max(1, min(usable_cores(), available_memory_bytes() // COMPILER_BYTES))
    try:
        return [
            _show(f"{report.kernel}, sm_{report.architecture}, {report.registers} registers", ", ".join(report.faults))
            for report in check(architectures, kernels, workers)
        ]
    except RuntimeError as error:
        raise WarmslotError(str(error)) from error
