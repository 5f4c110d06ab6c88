"""A hub on loopback that serves repositories from dictionaries."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_PATH = re.compile(r"(?:/api/models)?/(?P<repo>[^/]+/[^/]+)(?:/(?:resolve|revision)/(?P<commit>[^/]+)/?(?P<file>.*))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name: {path: content}, at the newest commit
        self.commit, self.history = "f" * 40, {}  # commit: what `repos` was then
        self.required_token = None
        self.serves_ranges, self.refuses_ranges = True, False  # with neither, they are ignored
        self.storage = None  # another MockHub, to which requests for files are redirected
        self.refused_listings = 0  # how many more get a 429
        self.stall_at, self.released = None, threading.Event()  # a download stops at that byte until it is released
        self.requests, self.tokens = [], set()
        self.downloads, self.starts = [], []  # the files that were asked for up to their end, and from which byte
        self.on_download = lambda file: None  # runs while the client waits for that file
        self.sent_bytes = 0

    def push(self, repo, files):
        """Makes a commit. Later ones sort first, so that no test passes by their order."""
        self.history[self.commit], self.commit = self.repos, f"{int(self.commit, 16) - 1:x}"
        self.repos = self.repos | {repo: self.repos[repo] | files}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        hub.tokens.add(self.headers["Authorization"])
        repo, commit, file = match.groups() if (match := _PATH.fullmatch(path)) else (None, None, None)
        self.commit = hub.commit if commit in (None, "main") else commit
        repos = hub.repos if self.commit == hub.commit else hub.history.get(self.commit)
        if repos is None:
            self._answer(404, error="RevisionNotFound")
        elif repo not in repos:
            self._answer(404, error="RepoNotFound")
        elif not file and hub.refused_listings:
            hub.refused_listings -= 1
            self._answer(429, headers={"Retry-After": 0})
        elif not file:
            siblings = [{"rfilename": name} for name in sorted(repos[repo])]
            self._answer(200, json.dumps({"id": repo, "sha": self.commit, "siblings": siblings}).encode())
        elif hub.required_token and self.headers["Authorization"] != f"Bearer {hub.required_token}":
            self._answer(401, error="GatedRepo")
        elif file not in repos[repo]:
            self._answer(404, error="EntryNotFound")
        elif hub.storage:
            content = repos[repo][file]
            linked = {"X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}
            self._answer(302, headers=linked | {"Location": hub.storage.url + self.path})
        else:
            self._serve(file, repos[repo][file])

    do_HEAD = do_GET

    def _serve(self, file, content):
        hub, headers = self.server, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
        start, stall_at = int(first), None
        if self.command == "GET" and not last:
            hub.downloads.append(file)
            hub.starts.append(start)
            hub.on_download(file)
            stall_at = hub.stall_at
        if self.headers["Range"] and hub.refuses_ranges:
            self._answer(501)
        elif not (self.headers["Range"] and hub.serves_ranges):
            self._answer(200, content, headers=headers, stall_at=stall_at)
        elif start >= len(content):
            self._answer(416)
        else:
            part = content[start : int(last) + 1 if last else None]
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
            self._answer(206, part, headers=headers)

    def _answer(self, status, body=b"", error=None, headers=None, stall_at=None):
        self.send_response(status)
        common = {"Content-Length": len(body), "X-Repo-Commit": self.commit, "X-Error-Code": error}
        for name, value in (common | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:stall_at])
                self.server.sent_bytes += len(body[:stall_at])
                if stall_at is not None:
                    self.server.released.wait(120)
                    self.wfile.write(body[stall_at:])

    def log_message(self, *arguments):
        pass
