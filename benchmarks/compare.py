"""Runs Warmslot and llama-server in turn on the same GGUF files and threads, and prints a Markdown table.

For each rate the peer first tries a few flags in trials, and its fastest ones go into the timed rounds. In the
agent's session both servers keep their default cache and batch settings.
Only one server is alive at a time, and the one that goes first alternates from round to round.
"""

import argparse
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.bandwidth import add_threads_flag, read_bandwidth
from benchmarks.servers import WARMSLOT, running
from warmslot.bench import agent
from warmslot.bench.command import AGENT, add_workload_flags, positive
from warmslot.bench.endpoint import Endpoint
from warmslot.bench.workloads import WORKLOADS, measure
from warmslot.errors import WarmslotError
from warmslot.models.config import ModelWeights
from warmslot.models.model import open_model
from warmslot.settings import Settings

Q8_0_TARGETS = {"decode": 1.2, "prefill": 3.0, "batch": 3.0, "depth": 1.5}  # other types must be level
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


class Turn(NamedTuple):
    label: str
    command: Sequence[str]
    flags: dict[str, str]  # by workload
    slot_folder: Path | None = None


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
    parser.add_argument("--rounds", type=positive, default=3, help="starts of each server (default: 3)")
    parser.add_argument("--trial-repeats", type=positive, default=2, help="timed runs of each trial (default: 2)")
    parser.add_argument(
        "--peer-flags",
        action="append",
        type=_peer_choice,
        default=[],
        metavar="WORKLOAD=FLAGS",
        help="skip the trials for a workload, as in 'batch=-fa off -np 16 -kvu'; may be repeated",
    )
    return parser.parse_args()


def _measure(endpoint: Endpoint, name: str, options: argparse.Namespace, slot_folder: Path | None) -> list[float]:
    """With a `slot_folder`, a prompt that is not timed is read once, and later starts restore it from a slot file."""
    keeps_prompt = slot_folder and WORKLOADS[name].cached
    is_saved = slot_folder and (slot_folder / name).exists()
    if is_saved:
        endpoint.json("/slots/0?action=restore", {"filename": name})
    rates = measure(endpoint, WORKLOADS[name], options.repeats, options.tokens)
    if keeps_prompt and not is_saved:
        endpoint.json("/slots/0?action=save", {"filename": name})
    return rates


def _log(label: str, name: str, flags: str, figures: Sequence[float]) -> None:
    print(f"{label} {name} [{flags}]:", *(f"{figure:.1f}" for figure in figures), file=sys.stderr, flush=True)


def _run(turn: Turn, options: argparse.Namespace) -> Rates:
    """Measures each workload under its flags. Workloads with the same flags share a server."""
    rates = {}
    for shared in dict.fromkeys(turn.flags.values()):
        with running([*turn.command, *shlex.split(shared)]) as server:
            for name in (name for name in turn.flags if turn.flags[name] == shared):
                rates[name] = _measure(server.endpoint, name, options, turn.slot_folder)
                _log(turn.label, name, shared, rates[name])
    return rates


def _best_peer_flags(peer: Sequence[str], name: str, options: argparse.Namespace) -> str:
    if (fixed := dict(options.peer_flags).get(name)) is not None:
        return fixed

    def trial(flags: str) -> float:
        with running([*peer, *shlex.split(flags)]) as server:
            rates = measure(server.endpoint, WORKLOADS[name], options.trial_repeats, TRIAL_REPLY_TOKENS)
        _log("trial", name, flags, rates)
        return max(rates)

    return max(map(" ".join, product(*PEER_CHOICES[name])), key=trial)


def _rounds(model: str, names: list[str], options: argparse.Namespace) -> tuple[dict[str, Rates], dict[str, str]]:
    """Every timed run of "warmslot" and of "peer", and the peer's flags."""
    common = ["-m", model, "-t", str(options.threads), "-c", "8192"]
    peer = [options.peer, *common, *PEER_ALWAYS.split()]
    peer_flags = {name: _best_peer_flags(peer, name, options) for name in names}
    rates: dict[str, Rates] = {label: defaultdict(list) for label in ("warmslot", "peer")}
    with tempfile.TemporaryDirectory() as folder:
        turns = [
            Turn("warmslot", [*WARMSLOT, *common], {name: OUR_FLAGS[name] for name in names}),
            Turn("peer", [*peer, "--slot-save-path", folder], peer_flags, Path(folder)),
        ]
        for _ in range(options.rounds):
            for turn in turns:
                for name, runs in _run(turn, options).items():
                    rates[turn.label][name] += runs
            turns.reverse()
    return rates, peer_flags


def _step_bytes(weights: ModelWeights) -> int:
    """A step reads every matrix, but only one row of the embedding unless that is the output matrix too."""
    unread = weights.matrices["token_embd.weight"].nbytes if "output.weight" in weights.matrices else 0
    return sum(matrix.nbytes for matrix in weights.matrices.values()) - unread


def _report_rates(model: str, names: list[str], options: argparse.Namespace) -> None:
    weights = open_model(Settings(model=model)).weights
    decodes = "decode" in names
    bandwidth = read_bandwidth(options.threads) if decodes else 0.0
    rates, peer_flags = _rounds(model, names, options)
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
    print(flush=True)


def _report_agent(model: str, options: argparse.Namespace) -> None:
    common = ["-m", model, "-t", str(options.threads), "-c", str(AGENT_CONTEXT_TOKENS)]
    peer_flags = shlex.split(dict(options.peer_flags).get(AGENT, ""))
    turns = [("Warmslot", [*WARMSLOT, *common]), ("llama-server", [options.peer, *common, *peer_flags])]
    runs = defaultdict(list)
    for _ in range(options.rounds):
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
