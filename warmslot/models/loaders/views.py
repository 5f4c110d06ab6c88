"""Presents tensors that a file holds in another arrangement: within a larger one, in several, or transposed."""

from bisect import bisect, bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.models.loaders.tensors import StoredWeight, Tensor, byte_count
from warmslot.models.quant import unpacking_of

_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_MOST_READS = 4  # with more gaps than this, reading them too is faster than skipping them


def _joined(parts: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True, eq=False)
class Floats(Tensor):
    """A small tensor that was worked out from a stored one."""

    values: NDArray[np.float32]

    @classmethod
    def of(cls, source: Tensor, values: NDArray[np.float32]) -> "Floats":
        return cls(source.name, TensorType.F32, values.shape, np.ascontiguousarray(values, np.float32))

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.values.reshape(-1, self.shape[-1])[start:stop].view(np.uint8)


@dataclass(frozen=True, eq=False)
class Picked(Tensor):
    """Selects the rows `taken` from every `period` rows of its source."""

    source: Tensor
    period: int
    taken: range

    @classmethod
    def of(cls, source: Tensor, period: int, taken: range) -> "Picked":
        *experts, rows, columns = source.shape
        shape = (*experts, rows // period * len(taken), columns)
        return cls(source.name, source.type, shape, source, period, taken, factors=source.factors)

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def grain(self) -> int:
        return max(1, self.source.grain * len(self.taken) // self.period)

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        periods, within = np.divmod(np.arange(start, stop), len(self.taken))
        rows = periods * self.period + self.taken.start + within
        ends = np.flatnonzero(np.diff(rows) != 1) + 1
        if len(ends) > _MOST_READS:
            return self.source.read_rows(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]
        return _joined([self.source.read_rows(int(run[0]), int(run[-1]) + 1) for run in np.split(rows, ends)])


@dataclass(frozen=True, eq=False)
class Stacked(Tensor):
    """Joins matrices of one type and width, one after another."""

    parts: tuple[Tensor, ...]

    @classmethod
    def of_experts(cls, name: str, numbered: list[tuple[int, Tensor]]) -> "Stacked":
        """Stacks the experts' matrices, each of which comes with its number."""
        numbers, parts = zip(*sorted(numbered, key=lambda entry: entry[0]), strict=True)
        for expected, (number, part) in enumerate(zip(numbers, parts, strict=True)):
            if number != expected:
                raise StartupError(f"expert {expected} of {name} is missing, or an expert is stored twice")
            if (part.type, part.shape) != (parts[0].type, parts[0].shape) or len(part.shape) != 2:
                raise StartupError(f"tensor {part.name} is not a matrix of the other experts' type and shape")
        return cls(name, parts[0].type, (len(parts), *parts[0].shape), parts)

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return self.parts

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(part.rows for part in self.parts)]

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        firsts = self._firsts
        touched = ((self.parts[at], firsts[at]) for at in range(bisect(firsts, start) - 1, bisect_left(firsts, stop)))
        return _joined([part.read_rows(max(start - at, 0), min(stop - at, part.rows)) for part, at in touched])


@dataclass(frozen=True, eq=False)
class Transposed(Tensor):
    """Swaps the rows and columns of each matrix in a stack of matrices whose values are whole bytes."""

    source: Tensor

    @classmethod
    def of(cls, source: Tensor) -> "Transposed":
        count, rows, columns = source.shape
        return cls(source.name, source.type, (count, columns, rows), source)

    @property
    def grain(self) -> int:
        return self.shape[1] * max(1, self.source.grain // self.shape[2])

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        _, rows, columns = self.shape
        first, end = start // rows, -(-stop // rows)
        stored = self.source.read_rows(first * columns, end * columns).view(f"u{byte_count(1, self.type)}")
        swapped = np.ascontiguousarray(stored.reshape(-1, columns, rows).swapaxes(1, 2)).reshape(-1, columns)
        return swapped[start - first * rows : stop - first * rows].view(np.uint8)


@dataclass(frozen=True, eq=False)
class Dequantised(Tensor):
    """Presents a small quantised matrix in F16, for a use that would part its blocks."""

    source: Tensor

    @classmethod
    def of(cls, source: Tensor) -> Tensor:
        if source.type in (TensorType.F32, TensorType.F16, TensorType.BF16):
            return source
        return cls(source.name, TensorType.F16, source.shape, source)

    @property
    def grain(self) -> int:
        return self.rows

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        weight = StoredWeight.of(self.source, unpacking_of(self.source.type).layout)
        return weight.read_floats()[start:stop].astype(np.float16).view(np.uint8)


@dataclass(frozen=True, eq=False)
class ColoursFirst(Tensor):
    """Reorders rows of floats that go pixel by pixel, with three colours each, so that they go colour by colour."""

    source: Tensor

    @classmethod
    def of(cls, source: Tensor) -> "ColoursFirst":
        return cls(source.name, source.type, source.shape, source)

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        pixels = self.source.read_rows(start, stop).reshape(stop - start, -1, 3, byte_count(1, self.type))
        return np.ascontiguousarray(pixels.swapaxes(1, 2)).reshape(stop - start, -1)


@dataclass(frozen=True, eq=False)
class Mxfp4(Tensor):
    """Makes GGUF's blocks from a checkpoint's two tensors, in which a byte holds the codes of neighbouring columns."""

    codes: Tensor
    exponents: Tensor

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        front, back = self.codes.read_rows(start, stop).view(np.uint64).reshape(-1, 2).T
        even = front & _LOW_NIBBLES | (back & _LOW_NIBBLES) << 4
        odd = front >> 4 & _LOW_NIBBLES | back & ~_LOW_NIBBLES
        pairs = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
        exponents = self.exponents.read_rows(start, stop).reshape(-1, 1)
        return np.concatenate([exponents, pairs.view(np.uint8).reshape(-1, 16)], axis=1).reshape(stop - start, -1)
