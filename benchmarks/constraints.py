"""Measures what a constraint costs: its replies' speed over that of free ones, in turns on one server.

Times run from the request to the last token, so they include compiling the grammar. Prints a Markdown table.
"""

import argparse
import sys
from collections.abc import Sequence
from statistics import median
from typing import Any

from benchmarks.bandwidth import add_threads_flag
from benchmarks.servers import WARMSLOT, running
from warmslot.bench.endpoint import Endpoint
from warmslot.bench.workloads import REPLY_TOKENS, Requests, check_work
from warmslot.errors import WarmslotError

_PROMPT_TOKENS = 16
_JSON_GBNF = r"""
root   ::= "[" ws (object "," ws){500} object "]"
object ::= "{" ws string ":" ws value ("," ws string ":" ws value)* "}" ws
value  ::= object | string | "-"? [0-9]{1,9} ws | ("true" | "false") ws
string ::= "\"" ([^"\\\x00-\x1f] | "\\" ["\\nt])* "\"" ws
ws     ::= [ \n]?
"""


def _records(title: dict[str, int], story: dict[str, int]) -> dict[str, Any]:
    fields = {"title": {"type": "string"} | title, "year": {"type": "integer"}, "story": {"type": "string"} | story}
    record = {"type": "object", "properties": fields, "required": list(fields)}
    return {"json_schema": {"type": "array", "items": record, "minItems": 500}}


CONSTRAINTS: dict[str, dict[str, Any]] = {  # no reply can end early under these
    "JSON schema": _records({}, {}),
    "JSON schema with long strings of counted length": _records({"maxLength": 80}, {"minLength": 200}),
    "GBNF for JSON": {"grammar": _JSON_GBNF},
    "GBNF for lines of words": {"grammar": r'root ::= ("- " [A-Za-z]+ (","? " " [A-Za-z]+)* ".\n"){500}'},
}


def _rate(endpoint: Endpoint, bodies: Sequence[dict[str, Any]]) -> float:
    streams = endpoint.complete(bodies)
    for body, stream in zip(bodies, streams, strict=True):
        check_work(body, stream.timings)
    seconds = max(stream.last_s for stream in streams) - streams[0].sent_s
    return sum(stream.timings["predicted_n"] for stream in streams) / seconds


def _row(endpoint: Endpoint, constraint: dict[str, Any], streams: int, repeats: int, tokens: int) -> str:
    requests, free, constrained = Requests(endpoint), list[float](), list[float]()
    _rate(endpoint, [requests.make(0, _PROMPT_TOKENS, 8) | constraint])  # to warm up
    for run in range(repeats):
        bodies = [requests.make(run * streams + index, _PROMPT_TOKENS, tokens) for index in range(streams)]
        turns = [(free, bodies), (constrained, [body | constraint for body in bodies])]
        for rates, batch in reversed(turns) if run % 2 else turns:
            rates.append(_rate(endpoint, batch))
    ratios = [ours / theirs for ours, theirs in zip(constrained, free, strict=True)]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{streams} | {median(free):.0f} | {median(constrained):.0f} | {spread}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.constraints", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    add_threads_flag(parser)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=REPLY_TOKENS, help="of each reply")
    arguments = parser.parse_args()
    slots = max(arguments.streams)
    context_tokens = slots * (arguments.tokens + 128)
    flags = ["-m", arguments.model, "-t", str(arguments.threads), "-np", str(slots), "-c", str(context_tokens)]
    try:
        with running([*WARMSLOT, *flags]) as server:
            print("| Constraint | Streams | Free, tokens/s | Constrained | Ratio: median (range) |")
            print("|---|---|---|---|---|")
            for title, constraint in CONSTRAINTS.items():
                for streams in arguments.streams:
                    row = _row(server.endpoint, constraint, streams, arguments.repeats, arguments.tokens)
                    print(f"| {title} | {row} |", flush=True)
    except WarmslotError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
