"""Measures Warmslot beside llama.cpp and ik_llama.cpp over HTTP, on the same GGUF files and threads.

Each peer runs with several sets of flags, and the fastest counts. While one server works, the others are suspended.
"""

import argparse
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.bandwidth import add_threads_flag
from benchmarks.comparison.peers import IK, LLAMA_CPP, add_peer_flags, programs
from benchmarks.comparison.results import OURS, Rates, add_result, read_results
from benchmarks.comparison.tables import server_table
from benchmarks.comparison.turns import in_turns
from benchmarks.servers import WARMSLOT, Running, running
from warmslot.bench import workloads
from warmslot.bench.command import positive
from warmslot.bench.workloads import Workload, timed_runs
from warmslot.errors import WarmslotError

WORKLOADS = {
    "decode": workloads.WORKLOADS["decode"],
    "prefill": replace(workloads.WORKLOADS["prefill"], title="Prefill of 384 tokens", prompt_tokens=384),
    "batch": replace(workloads.WORKLOADS["batch"], prompt_tokens=4),  # short, so that decoding takes most of the time
    "depth": replace(workloads.WORKLOADS["depth"], title="One stream at a depth of 2,048", prompt_tokens=2048),
}
CONTEXT_TOKENS = 4096
# The peers would otherwise copy slots to RAM between requests, and split a hybrid model's prompt for checkpoints.
_NO_COPIES = "--cache-ram 0 --ctx-checkpoints 0"
PEER_ALWAYS = {LLAMA_CPP: _NO_COPIES, IK: f"{_NO_COPIES} --log-disable"}  # its log would land in the current folder
_ATTENTION, _REPACKING = ["-fa on", "-fa off"], ["-rtr -fa on", "-fa on"]
PEER_FLAGS = {
    "decode": {LLAMA_CPP: _ATTENTION, IK: _REPACKING},
    "prefill": {LLAMA_CPP: _ATTENTION, IK: _REPACKING},
    "batch": {LLAMA_CPP: [f"{flags} -kvu" for flags in _ATTENTION], IK: _REPACKING},
    "depth": {LLAMA_CPP: _ATTENTION, IK: ["-rtr -fa on"]},
}


def _peer_flags(text: str) -> str:
    if text.partition(" ")[0] not in (LLAMA_CPP, IK):
        raise argparse.ArgumentTypeError(f"expected {LLAMA_CPP} or {IK}, followed by its flags")
    return text


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="gguf")
    add_peer_flags(parser)
    parser.add_argument("-o", "--out", type=Path, required=True, help="the JSON file that the figures are added to")
    parser.add_argument("-w", "--workload", action="append", choices=WORKLOADS, help="may be repeated (default: all)")
    parser.add_argument("-r", "--rounds", type=positive, default=3, help="timed runs of each (default: %(default)s)")
    parser.add_argument("-n", "--tokens", type=positive, default=32, help="in each reply (default: %(default)s)")
    parser.add_argument(
        "--also",
        action="append",
        type=_peer_flags,
        default=[],
        metavar="'PEER FLAGS'",
        help=f"further flags to try, as in '{IK} -rtr -fa off'; may be repeated",
    )
    add_threads_flag(parser)
    options = parser.parse_args()
    if missing := [model for model in options.models if not model.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    return options


def _commands(model: Path, name: str, options: argparse.Namespace) -> dict[str, list[str]]:
    """Returns the command of each contestant in a workload."""
    common = ["-m", str(model), *f"-t {options.threads} -c {CONTEXT_TOKENS} -np {WORKLOADS[name].streams}".split()]
    commands, servers = {OURS: [*WARMSLOT, *common]}, programs(options, "llama-server")
    labels = [f"{peer} {flags}" for peer, choices in PEER_FLAGS[name].items() for flags in choices]
    for label in labels + options.also:
        peer, *flags = shlex.split(label)
        if peer in servers:
            commands[label] = [str(servers[peer]), *common, *PEER_ALWAYS[peer].split(), *flags]
    return commands


@contextmanager
def _awake(server: Running) -> Iterator[None]:
    server.resume()
    yield
    server.suspend()


def _contestant(server: Running, workload: Workload, reply_tokens: int) -> Callable[[], float]:
    """Warms the server up, which also computes a cached prompt, and returns a function that times one run."""
    with _awake(server):
        runs = timed_runs(server.endpoint, workload, reply_tokens)

    def run() -> float:
        with _awake(server):
            return next(runs)

    return run


def _measure(model: Path, names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Rates]]:
    """The workloads have the same number of streams, so each server starts once for all of them."""
    servers: dict[str, Running] = {}
    with ExitStack() as stack:
        for name in names:
            began, contestants = time.perf_counter(), {}
            for label, command in _commands(model, name, options).items():
                if label not in servers:
                    servers[label] = stack.enter_context(running(command))
                    stack.callback(servers[label].resume)
                contestants[label] = _contestant(servers[label], WORKLOADS[name], options.tokens)
            rates = in_turns(contestants, options.rounds)
            print(f"{model.name}: {WORKLOADS[name].title}, {time.perf_counter() - began:.0f} s", file=sys.stderr)
            for label, runs in rates.items():
                print(f"  {label}:", *(f"{rate:.1f}" for rate in runs), file=sys.stderr, flush=True)
            yield name, rates


def main() -> None:
    options = _parse()
    names = [name for name in WORKLOADS if name in (options.workload or WORKLOADS)]
    try:
        read_results(options.out)  # so that a wrong file fails now, and not after minutes
        for model in options.models:
            for streams in sorted({WORKLOADS[name].streams for name in names}):
                group = [name for name in names if WORKLOADS[name].streams == streams]
                for name, rates in _measure(model, group, options):
                    add_result(options.out, name, model.stem, rates, options.threads)
        print(server_table(read_results(options.out)))
    except (WarmslotError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
