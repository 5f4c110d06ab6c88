"""Compiles each grammar in a child process first, where it can time out or crash at no cost to other requests.

Compiling cannot be interrupted, and a long enough chain of references overflows the stack. A grammar that passes here,
on a smaller stack, is safe on the device.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import IO, cast

from warmslot.requests import Grammar
from warmslot.structured.matcher import STACK_BYTES, GrammarError, GrammarMatcher, GrammarTokenizer
from warmslot.structured.vocabulary import Vocabulary

MAX_CPU_S = 2.0
MAX_MEMORY_BYTES = 1 << 30

_ERRORS_BY_STATUS = {
    -signal.SIGPROF: f"the grammar is too complex: it did not compile in {MAX_CPU_S:g} s",
    -signal.SIGSEGV: "the grammar is nested too deeply, or has too long a chain of references",
    -signal.SIGABRT: "the grammar is too complex: it ran out of memory or is nested too deeply",
}


class GrammarSandbox:
    """Serves one thread at a time. The child starts with the first grammar, and again after one has killed it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._process: subprocess.Popen[bytes] | None = None

    def find_error(self, grammar: Grammar) -> str:
        """Returns why the grammar cannot be used, or "" if it can."""
        if self._process and self._process.poll() is not None:
            self.close()
        messages = [grammar] if self._process else [self._vocabulary, grammar]
        process = self._process or self._start()
        requests, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        try:
            for message in messages:
                pickle.dump(message, requests)
            requests.flush()
            return str(pickle.load(answers))
        except (EOFError, BrokenPipeError):
            if (status := process.wait()) in _ERRORS_BY_STATUS:
                return _ERRORS_BY_STATUS[status]
            raise RuntimeError(f"the process that checks grammars ended with status {status}") from None

    def close(self) -> None:
        if self._process:
            self._end()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._process = process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # numpy would take memory for every core
            start_new_session=True,
        )
        self._end = weakref.finalize(self, _end, process)
        return process


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError):
        process.__exit__(None, None, None)


def _serve() -> None:
    """Runs in the child: checks grammars until the server closes the pipe, and then ends with an EOFError."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    tokenizer = GrammarTokenizer(pickle.load(requests))
    while True:
        grammar, problem = pickle.load(requests), ""
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)  # counts CPU time, and its signal ends the process
        try:
            GrammarMatcher(tokenizer, grammar).mask(tokenizer.all_tokens)
        except GrammarError as error:
            problem = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(problem, answers)
        answers.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # raised if the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(STACK_BYTES // 4)
    threading.Thread(target=_serve).start()
