"""A model whose layers run on several programs, as when it is too large for a GPU."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import Image, Inserted, KvShape, Program, RingShape, Segment
from warmslot.kernels.ops import Buffer
from warmslot.kernels.sampler_io import Drawn


class Store(Protocol):
    """The calls of a `Program` that concern pages and states."""

    def copy_page(self, source: int, target: int) -> None: ...
    def read_rows(self, page: int, count: int) -> bytes: ...
    def write_rows(self, page: int, offset: int, image: Image, shift: int = 0) -> None: ...
    def copy_state(self, source: int, target: int, position: int) -> None: ...
    def read_state(self, state: int, position: int) -> bytes: ...
    def write_state(self, state: int, position: int, image: Image) -> None: ...
    def check(self) -> None: ...


class Half(NamedTuple):
    program: Program
    kv: KvShape


class LayeredProgram(Program):
    """Every part has every page and state, for its own layers. Images are those of the whole model."""

    def __init__(self, parts: Sequence[tuple[Store, KvShape]]) -> None:
        """In the order of their layers, of which each has a paged one."""
        self._parts = parts
        self._stateful = [(store, kv) for store, kv in parts if kv.has_state]
        self._ring_shapes = [kv.window_ring for _, kv in self._stateful], [kv.tail_ring for _, kv in self._stateful]

    def check(self) -> None:
        for program, _ in self._parts:
            program.check()

    def copy_page(self, source: int, target: int) -> None:
        for program, _ in self._parts:
            program.copy_page(source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return side_by_side([program.read_rows(page, count) for program, _ in self._parts], count)

    def write_rows(self, page: int, offset: int, image: Image, shift: int = 0) -> None:
        parts = apart(image, [kv.token_bytes for _, kv in self._parts])
        for (program, _), part in zip(self._parts, parts, strict=True):
            program.write_rows(page, offset, part, shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        for program, _ in self._stateful:
            program.copy_state(source, target, position)

    def read_state(self, state: int, position: int) -> bytes:
        parts = [_sections(kv, program.read_state(state, position), position) for program, kv in self._stateful]
        recurrent, *rings = zip(*parts, strict=True)
        counts = [max(_kept_tokens(ring, position) for ring in shapes) for shapes in self._ring_shapes]
        return b"".join([*recurrent, *map(side_by_side, rings, counts)])

    def write_state(self, state: int, position: int, image: Image) -> None:
        sizes = [kv.recurrent_bytes for _, kv in self._stateful]
        sizes += [sum(ring.image_bytes(position) for ring in shapes) for shapes in self._ring_shapes]
        *recurrent, window, tail = _cut(image, sizes)
        rings = [
            apart(whole, [ring.pages.token_bytes for ring in shapes])
            for whole, shapes in zip((window, tail), self._ring_shapes, strict=True)
        ]
        for (program, _), *parts in zip(self._stateful, recurrent, *rings, strict=True):
            program.write_state(state, position, b"".join(parts))


class SplitProgram(LayeredProgram):
    """The CPU's layers, and then a GPU's."""

    steps_in_flight = 1

    def __init__(self, first: Half, stream: Buffer, second: Half) -> None:
        """The first leaves a row for each token in `stream`, and the second takes all its rows inserted."""
        super().__init__([first, second])
        self._first, self._stream, self._second = first.program, stream, second.program
        layers = first.kv.layers, first.kv.ring_layers, first.kv.recurrent.layers
        self.numerics = f"{self._first.numerics} for {layers} layers, then {self._second.numerics}"

    def submit(self, batch: Sequence[Segment]) -> None:
        started_at = time.perf_counter()
        self._first.run([segment._replace(draw=None) for segment in batch])
        rows = self._first.read(self._stream, row_count(batch))
        self._first_step_s = time.perf_counter() - started_at
        self._second.submit(with_rows(batch, rows))

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        return self._second.fetch_states()

    def collect(self) -> list[Drawn]:
        answers = self._second.collect()
        self.last_step_s = self._first_step_s + self._second.last_step_s
        return answers

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self._second.read(buffer, rows)

    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        self._second.write(buffer, values)

    def close(self) -> None:
        self._first.close()
        self._second.close()


def row_count(batch: Sequence[Segment]) -> int:
    return sum(len(segment.tokens) for segment in batch)


def with_rows(batch: Sequence[Segment], rows: NDArray[np.float32]) -> list[Segment]:
    """As later layers take it."""
    ends = np.cumsum([len(segment.tokens) for segment in batch])
    return [
        segment._replace(inserted=Inserted(np.arange(len(own), dtype=np.int32), own))
        for segment, own in zip(batch, np.split(rows, ends[:-1]), strict=True)
    ]


def _kept_tokens(ring: RingShape, position: int) -> int:
    return sum(map(len, ring.kept(position))) if ring.pages.layers else 0


def _sections(kv: KvShape, image: Image, position: int) -> list[memoryview]:
    return _cut(image, [kv.recurrent_bytes, kv.window_ring.image_bytes(position), kv.tail_ring.image_bytes(position)])


def _cut(image: Image, sizes: Sequence[int]) -> list[memoryview]:
    if len(image) != sum(sizes):
        raise ValueError(f"a state has {len(image)} bytes instead of {sum(sizes)}")
    return [memoryview(image)[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def side_by_side(images: Sequence[Image], tokens: int) -> bytes:
    """One image, in which each token has the layers of all."""
    rows = [np.frombuffer(image, np.uint8).reshape(tokens, -1) for image in images if len(image)]
    return np.concatenate(rows, 1).tobytes() if rows else b""


def apart(image: Image, token_bytes: Sequence[int]) -> list[bytes]:
    rows = np.frombuffer(image, np.uint8).reshape(-1, sum(token_bytes) or 1)
    return [part.tobytes() for part in np.split(rows, np.cumsum(token_bytes)[:-1], 1)]
