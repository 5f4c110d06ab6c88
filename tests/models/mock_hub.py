"""A hub on loopback that serves repositories from dictionaries."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name: {path: content}
        self.required_token = None
        self.requests = []
        self.downloads = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        repo, _, revision_and_file = path.removeprefix("/api/models").removeprefix("/").partition("/resolve/")
        file = revision_and_file.partition("/")[2]
        if repo not in hub.repos:
            self._answer(404, error="RepoNotFound")
        elif not file:
            siblings = [{"rfilename": name} for name in sorted(hub.repos[repo])]
            self._answer(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode())
        elif hub.required_token and self.headers["Authorization"] != f"Bearer {hub.required_token}":
            self._answer(401, error="GatedRepo")
        elif file not in hub.repos[repo]:
            self._answer(404, error="EntryNotFound")
        else:
            if self.command == "GET":
                hub.downloads.append(file)
            self._answer(200, hub.repos[repo][file])

    do_HEAD = do_GET

    def _answer(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
