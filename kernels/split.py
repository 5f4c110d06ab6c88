"""Splits a model's layers over several runners, as when it is too large for one GPU."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import Inserted, KvBlob, ModelRunner, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.sampler_io import SamplerOutput


class KvStore(Protocol):
    """The calls of a `ModelRunner` that concern pages and states."""

    def copy_page(self, source: int, target: int) -> None: ...
    def read_rows(self, page: int, count: int) -> bytes: ...
    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None: ...
    def copy_state(self, source: int, target: int, position: int) -> None: ...
    def read_state(self, state: int, position: int) -> bytes: ...
    def write_state(self, state: int, position: int, blob: KvBlob) -> None: ...
    def check(self) -> None: ...


class SplitPart(NamedTuple):
    runner: ModelRunner
    kv: KvShape


class LayeredRunner(ModelRunner):
    """Joins runners that each have every page and state for their own layers. Its blobs are the whole model's."""

    def __init__(self, parts: Sequence[tuple[KvStore, KvShape]]) -> None:
        """The parts are in the order of their layers, and each has at least one paged layer."""
        self._parts = parts
        self._stateful = [(store, kv) for store, kv in parts if kv.has_state]
        self._ring_shapes = [kv.window_ring for _, kv in self._stateful], [kv.tail_ring for _, kv in self._stateful]

    def check(self) -> None:
        for runner, _ in self._parts:
            runner.check()

    def copy_page(self, source: int, target: int) -> None:
        for runner, _ in self._parts:
            runner.copy_page(source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return join_layers([runner.read_rows(page, count) for runner, _ in self._parts], count)

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        parts = split_layers(blob, [kv.token_bytes for _, kv in self._parts])
        for (runner, _), part in zip(self._parts, parts, strict=True):
            runner.write_rows(page, offset, part, shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        for runner, _ in self._stateful:
            runner.copy_state(source, target, position)

    def read_state(self, state: int, position: int) -> bytes:
        parts = [_sections(kv, runner.read_state(state, position), position) for runner, kv in self._stateful]
        recurrent, *rings = zip(*parts, strict=True)
        counts = [
            max(ring.kept_tokens(position) * bool(ring.pages.paged) for ring in shapes) for shapes in self._ring_shapes
        ]
        return b"".join([*recurrent, *map(join_layers, rings, counts)])

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        sizes = [kv.recurrent_bytes for _, kv in self._stateful]
        sizes += [sum(ring.blob_bytes(position) for ring in shapes) for shapes in self._ring_shapes]
        *recurrent, window, tail = _cut(blob, sizes)
        rings = [
            split_layers(whole, [ring.pages.token_bytes for ring in shapes])
            for whole, shapes in zip((window, tail), self._ring_shapes, strict=True)
        ]
        for (runner, _), *parts in zip(self._stateful, recurrent, *rings, strict=True):
            runner.write_state(state, position, b"".join(parts))


class SplitRunner(LayeredRunner):
    """Runs the first layers on the CPU, and then the rest on a GPU."""

    steps_in_flight = 1

    def __init__(self, first: SplitPart, stream: Buffer, second: SplitPart) -> None:
        """The first part leaves a row for each token in `stream`, and the second takes those as inserted rows."""
        super().__init__([first, second])
        self._first, self._stream, self._second = first.runner, stream, second.runner
        layers = len(first.kv.paged), len(first.kv.sliding), first.kv.recurrent.layers
        self.numerics = f"{self._first.numerics} for {layers} layers, then {self._second.numerics}"

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        started_at = time.perf_counter()
        self._first.run([chunk._replace(draw=None) for chunk in batch])
        rows = self._first.read(self._stream, row_count(batch))
        self._first_step_s = time.perf_counter() - started_at
        self._second.submit(with_rows(batch, rows))

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        return self._second.fetch_states()

    def collect(self) -> list[SamplerOutput]:
        outputs = self._second.collect()
        self.last_step_s = self._first_step_s + self._second.last_step_s
        return outputs

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self._second.read(buffer, rows)

    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        self._second.write(buffer, values)

    def close(self) -> None:
        self._first.close()
        self._second.close()


def row_count(batch: Sequence[SequenceChunk]) -> int:
    return sum(len(chunk.tokens) for chunk in batch)


def with_rows(batch: Sequence[SequenceChunk], rows: NDArray[np.float32]) -> list[SequenceChunk]:
    """Returns the batch for the next layers, with the earlier layers' output as its inserted rows."""
    ends = np.cumsum([len(chunk.tokens) for chunk in batch])
    return [
        chunk._replace(inserted=Inserted(np.arange(len(own), dtype=np.int32), own))
        for chunk, own in zip(batch, np.split(rows, ends[:-1]), strict=True)
    ]


def _sections(kv: KvShape, blob: KvBlob, position: int) -> list[memoryview]:
    return _cut(blob, [kv.recurrent_bytes, kv.window_ring.blob_bytes(position), kv.tail_ring.blob_bytes(position)])


def _cut(blob: KvBlob, sizes: Sequence[int]) -> list[memoryview]:
    if len(blob) != sum(sizes):
        raise ValueError(f"a state has {len(blob)} bytes instead of {sum(sizes)}")
    return [memoryview(blob)[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def join_layers(blobs: Sequence[KvBlob], tokens: int) -> bytes:
    """Joins the blobs of the same tokens in different layers."""
    rows = [np.frombuffer(blob, np.uint8).reshape(tokens, -1) for blob in blobs if len(blob)]
    return np.concatenate(rows, 1).tobytes() if rows else b""


def split_layers(blob: KvBlob, token_bytes: Sequence[int]) -> list[bytes]:
    """Undoes `join_layers`, given the size of a token in each part."""
    rows = np.frombuffer(blob, np.uint8).reshape(-1, sum(token_bytes) or 1)
    return [part.tobytes() for part in np.split(rows, np.cumsum(token_bytes)[:-1], 1)]
