"""Renders Markdown in a child process, since a lexer's regular expression can hold the GIL for minutes."""

import asyncio
import contextlib
import sys
from subprocess import DEVNULL, PIPE

import msgspec

TIMEOUT_S = 5.0
_MAX_TREE_BYTES = 64 << 20


class MarkdownRenderer:
    """The child starts with the first text, and takes one text at a time. It ends when its stdin is closed."""

    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()

    async def render(self, text: str) -> bytes:
        """Returns the tree as JSON, which is null for a text that takes too long or is nested too deeply."""
        async with self._lock:
            line = b""
            try:
                with contextlib.suppress(TimeoutError, ConnectionError, ValueError):  # the last: the tree is too big
                    line = await self._ask(text)
            finally:
                if not line.endswith(b"\n"):  # a late answer would go to the next caller
                    await self.close()
        return line if line.endswith(b"\n") else b"null"

    async def close(self) -> None:
        if child := self._child:
            self._child = None
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.communicate()

    async def _ask(self, text: str) -> bytes:
        if not self._child or self._child.returncode is not None:
            command = sys.executable, "-m", "warmslot.api.page.markdown"
            self._child = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=_MAX_TREE_BYTES
            )
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(msgspec.json.encode(text) + b"\n")
        return await asyncio.wait_for(self._child.stdout.readline(), TIMEOUT_S)
