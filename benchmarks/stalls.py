"""Measures the longest gap in a running stream while the server takes in one very large request."""

import argparse
import http.client
import itertools
import json
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from benchmarks.servers import WARMSLOT, running
from warmslot.bench.command import positive
from warmslot.bench.endpoint import BenchError, Endpoint
from warmslot.errors import WarmslotError

_CONTEXT_TOKENS = 8192
_AFTERMATH_S = 0.5  # in which the server frees what the request left
_CHAT = "/v1/chat/completions"
_WORDS = "The quick brown fox jumps over the lazy dog. "
_HELLO = [{"role": "user", "content": "Hello!"}]

# A request that is accepted waits for the stream's slot until its first ping, so its prefill is not measured.
_QUEUED = {"id_slot": 0, "stream": True}


class _Trial(NamedTuple):
    status: int
    answer_s: float
    gap_s: float


def _text(megabytes: float, words: str = _WORDS) -> str:
    return words * int(megabytes * 1e6 / len(words.encode()))


def _said(text: str, count: int = 1) -> dict[str, Any]:
    return {"messages": [{"role": ("user", "assistant")[index % 2], "content": text} for index in range(count)]}


def _variable(value: object) -> dict[str, Any]:
    return {"messages": _HELLO, "chat_template_kwargs": {"unused": value}}


def _schema(properties: int) -> dict[str, Any]:
    fields = {f"field_{index}": {"type": "string", "description": _WORDS} for index in range(properties)}
    return {"type": "object", "properties": fields}


def _tools(count: int, properties: int) -> dict[str, Any]:
    functions = ({"name": f"tool_{index}", "parameters": _schema(properties)} for index in range(count))
    return {"messages": _HELLO, "tools": [{"type": "function", "function": function} for function in functions]}


_CASES: dict[str, tuple[str, Callable[[], dict[str, Any]]]] = {
    "nothing": ("/tokenize", lambda: {"content": "a"}),
    "60 MB of text": (_CHAT, lambda: _said(_text(60))),
    "60 MB of Chinese": (_CHAT, lambda: _said(_text(60, "敏捷的棕色狐狸跳过了懒狗。"))),
    "16,001 messages": (_CHAT, lambda: _said(_WORDS * 20, 16001)),
    "5,000 tools": (_CHAT, lambda: _tools(5000, 20)),
    "a tool of 300,000 fields": (_CHAT, lambda: _tools(1, 300_000)),
    "a schema of 300,000 fields": (_CHAT, lambda: {"messages": _HELLO, "json_schema": _schema(300_000)}),
    "a million empty arrays": (_CHAT, lambda: _variable([[]] * 10**6)),
    "250,000 empty arrays": (_CHAT, lambda: _variable([[]] * 250_000)),
    "a million keys": (_CHAT, lambda: _variable(dict.fromkeys(map(str, range(10**6)), 0))),
    "14,000 numbers of 4,000 digits": (_CHAT, lambda: _variable([10**3999] * 14_000)),
    "2 million token ids": ("/completion", lambda: {"prompt": [1000] * 2_000_000}),
    "128 prompts of 8,000 ids": ("/completion", lambda: {"prompt": [[1000 + index] * 8000 for index in range(128)]}),
    "/tokenize, 2 MB with pieces": ("/tokenize", lambda: {"content": _text(2, "1 2 3 "), "with_pieces": True}),
    "/detokenize, 2 million ids": ("/detokenize", lambda: {"tokens": [1000] * 2_000_000}),
    "/apply-template, 60 MB": ("/apply-template", lambda: _said(_text(60))),
}


def _ask(endpoint: Endpoint, path: str, data: bytes) -> int:
    with closing(http.client.HTTPConnection(urlsplit(endpoint.url).netloc, timeout=600)) as connection:
        connection.request("POST", path, data)
        answer = connection.getresponse()
        if answer.status >= 500:
            raise BenchError(f"{path} answered {answer.status}: {answer.read(300).decode(errors='replace')}")
        while answer.length and answer.read(2**16):
            pass
        return answer.status


def _note_arrivals(stream: socket.socket, arrivals: list[float], done: threading.Event) -> None:
    while not done.is_set() and stream.recv(2**16):
        arrivals.append(time.perf_counter())


def _trial(endpoint: Endpoint, path: str, data: bytes) -> _Trial:
    with endpoint.abandoned({"prompt": _WORDS, "ignore_eos": True, "id_slot": 0}) as stream:
        while b'"content"' not in (received := stream.recv(2**16)):
            if not received:
                raise BenchError("the stream did not start")
        began = time.perf_counter()
        arrivals, done = [began], threading.Event()
        reader = threading.Thread(target=_note_arrivals, args=(stream, arrivals, done))
        reader.start()
        try:
            status = _ask(endpoint, path, data)
            answer_s = time.perf_counter() - began
            time.sleep(_AFTERMATH_S)
        finally:
            done.set()
            reader.join()
    return _Trial(status, answer_s, max(later - earlier for earlier, later in itertools.pairwise(arrivals)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    args, flags = parser.parse_known_args()
    # One thread computes, which leaves a core to the front end: a gap then shows its locks, not a shortage of cores.
    command = [*WARMSLOT, "-m", args.model, "-c", str(_CONTEXT_TOKENS), "-t", "1", "--context-shift"]
    with running([*command, "--sse-ping-interval", "1", *flags]) as server:
        print(
            "| Request | MB | Status | Answered in (s) | Longest gap (ms): median | worst |\n|---|---|---|---|---|---|"
        )
        for name, (path, body) in _CASES.items():
            if args.only in name:
                data = json.dumps(body() | _QUEUED, ensure_ascii=False).encode()
                statuses, answers_s, gaps_s = zip(
                    *(_trial(server.endpoint, path, data) for _ in range(args.repeats)), strict=True
                )
                times = f"{median(answers_s):.2f} | {median(gaps_s) * 1e3:.0f} | {max(gaps_s) * 1e3:.0f}"
                print(f"| {name} | {len(data) / 1e6:.1f} | {statuses[0]} | {times} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except WarmslotError as error:
        sys.exit(str(error))
