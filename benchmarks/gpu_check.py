"""Runs everything that needs a real GPU: first the checks, side by side, and then the benchmark alone.

It needs neither Ray nor a download, and runs from a checkout that is not installed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from warmslot.errors import StartupError
from warmslot.kernels.cuda.runtime import switches
from warmslot.loading.gpu import open_gpu

ROOT = Path(__file__).parents[1]
LIMIT_S = 600
"""Each part may take this long. The checks share the time, as they run side by side."""

SHOWN_LINES = 25

PACKAGES = "numba-cuda[cu13]", "torch", "numpy", "pytest", "msgpack", "psutil", "tqdm", "xxhash"
"""The parts may import only these and what they require, because a borrowed GPU machine may have nothing else."""

_NOT_REHEARSED = {"sanitizer": "needs a GPU", "compiler": "has no small size"}


class Part(NamedTuple):
    name: str
    command: list[str]
    limit_s: int = LIMIT_S
    variables: tuple[tuple[str, str], ...] = ()


def parts(toy: bool) -> list[Part]:
    python, sizes = [sys.executable, "-m"], ["--toy"] * toy
    tests = [*python, "pytest", "-q", "-p", "no:cacheprovider", "tests/cuda", "-k"]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # The driver's bindings probe for entry points, which is no error; and torch's cache would hide overruns.
    sanitized = [sanitizer, "--error-exitcode", "1", "--report-api-errors", "no", *tests, "quick"]
    typed = ["embed *", "unpack *", "matmul *", "expert_matmul *"]
    every = [
        # It takes every weight type, on all cores. The other parts then find most of those kernels in the cache.
        Part("compiler", [*python, "warmslot", "doctor", "--compile-for", "sm_80", "sm_90", "--kernels", *typed]),
        Part("doctor", [*python, "warmslot", "doctor", "--device", "cuda"]),
        Part("tests", [*tests, "quick and (decoder or every_step)" if toy else "not compiled"]),
        Part("sanitizer", sanitized, variables=(("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)),
        Part("reuse", [*python, "benchmarks.gpu_reuse", *sizes]),
        Part("benchmark", [*python, "benchmarks.gpu_speed", *sizes]),
    ]
    return [part for part in every if not (toy and part.name in _NOT_REHEARSED)]


def _fault_of(part: Part, log: Path, toy: bool) -> str:
    variables = os.environ | dict(part.variables) | {"NUMBA_ENABLE_CUDASIM": str(int(toy))}
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(part.command, cwd=ROOT, env=variables, stdout=output, stderr=output)
        except FileNotFoundError:
            return f"{Path(part.command[0]).name} is not installed"
    try:
        return f"exit status {status}" if (status := process.wait(part.limit_s)) else ""
    except subprocess.TimeoutExpired:
        for each in *psutil.Process(process.pid).children(recursive=True), process:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        return f"not done in {part.limit_s} s"


def run(part: Part, folder: Path, toy: bool) -> bool:
    started_at, log = time.monotonic(), folder / f"{part.name}.log"
    fault = _fault_of(part, log, toy)
    lines = log.read_text(errors="replace").splitlines()
    shown = lines[-SHOWN_LINES:] if fault or part.name == "benchmark" else lines[-1:]
    verdict = f"FAILED, {fault}" if fault else "passed"
    print("\n".join([f"== {part.name}: {verdict} ({time.monotonic() - started_at:.0f} s)", *shown]), flush=True)
    return not fault


def main() -> int | str:
    names = [part.name for part in parts(False)]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=names, action="append", help="may be repeated (default: all)")
    parser.add_argument("--logs", type=Path, help="the folder for each part's output (default: a new temporary one)")
    parser.add_argument("--toy", action="store_true", help="rehearse on the simulator; the figures mean nothing")
    for flag, switch in ("--no-graphs", switches.NO_GRAPHS), ("--no-dependent-launch", switches.NO_DEPENDENT_LAUNCH):
        parser.add_argument(flag, dest="switches", action="append_const", const=switch, help=f"set {switch}=1")
    options = parser.parse_args()
    os.environ.update(dict.fromkeys(options.switches or (), "1"))
    for name, reason in _NOT_REHEARSED.items():
        if options.toy and name in (options.only or ()):
            parser.error(f"the {name} {reason}, so --toy has no such part")
    if not options.toy:
        os.environ["NUMBA_ENABLE_CUDASIM"] = "0"
        try:
            print(f"Checking the {open_gpu().name}.")
        except StartupError as error:
            return str(error)
    folder = options.logs or Path(tempfile.mkdtemp(prefix="warmslot-gpu-check-"))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The whole output goes to {folder}.", flush=True)

    chosen = [part for part in parts(options.toy) if part.name in (options.only or names)]
    checks = [part for part in chosen if part.name != "benchmark"]
    with ThreadPoolExecutor(len(names)) as pool:
        passed = list(pool.map(lambda part: run(part, folder, options.toy), checks))
    passed += [run(part, folder, options.toy) for part in chosen if part not in checks]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
