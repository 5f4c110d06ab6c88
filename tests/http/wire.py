"""Requests at the level of the socket, for what client libraries hide."""

import http.client
import json
import random
import secrets
import socket
from urllib.parse import urlsplit

from tests.server import wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_KEY = "sesame"
PAGE_ORIGIN = "http://page.test:3000"
HELLO = [{"role": "user", "content": "Hello!"}]
ENDLESS = {"prompt": "Once upon a time", "n_predict": 10**6, "ignore_eos": True}

CRAMPED_KEYS = ["first", "second", "third", "fourth"]
CRAMPED_POOL_TOKENS = 512
CRAMPED_DISK_MIN_TOKENS = 260


def key(text):
    return {"Authorization": f"Bearer {text}"}


def fresh_salt():
    """Makes a request cold, and leaves what it computes to those with the same salt."""
    return {"cache_salt": secrets.token_hex(8)}


def random_tokens(seed, count):
    return random.Random(seed).choices(range(1000, 40000), k=count)


def connect(server, receive_buffer_bytes=None):
    connection = socket.socket()
    connection.settimeout(120)
    if receive_buffer_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    return connection


def head(server, path, headers, method="POST"):
    lines = [f"{name}: {value}\r\n" for name, value in (server.headers | headers).items()]
    return f"{method} {path} HTTP/1.1\r\nHost: localhost\r\n{''.join(lines)}\r\n".encode()


def post(server, path, body, receive_buffer_bytes=None, headers=None):
    """A socket on which the request has been sent and nothing read."""
    data = json.dumps(body).encode()
    connection = connect(server, receive_buffer_bytes)
    connection.sendall(head(server, path, {"Content-Length": len(data)} | (headers or {})) + data)
    return connection


def response(connection):
    answer = http.client.HTTPResponse(connection)
    answer.begin()
    return answer


def events(answer):
    """Parses strictly: every event is one line of valid UTF-8."""
    assert (answer.status, answer.getheader("Content-Type")) == (200, "text/event-stream")
    *blocks, rest = answer.read().decode().split("\n\n")
    assert not rest
    assert all(block.startswith("data: ") and "\n" not in block for block in blocks)
    return [block[6:] if block == "data: [DONE]" else json.loads(block[6:]) for block in blocks]


def stream(server, path, body):
    with post(server, path, body | {"stream": True}) as connection:
        return events(response(connection))


def busy_slots(server):
    return [slot for slot in server.json("/slots") if slot["is_processing"]]


def wait_for_decoding(server, slots=1):
    def decoding():
        found = [slot for slot in busy_slots(server) if slot["next_token"][0]["n_decoded"] > 0]
        return found if len(found) == slots else None

    return wait_until(decoding)


def wait_for_idle(server):
    wait_until(lambda: not busy_slots(server))


def wait_for_log(server, text, after):
    wait_until(lambda: any(text in line for line in server.log[after:]))


def sampled(server, body):
    """All that exactness promises of a /completion: the tokens, their logprobs and the runners-up."""
    answer = server.json("/completion", {"n_predict": 12, "n_probs": 3} | body)
    assert len(answer["completion_probabilities"]) == answer["tokens_predicted"] > 0
    return answer["completion_probabilities"], answer["timings"]["cache_n"]
