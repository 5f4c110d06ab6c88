"""Runs Warmslot and llama-server in turn on the same GGUF files and threads, and prints a Markdown table.

For each workload the peer first tries a few sets of flags, and its fastest set goes into the timed rounds.
Only one server is alive at a time, and the one that goes first alternates from round to round.
"""

import argparse
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.bandwidth import add_threads_flag, read_bandwidth
from benchmarks.servers import WARMSLOT, running
from warmslot.bench.command import add_workload_flags, positive
from warmslot.bench.workloads import WORKLOADS, measure
from warmslot.errors import WarmslotError
from warmslot.models.config import ModelWeights
from warmslot.models.model import open_model
from warmslot.settings import Settings

Q8_0_TARGETS = {"decode": 1.2, "prefill": 3.0, "batch": 3.0, "depth": 1.5}  # other types must be level
OUR_FLAGS = {"decode": "", "prefill": "", "batch": "-np 16", "depth": ""}
PEER_ALWAYS = "-np 1 --cache-ram 0"  # it would otherwise copy slots to RAM between requests; later flags win
PEER_CANDIDATES = {
    "decode": ["-fa on", "-fa off"],
    "prefill": [f"-fa {mode} -ub {size}" for mode in ("on", "off") for size in (128, 512, 1024)],
    "batch": [f"-fa {mode} -np 16 {pool}" for mode in ("on", "off") for pool in ("-kvu", "-no-kvu")],
    "depth": ["-fa on", "-fa off"],
}

Rates = dict[str, list[float]]


def _peer_choice(text: str) -> tuple[str, str]:
    name, _, flags = text.partition("=")
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"expected WORKLOAD=FLAGS, with a workload from {', '.join(WORKLOADS)}")
    return name, flags


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("peer", help="the path of llama-server")
    parser.add_argument("models", nargs="+", metavar="gguf")
    add_workload_flags(parser)
    add_threads_flag(parser)
    parser.add_argument("--rounds", type=positive, default=3, help="starts of each server (default: 3)")
    parser.add_argument(
        "--peer-flags",
        action="append",
        type=_peer_choice,
        default=[],
        metavar="WORKLOAD=FLAGS",
        help="skip the trials for a workload, as in 'batch=-fa off -np 16 -kvu'; may be repeated",
    )
    return parser.parse_args()


def _run(label: str, command: Sequence[str], flags: dict[str, str], options: argparse.Namespace) -> Rates:
    """Measures each workload under its flags. Workloads with the same flags share a server."""
    rates = {}
    for shared in dict.fromkeys(flags.values()):
        with running([*command, *shlex.split(shared)]) as server:
            for name in (name for name in flags if flags[name] == shared):
                rates[name] = measure(server.endpoint, WORKLOADS[name], options.repeats, options.tokens)
                figures = " ".join(f"{rate:.1f}" for rate in rates[name])
                print(f"{label} {name} [{shared}]: {figures}", file=sys.stderr, flush=True)
    return rates


def _best_peer_flags(peer: Sequence[str], name: str, options: argparse.Namespace) -> str:
    if (fixed := dict(options.peer_flags).get(name)) is not None:
        return fixed
    return max(PEER_CANDIDATES[name], key=lambda flags: max(_run("trial", peer, {name: flags}, options)[name]))


def _rounds(model: str, options: argparse.Namespace) -> tuple[dict[str, Rates], dict[str, str]]:
    """Every timed run of "warmslot" and of "peer", and the peer's flags."""
    names = options.workload or list(WORKLOADS)
    common = ["-m", model, "-t", str(options.threads), "-c", "8192"]
    peer = [options.peer, *common, *PEER_ALWAYS.split()]
    peer_flags = {name: _best_peer_flags(peer, name, options) for name in names}
    turns = [("warmslot", [*WARMSLOT, *common], {name: OUR_FLAGS[name] for name in names}), ("peer", peer, peer_flags)]
    rates: dict[str, Rates] = {label: defaultdict(list) for label, _, _ in turns}
    for _ in range(options.rounds):
        for label, command, flags in turns:
            for name, runs in _run(label, command, flags, options).items():
                rates[label][name] += runs
        turns.reverse()
    return rates, peer_flags


def _step_bytes(weights: ModelWeights) -> int:
    """A step reads every matrix, but only one row of the embedding unless that is the output matrix too."""
    unread = weights.matrices["token_embd.weight"].nbytes if "output.weight" in weights.matrices else 0
    return sum(matrix.nbytes for matrix in weights.matrices.values()) - unread


def _report(model: str, options: argparse.Namespace) -> None:
    weights = open_model(Settings(model=model)).weights
    decodes = "decode" in (options.workload or WORKLOADS)
    bandwidth = read_bandwidth(options.threads) if decodes else 0.0
    rates, peer_flags = _rounds(model, options)
    print(f"\n### {Path(model).name}, {options.threads} threads\n")
    print("| Work | Warmslot, tokens/s | llama-server, tokens/s | Ratio | Target | llama-server's flags |")
    print("|---|---:|---:|---:|---|---|")
    for name, flags in peer_flags.items():
        ours, theirs = median(rates["warmslot"][name]), median(rates["peer"][name])
        target = Q8_0_TARGETS[name] if weights.matrices["blk.0.attn_q.weight"].type == "q8_0" else 1.0
        verdict = f"{target:g}x, {'met' if ours >= target * theirs else 'missed'}"
        print(f"| {WORKLOADS[name].title} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f}x | {verdict} | `{flags}` |")
    if decodes:
        bandwidth = max(bandwidth, read_bandwidth(options.threads))  # a disturbed pass would flatter both servers
        size = _step_bytes(weights)
        ours, theirs = (median(rates[label]["decode"]) * size / bandwidth for label in ("warmslot", "peer"))
        print(f"\nA token reads {size / 1e6:.0f} MB of matrices, and memory reads at {bandwidth / 1e9:.1f} GB/s.")
        print(f"One stream reaches {ours:.0%} of that with Warmslot and {theirs:.0%} with llama-server.")
    sys.stdout.flush()


def main() -> None:
    options = _parse()
    try:
        for model in options.models:
            _report(model, options)
    except (WarmslotError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
