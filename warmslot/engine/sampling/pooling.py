"""Pools a prompt's hidden states into an embedding as its prefill chunks are computed."""

import numpy as np
from numpy.typing import NDArray

from warmslot.requests import Pooling


class Pooler:
    """Accumulates one request's embedding. With the pooling "none", it passes each token's state on instead."""

    def __init__(self, pooling: Pooling, prompt_tokens: int) -> None:
        self._pools = pooling != "none"
        self._wanted = range(prompt_tokens - 1 if pooling == "last" else 0, 1 if pooling == "cls" else prompt_tokens)
        self._next = self._wanted.start  # a preempted request may compute earlier tokens again
        self._total = np.zeros(1)

    def wants(self, position: int, length: int) -> bool:
        """Returns whether the chunk of `length` tokens at `position` has a hidden state that is still needed."""
        return self._next < self._wanted.stop and self._next < position + length

    def take(self, position: int, states: NDArray[np.float32]) -> bytes:
        """Consumes a chunk's hidden states. Returns `EngineOutput.embedding`, or b"" if it needs more of them."""
        rows = states[self._next - position : self._wanted.stop - position]
        self._next += len(rows)
        if not self._pools:
            return rows.astype("<f4").tobytes()
        for row in rows:  # token by token, so that the sum does not depend on how the prefill was chunked
            self._total = self._total + row
        is_complete = len(rows) and self._next == self._wanted.stop
        return (self._total / len(self._wanted)).astype("<f4").tobytes() if is_complete else b""
