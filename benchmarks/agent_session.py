"""Times a simulated agent's session on Warmslot and on llama-server, both with their default cache settings."""

import argparse
import shlex
import sys
from collections import defaultdict
from statistics import median

from benchmarks.bandwidth import add_threads_flag
from benchmarks.servers import WARMSLOT, running
from warmslot.bench import agent
from warmslot.bench.command import positive
from warmslot.errors import WarmslotError

TARGET = 5.0
CONTEXT_TOKENS = 32768  # four slots fit without sharing, so that the peer fails no request


def report(options: argparse.Namespace) -> None:
    common = ["-m", options.model, "-t", str(options.threads), "-c", str(CONTEXT_TOKENS)]
    turns = [("Warmslot", [*WARMSLOT, *common]), ("llama-server", [options.peer, *common, *options.peer_flags])]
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
    print(f"\nRatio {ratio:.2f}x; target {TARGET:g}x, {'met' if ratio >= TARGET else 'missed'}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agent_session", description=__doc__)
    parser.add_argument("peer", help="the path of llama-server")
    parser.add_argument("model", help="a GGUF file")
    add_threads_flag(parser)
    parser.add_argument("--sessions", type=positive, default=3, help="on each server (default: %(default)s)")
    parser.add_argument("--peer-flags", type=shlex.split, default=[], help="as in --peer-flags='-fa off'")
    try:
        report(parser.parse_args())
    except (WarmslotError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
