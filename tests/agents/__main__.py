"""Takes real coding agents through reading and editing a file, against a server whose sampled tokens are scripted.

It needs Linux, git and npm, and installs the agents (about 1 GB) into the virtual environment.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.agents.clients import API_KEY, CLIENTS
from tests.agents.isolation import isolated, require_only_loopback
from tests.agents.scenarios import SMALL_CONTEXT_TOKENS, CheckFailedError, Run
from tests.families import FAMILIES
from tests.scripted import ScriptedServer, write_chat_model

MAX_RATIO = 1.1
CONTEXT_TOKENS = 131072  # as the clients are told
PORT = 8080  # the same; the namespace has ports of its own


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.agents", description=__doc__)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"{', '.join(CLIENTS)} (default: all)")
    families = {"nargs": "+", "choices": FAMILIES, "default": ["qwen3.5", "gpt-oss", "smollm2"]}
    parser.add_argument("--family", **families, help="chat templates (default: qwen3.5 gpt-oss smollm2)")
    parser.add_argument("--overflow", action=argparse.BooleanOptionalAction, default=True, help="check compaction too")
    parser.add_argument("--prepared", type=Path, help=argparse.SUPPRESS)  # the folder with the model, once isolated
    arguments = parser.parse_args()
    if unknown := set(arguments.clients) - set(CLIENTS):
        parser.error(f"there is no client {min(unknown)!r}")
    arguments.clients = arguments.clients or list(CLIENTS)
    return arguments


def prepare_and_isolate(clients):
    """Does all that needs the network, and starts this command again without it."""
    if missing := [program for program in ("git", "node", "npm") if not shutil.which(program)]:
        sys.exit(f"the agents need {' and '.join(missing)}")
    command = isolated([sys.executable, "-m", "tests.agents", *sys.argv[1:]])
    for name in clients:
        CLIENTS[name].install()
    with tempfile.TemporaryDirectory(prefix="agents-") as folder:
        write_chat_model(Path(folder) / "model", CONTEXT_TOKENS, kept_tokens=None)
        return subprocess.run([*command, "--prepared", folder], check=False).returncode


class Report:
    """Prints Markdown tables as the runs end, and their failures to stderr."""

    def __init__(self, folder):
        self.has_failed = False
        self._folder = folder
        self._runs = 0

    def costs(self, clients, families):
        print("Computed over new prompt tokens. The first request and side requests, such as titles, are left out.\n")
        print("| Client | Template | Computed / new | With `--no-replay-replies` |\n|---|---|---:|---:|")
        with self._server(CONTEXT_TOKENS) as server:
            for name in clients:
                for family in families:
                    cost = self._attempt(Run.edit, server, name, family)
                    if cost and cost.ratio > MAX_RATIO:
                        self._fail(name, family, f"it computed over {MAX_RATIO} times the new tokens")
                    unreplayed = self._attempt(Run.edit, server, name, family, "--no-replay-replies")
                    print(f"| {name} | {family} | {_cell(cost)} | {_cell(unreplayed)} |", flush=True)

    def overflows(self, clients, family):
        print(f"\n| Client | Template | On overflowing `-c {SMALL_CONTEXT_TOKENS}` |\n|---|---|---|")
        with self._server(SMALL_CONTEXT_TOKENS) as server:
            for name in clients:
                outcome = self._attempt(Run.overflow, server, name, family)
                print(f"| {name} | {family} | {outcome or 'failed'} |", flush=True)

    def _server(self, context_tokens):
        flags = ["-c", context_tokens, "-a", "local-model", "--port", PORT, "--api-key", API_KEY]
        server = ScriptedServer("-m", self._folder / "model", *flags, "--device", "cpu", "-t", 1)
        server.headers = {"Authorization": f"Bearer {API_KEY}"}
        return server

    def _attempt(self, scenario, server, name, family, *flags):
        self._runs += 1  # agents name their folder before the first reply, so no run finds another's turns cached
        client = CLIENTS[name](self._folder / f"run{self._runs:03}")
        try:
            return scenario(Run(server, client, family, *flags))
        except CheckFailedError as error:
            self._fail(name, " ".join([family, *flags]), error)
            return None

    def _fail(self, name, family, problem):
        self.has_failed = True
        print(f"FAILED {name} with {family}: {problem}", file=sys.stderr)


def _cell(cost):
    return f"{cost.computed_tokens:,} / {cost.new_tokens:,} = {cost.ratio:.2f}x" if cost else "failed"


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # an agent has its own session, and would be left running
    arguments = parse_arguments()
    if not arguments.prepared:
        return prepare_and_isolate(arguments.clients)
    require_only_loopback()
    report = Report(arguments.prepared)
    report.costs(arguments.clients, arguments.family)
    if arguments.overflow:
        report.overflows(arguments.clients, arguments.family[0])
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main())
