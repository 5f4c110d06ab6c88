"""`warmslot bench`, which runs the workloads against a URL and prints their speeds."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from itertools import islice
from statistics import median

from warmslot.bench import agent
from warmslot.bench.endpoint import Endpoint
from warmslot.bench.workloads import REPLY_TOKENS, WORKLOADS, timed_runs

AGENT = "agent"
_JSON_VERSION = 1


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-w",
        "--workload",
        action="append",
        choices=[*WORKLOADS, AGENT],
        help=f"may be repeated (default: all but {AGENT}, a long session that runs once and is timed whole)",
    )
    parser.add_argument("-r", "--repeats", type=positive, default=3, help="timed runs of each (default: %(default)s)")
    parser.add_argument(
        "-n", "--tokens", type=positive, default=REPLY_TOKENS, help=f"in each reply (default: {REPLY_TOKENS})"
    )


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "warmslot bench", description="Measures a llama-server-compatible server.", allow_abbrev=False
    )
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080", help="(default: %(default)s)")
    add_workload_flags(parser)
    parser.add_argument("--api-key", default=os.environ.get("LLAMA_API_KEY", "").split(",")[0], help="[LLAMA_API_KEY]")
    parser.add_argument("--json", action="store_true", help="print JSON, with every run's figure")
    return parser.parse_args(arguments)


def bench(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    endpoint = Endpoint(options.url, options.api_key)
    slots = endpoint.json("/props").get("total_slots")
    names = options.workload or list(WORKLOADS)
    rated_names = [name for name in names if name != AGENT]
    results: dict[str, object] = {}
    if rated_names and not options.json:
        print(f"{'Work':<36}{'tokens/s':>10}{'lowest':>10}{'highest':>10}", flush=True)
    for name in rated_names:
        workload = WORKLOADS[name]
        if slots and slots < workload.streams:
            print(f"note: the server has {slots} slots, so some of {workload.streams} streams wait", file=sys.stderr)
        rates = list(islice(timed_runs(endpoint, workload, options.tokens), options.repeats))
        results[name] = {"tokens_per_s": median(rates), "runs": rates}
        if not options.json:
            print(f"{workload.title:<36}{median(rates):>10.1f}{min(rates):>10.1f}{max(rates):>10.1f}", flush=True)
    if AGENT in names:
        run = agent.run_agent(endpoint)
        results[AGENT] = dataclasses.asdict(run)
        if not options.json:
            print(
                f"{agent.TITLE}: {run.seconds:.1f} s for {run.requests} requests, which computed"
                f" {run.computed_tokens:,} prompt tokens where {run.necessary_tokens:,} were necessary"
            )
    if options.json:
        report = {"version": _JSON_VERSION, "url": options.url, "slots": slots, "reply_tokens": options.tokens}
        print(json.dumps(report | {"workloads": results}, indent=2))
