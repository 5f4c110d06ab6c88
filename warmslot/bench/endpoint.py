"""The benchmark's HTTP client.

It often shares its cores with the server, so while the clock runs it only collects bytes. Parsing comes afterwards.
"""

import http.client
import io
import json
import re
import selectors
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from warmslot.errors import WarmslotError

_TIMEOUT_S = 1800  # the longest silence: a large model on a CPU takes minutes over a long prompt
_TOKEN_COUNT = re.compile(rb'"tokens_predicted":\s*(\d+)\D')
_PARTIAL_EVENT = re.compile(rb'"stop":\s*false[^\n]*\n\n')
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class BenchError(WarmslotError):
    """The server cannot be measured, or did not do the work that was asked of it."""


@dataclass
class Stream:
    """One streamed /completion. Times are `time.perf_counter()`."""

    sent_s: float
    first_s: float = 0.0
    first_tokens: int = 0  # the tokens delivered by `first_s`, as servers hold back part of a character
    last_s: float = 0.0
    timings: dict[str, Any] = field(default_factory=dict)  # as the server reports them
    events: list[dict[str, Any]] = field(default_factory=list, repr=False)
    received: bytearray = field(default_factory=bytearray, repr=False)

    def receive(self, data: bytes) -> None:
        self.last_s = time.perf_counter()
        self.received += data
        if not self.first_s and (count := _tokens_in(self.received)):
            self.first_s, self.first_tokens = self.last_s, count


def _tokens_in(received: bytearray) -> int:
    """ik_llama.cpp puts a count only in its last event, so until then each event counts as one token."""
    counts = _TOKEN_COUNT.findall(received)
    return int(counts[-1]) if counts else len(_PARTIAL_EVENT.findall(received))


class Endpoint:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self._explained(), closing(self._send(path, body)) as connection:
            return json.loads(_body(connection.getresponse(), path))

    @contextmanager
    def abandoned(self, body: dict[str, Any]) -> Iterator[socket.socket]:
        """Sends a completion, gives its unread socket, and hangs up at the end of the block."""
        with closing(self._send("/completion", body | {"stream": True})) as connection:
            yield connection.sock

    def complete(self, bodies: Sequence[dict[str, Any]]) -> list[Stream]:
        """Runs the completions together."""
        streams = []
        with self._explained(), selectors.DefaultSelector() as selector, ExitStack() as connections:
            for body in bodies:
                streams.append(Stream(time.perf_counter()))
                connection = connections.enter_context(closing(self._send("/completion", body | {"stream": True})))
                selector.register(connection.sock, selectors.EVENT_READ, (connection.sock, streams[-1]))
            _collect(selector)
            for stream in streams:
                stream.events = _events(stream.received)
                stream.timings = _timings(stream.events)
        return streams

    def _send(self, path: str, body: dict[str, Any] | None) -> http.client.HTTPConnection:
        url = urlsplit(self.url)
        if url.scheme not in _CONNECTIONS or not url.hostname:
            raise BenchError(f"expected a URL such as http://127.0.0.1:8080, got {self.url!r}")
        connection = _CONNECTIONS[url.scheme](url.netloc, timeout=_TIMEOUT_S)
        root = url.path.rstrip("/").removesuffix("/v1")
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, root + path, data, self._headers)
        return connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise BenchError(f"no usable answer from {self.url}: {error}") from error


def _collect(selector: selectors.BaseSelector) -> None:
    while selector.get_map():
        ready = selector.select(_TIMEOUT_S)
        if not ready:
            raise TimeoutError(f"silent for {_TIMEOUT_S} s")
        for key, _ in ready:
            connection, stream = key.data
            data = connection.recv(65536)
            if data:
                stream.receive(data)
            if not data or stream.received.endswith(b"\r\n0\r\n\r\n"):
                selector.unregister(connection)


def _body(response: http.client.HTTPResponse, path: str) -> bytes:
    body = response.read()
    if response.status != 200:
        raise BenchError(f"{path} answered {response.status}: {body[:300].decode(errors='replace')}")
    return body


def _events(received: bytearray) -> list[dict[str, Any]]:
    replay: Any = SimpleNamespace(makefile=lambda _: io.BytesIO(received))
    response = http.client.HTTPResponse(replay)
    response.begin()
    return [json.loads(line[5:]) for line in _body(response, "/completion").splitlines() if line.startswith(b"data:")]


def _timings(events: list[dict[str, Any]]) -> dict[str, Any]:
    final = events[-1] if events else {}
    if not final.get("stop") or "timings" not in final:
        raise BenchError(f"a stream ended without its timings: {json.dumps(final)[:300]}")
    return final["timings"]
