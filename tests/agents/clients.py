"""The real agents: how each is installed, set up and run, and the calls that its tools take.

Their settings are read from docs/guide/clients/, so that what those pages show is what runs.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.agents import mcp_server

API_KEY = "my-key"
TURN_TIMEOUT_S = 120

_PAGES = Path(__file__).parents[2] / "docs/guide/clients"
_INSTALLS = Path(sys.prefix) / "agents"
_MCP_COMMAND = [sys.executable, mcp_server.__file__]
_COUNTRY = {"country": "Norway"}


class Client:
    """One conversation, in a folder of its own with an empty home.

    A call is a tool's name and its arguments, in the order of its schema, as the generic format's grammar wants them.
    """

    package: str
    page: str
    summary_cue: str  # words that only its request for a summary has
    title_cue = ""  # the same for a title
    status_after_overflow = 0
    compacts_on_error = True  # otherwise only by the reported usage, so it needs `expect_context`

    def __init__(self, folder):
        self.home, self.project, self._temporary = folder / "home", folder / "project", folder / "tmp"
        for each in (self.home, self.project, self._temporary):
            each.mkdir(parents=True)
        path = [self._prefix() / "node_modules/.bin", Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
        self._environment = {"HOME": self.home, "TMPDIR": self._temporary, "PATH": ":".join(map(str, path))}
        self._environment |= dict(re.findall(r"^export (\w+)=(\S+)", self._page_text(), re.MULTILINE))
        self._has_begun = False
        subprocess.run(["git", "init", "--quiet"], cwd=self.project, env=self._environment, check=True)
        self._configure()

    @classmethod
    def install(cls):
        if not (done := cls._prefix() / ".installed").exists():
            options = ["--prefix", cls._prefix(), "--no-package-lock", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", *options, cls.package], stdout=sys.stderr, check=True)
            done.touch()

    def hear(self, text):
        """Runs one user turn in a new process, and answers with its exit status and output."""
        command, self._has_begun = self._command(text, self._has_begun), True
        with (self._temporary / "output").open("w+", errors="replace") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                command, cwd=self.project, env=self._environment, start_new_session=True, **streams
            )
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(TURN_TIMEOUT_S)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return process.wait(), output.read()

    @classmethod
    def _prefix(cls):
        return _INSTALLS / cls.package.rpartition("/")[2]

    def _page_text(self):
        return (_PAGES / self.page).read_text()

    def _settings(self, language):
        return re.search(rf"```{language}\n(.*?)```", self._page_text(), re.DOTALL)[1]

    def _write(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)


class ClaudeCode(Client):
    package = "@anthropic-ai/claude-code@2.1.358"
    page = "claude-code.md"
    summary_cue = "TEXT ONLY"

    def read(self, name):
        return "Read", {"file_path": str(self.project / name), "limit": 500}

    def edit(self, name, old, new):
        return "Edit", {"file_path": str(self.project / name), "old_string": old, "new_string": new}

    def look_up(self):
        return [("ToolSearch", {"query": "select:mcp__tax__rate"}), ("mcp__tax__rate", _COUNTRY)]

    def _configure(self):
        server = {"command": _MCP_COMMAND[0], "args": _MCP_COMMAND[1:]}
        self._write("mcp.json", json.dumps({"mcpServers": {"tax": server}}))

    def _command(self, text, resumes):
        tools = ["--allowedTools", "Read,Edit,mcp__tax__rate", "--mcp-config", self.home / "mcp.json"]
        return ["claude", "-p", text, *tools, *["--continue"] * resumes]


class Codex(Client):
    package = "@openai/codex@0.177.3"
    page = "codex.md"
    summary_cue = "CHECKPOINT COMPACTION"
    compacts_on_error = False
    _options = ()

    def expect_context(self, tokens):
        self._options = (*self._options, "--config", f"model_context_window={tokens}")

    def read(self, name):
        return "exec_command", {"cmd": f"cat {name}", "yield_time_ms": 10000}

    def edit(self, name, old, new):
        return "exec_command", {"cmd": f"sed -i 's/{old}/{new}/' {name}", "yield_time_ms": 10000}

    def look_up(self):
        return [("mcp__tax__rate", _COUNTRY)]

    def _configure(self):
        server = f"[mcp_servers.tax]\ncommand = {json.dumps(_MCP_COMMAND[0])}\nargs = {json.dumps(_MCP_COMMAND[1:])}\n"
        self._write(".codex/config.toml", self._settings("toml") + server)

    def _command(self, text, resumes):
        return ["codex", "exec", "--sandbox", "workspace-write", *self._options, *["resume", "--last"] * resumes, text]


class CodexAsGpt(Codex):
    """Under a model name that it knows, Codex has a free-form apply_patch, and searches for MCP tools."""

    _options = ("--model", "gpt-5.5")

    def edit(self, name, old, new):
        return "apply_patch", {"input": f"*** Begin Patch\n*** Update File: {name}\n@@\n-{old}\n+{new}\n*** End Patch"}

    def look_up(self):
        return [("tool_search", {"query": "tax rate"}), *super().look_up()]


class Opencode(Client):
    package = "opencode-ai@1.19.5"
    page = "opencode.md"
    summary_cue = "summarization agent"
    title_cue = "title generator"
    status_after_overflow = 1

    def read(self, name):
        return "read", {"filePath": str(self.project / name), "limit": 500}

    def edit(self, name, old, new):
        return "edit", {"filePath": str(self.project / name), "oldString": old, "newString": new}

    def look_up(self):
        return [("tax_rate", _COUNTRY)]

    def _configure(self):
        settings = json.loads(self._settings("json")) | {"mcp": {"tax": {"type": "local", "command": _MCP_COMMAND}}}
        self._write(".config/opencode/opencode.json", json.dumps(settings))

    def _command(self, text, resumes):
        return ["opencode", "run", *["--continue"] * resumes, text]


CLIENTS = {"codex": Codex, "codex-gpt-5.5": CodexAsGpt, "opencode": Opencode, "claude": ClaudeCode}
