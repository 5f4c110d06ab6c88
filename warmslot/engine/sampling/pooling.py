"""Pools hidden states into embeddings, or into a reranker's scores."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from warmslot.models.spec import DenseLayer, PoolingHeads
from warmslot.requests import EncoderInput, EngineRequest, Pooling

Floats = NDArray[np.float32]
_Loaded = list[tuple[Floats, Floats, str]]


class LoadedHeads:
    """Applies the layers that follow pooling, one vector at a time so that no other input can change a bit."""

    def __init__(self, heads: PoolingHeads) -> None:
        self._heads = heads

    @cached_property
    def _projection(self) -> _Loaded:
        return _loaded(self._heads.projection)

    @cached_property
    def _classifier(self) -> _Loaded:
        return _loaded(self._heads.classifier)

    def apply(self, pooling: Pooling, pooled: NDArray[np.floating]) -> bytes:
        vector = pooled.astype(np.float32)
        for weight, bias, activation in self._classifier if pooling == "rank" else self._projection:
            vector = np.einsum("rc,c->r", weight, vector) + bias  # BLAS's sums depend on its threads
            if activation:
                vector = np.tanh(vector) if activation == "tanh" else np.exp(-np.logaddexp(0, -vector))
        return vector.astype("<f4").tobytes()


def _loaded(layers: Sequence[DenseLayer]) -> _Loaded:
    return [(*layer.read(), layer.activation) for layer in layers]


class Pooler:
    """Accumulates a decoder's embedding as its prompt's chunks are computed. "none" passes each token's state on."""

    def __init__(self, pooling: Pooling, prompt_tokens: int, heads: LoadedHeads) -> None:
        self._pooling, self._heads = pooling, heads
        first = prompt_tokens - 1 if pooling in ("last", "rank") else 0
        self._wanted = range(first, 1 if pooling == "cls" else prompt_tokens)
        self._next = first  # a preempted request may compute earlier tokens again
        self._total = np.zeros(1)

    def wants(self, position: int, length: int) -> bool:
        """Returns whether the chunk of `length` tokens at `position` has a hidden state that is still needed."""
        return self._next < self._wanted.stop and self._next < position + length

    def take(self, position: int, states: Floats) -> bytes:
        """Consumes a chunk's hidden states. Returns `EngineOutput.embedding`, or b"" if it needs more of them."""
        rows = states[self._next - position : self._wanted.stop - position]
        self._next += len(rows)
        if self._pooling == "none":
            return rows.astype("<f4").tobytes()
        for row in rows:  # token by token, so that the sum does not depend on how the prefill was chunked
            self._total = self._total + row
        is_complete = len(rows) and self._next == self._wanted.stop
        return self._heads.apply(self._pooling, self._total / len(self._wanted)) if is_complete else b""


class EncoderPooler:
    """Pools each of the inputs that an encoder's request packs. They are all computed in one chunk."""

    def __init__(self, pooling: Pooling, inputs: Sequence[EncoderInput], heads: LoadedHeads) -> None:
        self._pooling, self._heads = pooling, heads
        self._ends = list(accumulate(each.tokens for each in inputs))
        self.coordinates = np.zeros((self._ends[-1], 3), np.int32)  # each token's position in its input, and its type
        for (tokens, second_tokens), end in zip(inputs, self._ends, strict=True):
            self.coordinates[end - tokens : end, 0] = np.arange(tokens)
            self.coordinates[end - second_tokens : end, 1] = 1

    def wants(self, position: int, length: int) -> bool:
        return True

    def take(self, position: int, states: Floats) -> bytes:
        if self._pooling == "none":
            return states.astype("<f4").tobytes()
        pooled = map(self._pooled, np.split(states, self._ends[:-1]))
        return b"".join(self._heads.apply(self._pooling, vector) for vector in pooled)

    def _pooled(self, rows: Floats) -> NDArray[np.floating]:
        return rows.mean(0, np.float64) if self._pooling == "mean" else rows[-1 if self._pooling == "last" else 0]


def pooler_for(request: EngineRequest, heads: LoadedHeads) -> Pooler | EncoderPooler | None:
    if request.pooling and request.inputs:
        return EncoderPooler(request.pooling, request.inputs, heads)
    return Pooler(request.pooling, len(request.prompt), heads) if request.pooling else None
