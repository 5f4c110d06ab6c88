"""Measures each weight type's memory, speed and KL divergence beside llama.cpp and ik_llama.cpp.

The work folder keeps the model files and llama.cpp's divergences, so a second run makes none of them again.
"""

import argparse
import sys
import time
from pathlib import Path

from gguf import GGMLQuantizationType as TensorType

from benchmarks.bandwidth import add_threads_flag
from benchmarks.comparison.peers import add_peer_flags, programs
from benchmarks.comparison.results import add_result, read_results
from benchmarks.comparison.tables import TYPES, type_table
from benchmarks.comparison.type_precision import Precision
from benchmarks.comparison.type_speed import measure_speed, speed_model
from warmslot.bench.command import positive
from warmslot.errors import WarmslotError

STAGES = "prepare", "precision", "speed"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.weight_types", description=__doc__)
    parser.add_argument("original", type=Path, help="a small model as a GGUF file in F16, such as SmolLM2-135M")
    parser.add_argument("work", type=Path, help="a folder, which takes 9 GB for all types")
    add_peer_flags(parser)
    parser.add_argument("-o", "--out", type=Path, required=True, help="the JSON file that the figures are added to")
    parser.add_argument("--types", nargs="+", type=str.upper, choices=TYPES, default=TYPES, help="(default: all)")
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=STAGES,
        default=STAGES,
        help="prepare fills the work folder, and only speed needs an idle machine (default: all)",
    )
    parser.add_argument("-r", "--rounds", type=positive, default=3, help="timed runs of each (default: %(default)s)")
    add_threads_flag(parser)
    options = parser.parse_args()
    if not options.original.is_file():
        parser.error(f"{options.original} is not a file")
    return options


def _run(options: argparse.Namespace) -> None:
    read_results(options.out)  # so that a wrong file fails now, and not after minutes
    llama_benches = programs(options, "llama-bench") if "speed" in options.stages else {}
    precision = Precision(options.original, options.llama_cpp, options.work, options.threads)
    for stage in [stage for stage in STAGES if stage in options.stages]:
        for name in options.types:
            began, kind = time.perf_counter(), TensorType[name]
            if stage == "prepare":
                speed_model(kind, options.original, options.work)
                precision.peer_mean(kind)
            elif stage == "precision":
                add_result(options.out, "type_precision", name, precision.measure(kind), options.threads)
            else:
                model = speed_model(kind, options.original, options.work)
                figures = measure_speed(model, llama_benches, options.rounds, options.threads)
                add_result(options.out, "type_speed", name, figures, options.threads)
            print(f"{name}: {stage}, {time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)
    print(type_table(read_results(options.out)))


def main() -> None:
    try:
        _run(_parse())
    except (WarmslotError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
