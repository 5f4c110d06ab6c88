"""Runs `warmslot serve` as a user would: a process of its own, on a free loopback port."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import psutil

START_TIMEOUT_S = 600  # a first start compiles the kernels, and may download a model


def poll_pause_s(waited_s):
    """A long wait polls less often, since each poll takes CPU time from whatever it waits for."""
    return min(0.005 + waited_s / 20, 0.05)


def wait_until(condition, timeout_s=60):
    """Polls until `condition()` is true, and returns its value."""
    started_at = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - started_at
        assert waited_s < timeout_s, f"still false after {timeout_s} s"
        time.sleep(poll_pause_s(waited_s))
    return value


class Server:
    """`with Server("-m", path) as server:` waits until it is ready, and leaves none of its processes behind."""

    module = "warmslot"

    def __init__(self, *args, env=None):
        self.headers = {}  # sent by `call`
        self._start = functools.partial(self._spawn, args, env)
        self._start()

    def _spawn(self, args, env):
        self.url = ""
        self.log = []  # the lines of stderr so far
        self.process = subprocess.Popen(
            [sys.executable, "-m", self.module, "serve", "--port", "0", *map(str, args)],
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env={name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")} | (env or {}),
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self):
        try:
            wait_until(lambda: self.url or self.process.poll() is not None, START_TIMEOUT_S)
            if not self.url:
                self._reader.join(5)
                raise RuntimeError("the server did not start:\n" + "".join(self.log))
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def restart(self):
        assert self.stop() == 0
        self._start()
        self.__enter__()

    def stop(self):
        """Sends SIGTERM and returns the exit status."""
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.terminate()
            try:
                self.process.wait(60)
            except subprocess.TimeoutExpired:
                self.process.kill()
                for process in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                raise
        self._reader.join(5)
        return self.process.returncode

    def call(self, path, body=None, *, method=None, headers=None):
        """Returns the status and decoded JSON of a GET or, given a body (bytes, or a value to encode), a POST."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with self._open(path, data, method, headers) as response:
            return response.status, json.load(response)

    def status(self, path, method, headers):
        with self._open(path, None, method, headers) as response:
            return response.status

    def text(self, path, headers=None):
        with self._open(path, None, None, headers) as response:
            assert response.status == 200
            return response.read().decode()

    def metrics(self):
        """Returns the metrics by a sample's name and the values of its labels, in the order of their names."""
        from prometheus_client.parser import text_string_to_metric_families  # the GPU checks run without it

        samples = (each for family in text_string_to_metric_families(self.text("/metrics")) for each in family.samples)
        return {
            " ".join([each.name, *(each.labels[name] for name in sorted(each.labels))]): each.value for each in samples
        }

    def json(self, path, body=None):
        """Like `call`, for a request that must succeed."""
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    def _open(self, path, data, method, headers):
        request = urllib.request.Request(
            self.url + path, data, self.headers if headers is None else headers, method=method
        )
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                self.log.append(line)
                if not self.url and (match := re.search(r"listening on (https?://\S+)$", line)):
                    self.url = match[1]
