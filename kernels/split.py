"""A model whose first layers run on one program and the rest on another, as when it is too large for a GPU."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.draws import Drawn
from warmslot.kernels.interface import Image, Inserted, KvShape, Program, Segment
from warmslot.kernels.ops import Buffer


class Half(NamedTuple):
    program: Program
    kv: KvShape  # with at least one paged layer


class SplitProgram(Program):
    """Both halves have every page and state, each for its own layers. Images are those of the whole model."""

    steps_in_flight = 1

    def __init__(self, first: Half, stream: Buffer, second: Half) -> None:
        """The first leaves a row for each token in `stream`, and the second takes all its rows inserted."""
        self._halves, self._stream = (first, second), stream
        self._first, self._second = first.program, second.program
        self._stateful = [half for half in self._halves if half.kv.has_state]
        layers = first.kv.layers, first.kv.ring_layers, first.kv.recurrent.layers
        self.numerics = f"{self._first.numerics} for {layers} layers, then {self._second.numerics}"

    def submit(self, batch: Sequence[Segment]) -> None:
        started_at = time.perf_counter()
        self._first.run([segment._replace(draw=None) for segment in batch])
        ends = np.cumsum([len(segment.tokens) for segment in batch])
        rows = np.split(self._first.read(self._stream, int(ends[-1])), ends[:-1])
        self._first_step_s = time.perf_counter() - started_at
        self._second.submit(
            [
                segment._replace(inserted=Inserted(np.arange(len(own), dtype=np.int32), own))
                for segment, own in zip(batch, rows, strict=True)
            ]
        )

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        return self._second.fetch_states()

    def collect(self) -> list[Drawn]:
        answers = self._second.collect()
        self.last_step_s = self._first_step_s + self._second.last_step_s
        return answers

    def copy_page(self, source: int, target: int) -> None:
        for program, _ in self._halves:
            program.copy_page(source, target)

    def read_rows(self, page: int, count: int) -> bytes:
        return _side_by_side([program.read_rows(page, count) for program, _ in self._halves], count)

    def write_rows(self, page: int, offset: int, image: Image, shift: int = 0) -> None:
        parts = _apart(image, [kv.token_bytes for _, kv in self._halves])
        for (program, _), part in zip(self._halves, parts, strict=True):
            program.write_rows(page, offset, part, shift)

    def copy_state(self, source: int, target: int, position: int) -> None:
        for program, _ in self._stateful:
            program.copy_state(source, target, position)

    def read_state(self, state: int, position: int) -> bytes:
        images = [(memoryview(program.read_state(state, position)), kv) for program, kv in self._stateful]
        tokens = max(position - kv.window_start(position) for _, kv in images)
        rings = _side_by_side([image[kv.recurrent_bytes :] for image, kv in images], tokens)
        return b"".join([*(image[: kv.recurrent_bytes] for image, kv in images), rings])

    def write_state(self, state: int, position: int, image: Image) -> None:
        whole, start = memoryview(image), 0
        recurrent_bytes = sum(kv.recurrent_bytes for _, kv in self._stateful)
        rings = _apart(whole[recurrent_bytes:], [kv.ring.token_bytes for _, kv in self._stateful])
        for (program, kv), ring in zip(self._stateful, rings, strict=True):
            program.write_state(state, position, b"".join([whole[start : start + kv.recurrent_bytes], ring]))
            start += kv.recurrent_bytes

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self._second.read(buffer, rows)

    def write(self, buffer: Buffer, values: NDArray[np.float32]) -> None:
        self._second.write(buffer, values)

    def close(self) -> None:
        for program, _ in self._halves:
            program.close()


def _side_by_side(images: Sequence[Image], tokens: int) -> bytes:
    """One image, in which each token has the layers of all."""
    rows = [np.frombuffer(image, np.uint8).reshape(tokens, -1) for image in images if len(image)]
    return np.concatenate(rows, 1).tobytes() if rows else b""


def _apart(image: Image, token_bytes: Sequence[int]) -> list[bytes]:
    rows = np.frombuffer(image, np.uint8).reshape(-1, sum(token_bytes) or 1)
    return [part.tobytes() for part in np.split(rows, np.cumsum(token_bytes)[:-1], 1)]
