"""Splits a model's layers over several runners, as when it is too large for one GPU."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import Inserted, KvBlob, KvStore, ModelRunner, QueuedBlob, SequenceChunk, arrived
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.sampler_io import SamplerOutput


class SplitPart(NamedTuple):
    runner: ModelRunner
    kv: KvShape


class JoinedRunner(ModelRunner):
    """Joins parts that each have every page and state for their own layers. A token's row is theirs in order."""

    def __init__(self, parts: Sequence[tuple[KvStore, KvShape]], last: ModelRunner) -> None:
        """`last` computes the model's last layer, and has the buffers and the hidden states that callers see."""
        self._parts, self.last, self.step_sizes = parts, last, last.step_sizes
        self._stateful = [(store, kv) for store, kv in parts if kv.has_state]

    def check(self) -> None:
        for store, _ in self._parts:
            store.check()

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        return self.last.fetch_states()

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self.last.read(buffer, rows)

    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        self.last.write(buffer, values)

    def copy_page(self, source: int, target: int) -> None:
        for store, _ in self._for_pages():
            store.copy_page(source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return join_layers([store.read_rows(page, count) for store, _ in self._for_pages()], count)

    def queue_read(self, page: int, count: int) -> bytes | QueuedBlob:
        parts = [store.queue_read(page, count) for store, _ in self._for_pages()]

        def joined() -> bytes:
            return join_layers(list(map(arrived, parts)), count)

        is_queued = any(isinstance(part, QueuedBlob) for part in parts)
        return QueuedBlob(sum(map(len, parts)), joined) if is_queued else joined()

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        parts = split_layers(blob, [kv.token_bytes for _, kv in self._parts])
        for (store, _), part in zip(self._for_pages(), parts, strict=True):
            store.write_rows(page, offset, part, shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        for store, _ in self._for_states():
            store.copy_state(source, target, position)

    def _for_pages(self) -> Sequence[tuple[KvStore, KvShape]]:
        """Returns the parts. A runner that defers work does it here and in `_for_states`."""
        return self._parts

    def _for_states(self) -> Sequence[tuple[KvStore, KvShape]]:
        return self._stateful


class LayeredRunner(JoinedRunner):
    """Joins the parts of one model, in the order of their layers. Its blobs are the model's."""

    def read_state(self, state: int, position: int) -> bytes:
        parts = [state_sections(kv, runner.read_state(state, position), position) for runner, kv in self._stateful]
        sections = zip(zip(*parts, strict=True), self._sections(position), strict=True)
        return b"".join(join_layers(blobs, rows) for blobs, (rows, _) in sections)

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        sections = self._sections(position)
        wholes = _cut(blob, [rows * sum(sizes) for rows, sizes in sections])
        parts = [split_layers(whole, sizes) for whole, (_, sizes) in zip(wholes, sections, strict=True)]
        for (runner, _), *own in zip(self._stateful, *parts, strict=True):
            runner.write_state(state, position, b"".join(own))

    def _sections(self, position: int) -> list[tuple[int, list[int]]]:
        """Returns for each section of a state's blob its number of rows, and each part's bytes in a row."""
        by_section = zip(*(_section_rows(kv, position) for _, kv in self._stateful), strict=True)
        return [(max(rows * bool(size) for rows, size in own), [size for _, size in own]) for own in by_section]


class SplitRunner(LayeredRunner):
    """Runs the first layers on the CPU, and then the rest on a GPU."""

    steps_in_flight = 1

    def __init__(self, first: SplitPart, stream: Buffer, second: SplitPart) -> None:
        """The first part leaves a row for each token in `stream`, and the second takes those as inserted rows."""
        super().__init__([first, second], second.runner)
        self._first, self._stream = first.runner, stream
        layers = len(first.kv.paged), len(first.kv.sliding), first.kv.recurrent.layers
        self.numerics = f"{self._first.numerics} for {layers} layers, then {self.last.numerics}"

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        started_at = time.perf_counter()
        self._first.run([chunk._replace(draw=None) for chunk in batch])
        rows = self._first.read(self._stream, row_count(batch))
        self._first_step_s = time.perf_counter() - started_at
        self.last.submit(with_rows(batch, rows))

    def collect(self) -> list[SamplerOutput]:
        outputs = self.last.collect()
        self.last_step_s = self._first_step_s + self.last.last_step_s
        return outputs

    def close(self) -> None:
        self._first.close()
        self.last.close()


def row_count(batch: Sequence[SequenceChunk]) -> int:
    return sum(len(chunk.tokens) for chunk in batch)


def with_rows(batch: Sequence[SequenceChunk], rows: NDArray[np.float32]) -> list[SequenceChunk]:
    """Returns the batch for the next layers, with the earlier layers' output as its inserted rows."""
    ends = np.cumsum([len(chunk.tokens) for chunk in batch])
    return [
        chunk._replace(inserted=Inserted(np.arange(len(own), dtype=np.int32), own))
        for chunk, own in zip(batch, np.split(rows, ends[:-1]), strict=True)
    ]


def state_sections(kv: KvShape, blob: KvBlob, position: int) -> list[memoryview]:
    """Cuts a state's blob into those of the recurrent layers, the history, the sliding-window cache and the tail."""
    return _cut(blob, [rows * size for rows, size in _section_rows(kv, position)])


def _section_rows(kv: KvShape, position: int) -> list[tuple[int, int]]:
    """Returns the number of rows in each section of a state's blob, and the bytes of one."""
    rings = [(ring.kept_tokens(position), ring.pages.token_bytes) for ring in (kv.window_ring, kv.tail_ring)]
    return [(1, kv.recurrent_bytes), (kv.history.tokens, 4 * kv.history.row_floats), *rings]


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
