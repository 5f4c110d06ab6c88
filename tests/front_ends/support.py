"""Reaches each of the front ends that share a port."""

import http.client
import json
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import psutil

from tests.server import wait_until


def front_ends(root_pid):
    found = []
    for process in psutil.Process(root_pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.cmdline()[-1:] == ["warmslot.api.front_ends.front_end"])
    return found


class Line:
    """A connection that one known front end has accepted, since the others were stopped meanwhile."""

    def __init__(self, server, process):
        self.process, self.headers = process, dict(server.headers)
        self.connection = http.client.HTTPConnection("127.0.0.1", urlsplit(server.url).port, timeout=120)
        with ExitStack() as stopped:
            for other in set(front_ends(server.process.pid)) - {process}:
                other.suspend()
                stopped.callback(other.resume)
                wait_until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
            self.open("GET", "/health").read()
        self.connection.auto_open = False

    def open(self, method, path, body=None, headers=None):
        self.connection.request(method, path, body and json.dumps(body), self.headers | (headers or {}))
        return self.connection.getresponse()

    def call(self, path, body=None, method=None, headers=None):
        answer = self.open(method or ("GET" if body is None else "POST"), path, body, headers)
        return answer.status, json.loads(answer.read() or "null")

    def json(self, path, body=None):
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    def close(self):
        self.connection.close()


def tokens_in(answer):
    for line in answer:
        if line.startswith(b"data:"):
            yield from json.loads(line[5:])["tokens"]
