"""Drives the front end with chats until it saturates, in front of a device that only emits tokens at a set pace."""

import argparse
import asyncio
import json
import os
import pickle
import socket
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.paced_server import SOCKET_VARIABLE
from benchmarks.servers import running
from tests.families import TEMPLATES
from tests.scripted import write_chat_model

PROSE = Path(__file__).parents[1] / "tests/models/prose.txt"
REPLY_TOKENS, WARM_UP_S = 1000, 4
_END = b"0\r\n\r\n"


class _Client(asyncio.Protocol):
    """Sends the same streamed chat again and again. It parses next to nothing, so that it is not what saturates."""

    def __init__(self, first, later, counts):
        self._first, self._request, self._counts, self._tail = first, later, counts, b""

    def connection_made(self, transport):
        self._transport = transport
        transport.write(self._first)

    def data_received(self, data):
        self._counts["tokens"] += data.count(b'"delta":{"content":')
        self._counts["errors"] += b'"error":' in data
        self._tail = (self._tail + data[-len(_END) :])[-len(_END) :]
        if self._tail == _END:
            self._counts["requests"] += 1
            self._transport.write(self._request)


def _chat(number, max_tokens):
    """Returns the request for a chat of about 1,000 tokens. With its thinking off, a reply is all content."""
    messages = [{"role": "system", "content": f"You are assistant {number}."}]
    messages.append({"role": "user", "content": (PROSE.read_text() * 3)[:4400]})
    options = {"max_tokens": max_tokens, "stream": True, "chat_template_kwargs": {"enable_thinking": False}}
    body = json.dumps({"messages": messages} | options).encode()
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


async def _drive(server, clients, max_tokens, seconds):
    """Returns the tokens and the requests of a second, and the cores that the front ends and their parent used."""
    counts, loop = dict.fromkeys(("tokens", "requests", "errors"), 0), asyncio.get_running_loop()
    port, first, *others = int(server.endpoint.url.rpartition(":")[2]), *server.processes()
    processes = [first, *(each for each in others if any("front_ends" in word for word in each.cmdline()))]
    transports = []
    for number in range(clients):
        first_tokens = 1 + max_tokens * number // clients  # so that the replies end at different times
        client = _Client(_chat(number, first_tokens), _chat(number, max_tokens), counts)
        transports.append((await loop.create_connection(lambda own=client: own, "127.0.0.1", port))[0])

    def totals():
        cpu_s = [sum(each.cpu_times()[:2]) for each in processes]
        return [time.perf_counter(), counts["tokens"], counts["requests"], *cpu_s]

    await asyncio.sleep(WARM_UP_S)
    before = totals()
    await asyncio.sleep(seconds)
    elapsed_s, *added = (now - then for now, then in zip(totals(), before, strict=True))
    for transport in transports:
        transport.abort()
    await asyncio.sleep(1)
    if counts["errors"] or not counts["tokens"]:
        sys.exit(f"error: {counts['errors']} requests failed, and {counts['tokens']} tokens came")
    tokens, requests, *cores = (count / elapsed_s for count in added)
    return tokens, requests, cores


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.front_end", description=__doc__)
    parser.add_argument("--streams", type=int, nargs="*", default=[64, 256, 1024, 2048])
    parser.add_argument("--pace", type=int, default=50, help="each stream's tokens a second (default: 50)")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 32], help="of requests for one token")
    parser.add_argument("--seconds", type=int, default=8)
    parser.add_argument("--front-ends", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as device:
        model, address = write_chat_model(Path(scratch), kept_tokens=None), f"{scratch}/device"
        os.environ[SOCKET_VARIABLE] = address
        flags = ["-m", str(model), "--device", "cpu", "-np", "1", "--chat-template-file", f"{TEMPLATES}/qwen3.jinja"]
        flags += ["--front-ends", str(options.front_ends)] * (options.front_ends > 1)
        with running([sys.executable, "-m", "benchmarks.paced_server", "serve", *flags]) as server:
            print("| Load | Delivered a second | Cores | CPU for each |\n|---|---:|---|---:|", flush=True)

            def report(load, rate, cores, unit, scale):
                used = " + ".join(f"{each:.2f}" for each in cores)
                print(f"| {load} | {rate:,.0f} | {used} | {sum(cores) / rate * scale:.3g} {unit} |", flush=True)

            device.sendto(pickle.dumps(options.pace), address)
            for streams in options.streams:
                tokens, _, cores = asyncio.run(_drive(server, streams, REPLY_TOKENS, options.seconds))
                report(f"{streams} streams, {streams * options.pace:,} tokens a second", tokens, cores, "us", 1e6)
            device.sendto(pickle.dumps(1000), address)
            for clients in options.clients:
                _, requests, cores = asyncio.run(_drive(server, clients, 1, options.seconds))
                report(f"Cached requests, {clients} at a time", requests, cores, "ms", 1e3)


if __name__ == "__main__":
    main()
