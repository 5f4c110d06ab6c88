"""Turns a prompt's hidden states, as its steps compute them, into an embedding."""

import numpy as np
from numpy.typing import NDArray

from warmslot.requests import Pooling


class Pooler:
    def __init__(self, pooling: Pooling, prompt_tokens: int) -> None:
        self._pools = pooling != "none"
        self._wanted = range(prompt_tokens - 1 if pooling == "last" else 0, 1 if pooling == "cls" else prompt_tokens)
        self._next = self._wanted.start  # a request that was paused may compute earlier tokens again
        self._total = np.zeros(1)

    def wants(self, position: int, length: int) -> bool:
        return self._next < self._wanted.stop and self._next < position + length

    def take(self, position: int, states: NDArray[np.float32]) -> bytes:
        """Answers as `Output.embedding`."""
        rows = states[self._next - position : self._wanted.stop - position]
        self._next += len(rows)
        if not self._pools:
            return rows.astype("<f4").tobytes()
        for row in rows:  # in the order of the tokens, however they were cut into steps
            self._total = self._total + row
        is_complete = len(rows) and self._next == self._wanted.stop
        return (self._total / len(self._wanted)).astype("<f4").tobytes() if is_complete else b""
