"""Runs Warmslot and llama-server in turn on the same GGUF files and threads, and prints a Markdown table.

For each rate the peer first tries a few flags in trials, and its fastest ones go into the timed runs. In the
agent's session both servers keep their default cache and batch settings. While one server runs, the other is suspended.
"""

import argparse
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from operator import truediv
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.bandwidth import add_threads_flag, read_bandwidth
from benchmarks.servers import WARMSLOT, running
from warmslot.bench import agent
from warmslot.bench.command import AGENT, add_workload_flags, positive
from warmslot.bench.workloads import WORKLOADS, timed_runs
from warmslot.errors import WarmslotError
from warmslot.loading.model import open_model
from warmslot.models.spec import ModelWeights
from warmslot.settings import Settings

Q8_0_TARGETS = {"decode": 1.2, "prefill": 3.0, "batch": 3.0, "depth": 1.5}
HYBRID_AND_EXPERT_TARGETS = {"prefill": 1.5}
GEMMA4_TARGETS = {"decode": 1.1, "prefill": 1.5}
OUR_FLAGS = {"decode": "", "prefill": "", "batch": "-np 16", "depth": ""}
PEER_ALWAYS = "-np 1 --cache-ram 0"  # it would otherwise copy slots to RAM between requests; later flags win
_ATTENTION = ("-fa on", "-fa off")
PEER_CHOICES: dict[str, list[tuple[str, ...]]] = {  # every combination is tried
    "decode": [_ATTENTION],
    "prefill": [_ATTENTION, ("-ub 512", "-ub 128", "-ub 1024")],
    "batch": [_ATTENTION, ("-np 16 -kvu", "-np 16 -no-kvu")],
    "depth": [_ATTENTION],
}
TRIAL_REPLY_TOKENS = 64
AGENT_TARGET = 5.0
AGENT_CONTEXT_TOKENS = 32768  # four slots fit without sharing, so that the peer fails no request

Rates = dict[str, list[float]]


class Comparison(NamedTuple):
    ours: float
    theirs: float
    ratios: list[float]  # one for each pair of neighbouring runs
    peer_flags: str


def _peer_choice(text: str) -> tuple[str, str]:
    name, _, flags = text.partition("=")
    if name not in (*WORKLOADS, AGENT):
        raise argparse.ArgumentTypeError(
            f"expected WORKLOAD=FLAGS, with a workload from {', '.join(WORKLOADS)}, {AGENT}"
        )
    return name, flags


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("peer", help="the path of llama-server")
    parser.add_argument("models", nargs="+", metavar="gguf")
    add_workload_flags(parser)
    add_threads_flag(parser)
    parser.set_defaults(repeats=9)
    parser.add_argument("--sessions", type=positive, default=3, help="of the agent, on each server (default: 3)")
    parser.add_argument("--trial-repeats", type=positive, default=3, help="timed runs of each trial (default: 3)")
    parser.add_argument(
        "--peer-flags",
        action="append",
        type=_peer_choice,
        default=[],
        metavar="WORKLOAD=FLAGS",
        help="skip the trials for a workload, as in 'batch=-fa off -np 16 -kvu'; may be repeated",
    )
    return parser.parse_args()


def _in_turns(commands: dict[str, Sequence[str]], name: str, repeats: int, reply_tokens: int) -> Rates:
    """Returns each server's rates. They take turns, so that a machine whose speed drifts treats all alike."""
    rates: Rates = {label: [] for label in commands}
    with ExitStack() as stack:
        turns = []
        for label, command in commands.items():
            server = stack.enter_context(running(command))
            turns.append((label, server, timed_runs(server.endpoint, WORKLOADS[name], reply_tokens)))
            stack.callback(server.resume)
            server.suspend()
        for _ in range(repeats):
            for label, server, runs in turns:
                server.resume()
                rates[label].append(next(runs))
                server.suspend()
            turns.reverse()
    for label, figures in rates.items():
        print(f"{name} [{label}]:", *(f"{figure:.1f}" for figure in figures), file=sys.stderr, flush=True)
    return rates


def _best_peer_flags(peer: Sequence[str], name: str, options: argparse.Namespace) -> str:
    if (fixed := dict(options.peer_flags).get(name)) is not None:
        return fixed
    commands = {flags: [*peer, *flags.split()] for flags in map(" ".join, product(*PEER_CHOICES[name]))}
    rates = _in_turns(commands, name, options.trial_repeats, TRIAL_REPLY_TOKENS)
    return max(rates, key=lambda flags: median(rates[flags]))


def _compare(model: str, name: str, options: argparse.Namespace) -> Comparison:
    common = ["-m", model, "-t", str(options.threads), "-c", "8192"]
    peer = [options.peer, *common, *PEER_ALWAYS.split()]
    flags = _best_peer_flags(peer, name, options)
    commands = {"Warmslot": [*WARMSLOT, *common, *OUR_FLAGS[name].split()], "peer": [*peer, *shlex.split(flags)]}
    ours, theirs = _in_turns(commands, name, options.repeats, options.tokens).values()
    return Comparison(median(ours), median(theirs), list(map(truediv, ours, theirs)), flags)


def _step_bytes(weights: ModelWeights) -> int:
    """A step reads only the experts in use, and one row of each table of embeddings that is not the output matrix."""
    output = "output.weight" if "output.weight" in weights.matrices else "token_embd.weight"
    unread = sum(matrix.nbytes for name, matrix in weights.matrices.items() if "token_embd" in name and name != output)
    if experts := weights.spec.experts:
        expert_bytes = sum(matrix.nbytes for name, matrix in weights.matrices.items() if "_exps." in name)
        unread += expert_bytes * (experts.count - experts.used) // experts.count
    return sum(matrix.nbytes for matrix in weights.matrices.values()) - unread


def _targets(weights: ModelWeights) -> dict[str, float]:
    """Returns the ratios to reach. For any other workload the ratio is 1."""
    if weights.spec.architecture == "gemma4":
        return GEMMA4_TARGETS
    if weights.spec.layers_with("recurrent") or weights.spec.experts:
        return HYBRID_AND_EXPERT_TARGETS
    return Q8_0_TARGETS if weights.matrices["blk.0.attn_q.weight"].type == "q8_0" else {}


def _report_rates(model: str, names: list[str], options: argparse.Namespace) -> None:
    weights = open_model(Settings.of(model=model)).weights
    decodes = "decode" in names
    bandwidth = read_bandwidth(options.threads) if decodes else 0.0
    results = {name: _compare(model, name, options) for name in names}
    print("| Work | Warmslot, tokens/s | llama-server, tokens/s | Ratio (range) | Target | llama-server's flags |")
    print("|---|---:|---:|---:|---|---|")
    for name, (ours, theirs, ratios, flags) in results.items():
        target = _targets(weights).get(name, 1.0)
        ratio = f"{median(ratios):.2f}x ({min(ratios):.1f} to {max(ratios):.1f})"
        verdict = f"{target:g}x, {'met' if median(ratios) >= target else 'missed'}"
        print(f"| {WORKLOADS[name].title} | {ours:.0f} | {theirs:.0f} | {ratio} | {verdict} | `{flags}` |")
    if decodes:
        bandwidth = max(bandwidth, read_bandwidth(options.threads))  # a disturbed pass would flatter both servers
        size = _step_bytes(weights)
        ours, theirs = (rate * size / bandwidth for rate in (results["decode"].ours, results["decode"].theirs))
        print(f"\nA token reads {size / 1e6:.0f} MB of matrices, and memory reads at {bandwidth / 1e9:.1f} GB/s.")
        print(f"One stream reaches {ours:.0%} of that with Warmslot and {theirs:.0%} with llama-server.")
    print(flush=True)


def _report_agent(model: str, options: argparse.Namespace) -> None:
    common = ["-m", model, "-t", str(options.threads), "-c", str(AGENT_CONTEXT_TOKENS)]
    peer_flags = shlex.split(dict(options.peer_flags).get(AGENT, ""))
    turns = [("Warmslot", [*WARMSLOT, *common]), ("llama-server", [options.peer, *common, *peer_flags])]
    runs = defaultdict(list)
    for _ in range(options.sessions):
        for label, command in turns:
            with running(command) as server:
                runs[label].append(agent.run_agent(server.endpoint))
            print(label, runs[label][-1], file=sys.stderr, flush=True)
        turns.reverse()
    seconds = {label: median(run.seconds for run in its_runs) for label, its_runs in runs.items()}
    print(f"| {agent.TITLE} | Seconds | Prompt tokens computed | Necessary |\n|---|---:|---:|---:|")
    for label, its_runs in runs.items():
        computed = median(run.computed_tokens for run in its_runs)
        necessary = median(run.necessary_tokens for run in its_runs)
        print(f"| {label} | {seconds[label]:.1f} | {computed:,.0f} | {necessary:,.0f} |")
    ratio = seconds["llama-server"] / seconds["Warmslot"]
    print(
        f"\nRatio {ratio:.2f}x; target {AGENT_TARGET:g}x, {'met' if ratio >= AGENT_TARGET else 'missed'}.", flush=True
    )


def main() -> None:
    options = _parse()
    names = options.workload or list(WORKLOADS)
    try:
        for model in options.models:
            print(f"\n### {Path(model).name}, {options.threads} threads\n", flush=True)
            if rated_names := [name for name in names if name != AGENT]:
                _report_rates(model, rated_names, options)
            if AGENT in names:
                _report_agent(model, options)
    except (WarmslotError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
