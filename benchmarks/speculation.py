"""Measures speculation: decoding with drafts over decoding without, in turns, and checks that the replies are equal.

Flags after `--` choose the drafter. The baseline is a second server without them. Prints a Markdown table.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from benchmarks.bandwidth import add_threads_flag
from benchmarks.servers import WARMSLOT, Running, running
from warmslot.bench.endpoint import BenchError
from warmslot.errors import WarmslotError

_CODE = """import csv
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: float
    quantity: int


def load_items(path):
    items = []
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            items.append(Item(row["name"], float(row["price"]), int(row["quantity"])))
    return items


def total_value(items):
    return sum(item.price * item.quantity for item in items)


def low_stock(items, threshold=5):
    return [item for item in items if item.quantity < threshold]


def report(path):
    items = load_items(path)
    print(f"{len(items)} items, worth {total_value(items):.2f}")
    for item in low_stock(items):
        print(f"only {item.quantity} left of {item.name}")
"""
_EDITS = (
    "Rename the function load_items to read_items",
    "Change the default threshold to 10",
    "Rename the field quantity to count",
    "Add a docstring to total_value",
)
TOPICS = (
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Explain why the Roman Empire declined, in a few paragraphs.",
    "Describe how a rainforest changes over the course of one day.",
    "Write an essay on whether cities should ban cars from their centres.",
)
_RECORDS = [
    json.dumps([{"id": n, "city": city, "active": n % 3 > 0, "score": 17 * n % 100} for n in range(8)], indent=1)
    for city in ("Lisbon", "Oslo", "Quito", "Hanoi")
]
_GREEDY, _SAMPLED = {"temperature": 0}, {"temperature": 0.8}


class Workload(NamedTuple):
    questions: Sequence[str]
    opening: str  # the start of the reply, which keeps a small model to its task
    sampling: dict[str, Any]


_EDITING = [f"```python\n{_CODE}```\n{edit}, and write out the whole file again." for edit in _EDITS]
_COPYING = [f"```json\n{records}\n```\nRepeat this JSON exactly." for records in _RECORDS]
WORKLOADS = {
    "edit": Workload(_EDITING, "```python\n", _GREEDY),
    "edit-sampled": Workload(_EDITING, "```python\n", _SAMPLED),
    "copy": Workload(_COPYING, "```json\n", _GREEDY),
    "prose": Workload(TOPICS, "", _GREEDY),
    "prose-sampled": Workload(TOPICS, "", _SAMPLED),
}


class Turn(NamedTuple):
    rate: float  # tokens/s of all streams, from the first token to the last
    replies: list[list[int]]
    drafted: int
    accepted: int


def _turn(server: Running, bodies: Sequence[dict[str, Any]]) -> Turn:
    """The prompts are cached first, so that the streams start together. The other server stays suspended."""
    server.resume()
    try:
        server.endpoint.complete([body | {"n_predict": 1} for body in bodies])
        streams = server.endpoint.complete(bodies)
    finally:
        server.suspend()
    tokens = sum(stream.timings["predicted_n"] - stream.first_tokens for stream in streams)
    seconds = max(stream.last_s for stream in streams) - min(stream.first_s for stream in streams)
    replies = [[token for event in stream.events for token in event["tokens"]] for stream in streams]
    drafted, accepted = (sum(each.timings.get(name, 0) for each in streams) for name in ("draft_n", "draft_n_accepted"))
    return Turn(tokens / seconds, replies, drafted, accepted)


def _row(servers: Sequence[Running], workload: Workload, streams: int, repeats: int, tokens: int) -> str:
    servers[0].resume()
    chats = ({"messages": [{"role": "user", "content": question}]} for question in workload.questions)
    prompts = [servers[0].endpoint.json("/apply-template", chat)["prompt"] + workload.opening for chat in chats]
    servers[0].suspend()
    fields = workload.sampling | {"n_predict": tokens, "return_tokens": True}
    plain, drafting = list[Turn](), list[Turn]()
    for run in range(repeats):
        seeds = range(run * streams, (run + 1) * streams)
        bodies = [fields | {"prompt": prompts[seed % len(prompts)], "seed": seed} for seed in seeds]
        for turns, server in list(zip((plain, drafting), servers, strict=True))[:: -1 if run % 2 else 1]:
            turns.append(_turn(server, bodies))
        if plain[-1].replies != drafting[-1].replies:
            raise BenchError("a reply differs with speculation")
    ratios = [ours.rate / theirs.rate for ours, theirs in zip(drafting, plain, strict=True)]
    rates = " | ".join(f"{median(turn.rate for turn in turns):.0f}" for turns in (plain, drafting))
    generated = sum(len(reply) for turn in drafting for reply in turn.replies)
    counts = f"{generated} | {sum(turn.drafted for turn in drafting)} | {sum(turn.accepted for turn in drafting)}"
    return f"{streams} | {rates} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | {counts}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    add_threads_flag(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=200, help="the most in a reply")
    parser.add_argument("--kv", default="f16", help="the type of both servers' keys and values")
    parser.add_argument("drafter", nargs="*", default=["--spec-type", "ngram-simple"])
    arguments = parser.parse_args()
    slots = max(arguments.streams)
    flags = ["-m", arguments.model, "-t", str(arguments.threads), "-np", str(slots), "-kvu"]
    flags += ["-c", str(slots * (arguments.tokens + 1024)), "-ctk", arguments.kv, "-ctv", arguments.kv]
    try:
        with running([*WARMSLOT, *flags]) as plain, running([*WARMSLOT, *flags, *arguments.drafter]) as drafting:
            print(
                "| Text | Streams | Plain, tokens/s | Drafting | Ratio: median (range) | Tokens | Drafted | Accepted |"
            )
            print("|---|---|---|---|---|---|---|---|")
            servers = plain, drafting
            try:
                for server in servers:
                    server.endpoint.complete([{"prompt": "Once upon a time", "n_predict": 32}])  # to warm up
                    server.suspend()
                for name in arguments.workloads:
                    for streams in arguments.streams:
                        row = _row(servers, WORKLOADS[name], streams, arguments.repeats, arguments.tokens)
                        print(f"| {name} | {row} |", flush=True)
            finally:
                for server in servers:
                    server.resume()
    except WarmslotError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
