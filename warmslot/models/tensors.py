"""Where a tensor lies in a file, and reading it from there. The device process imports this to load weights."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels.weights import Weight

_CHUNK_VALUES = 1 << 20  # converted at a time: 4 MB as float32


def byte_count(values: int, kind: TensorType) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return values // block_values * block_bytes


@dataclass(frozen=True)
class StoredTensor:
    name: str  # as its file has it
    path: str  # absolute
    offset: int
    type: TensorType
    shape: tuple[int, ...]
    interleaved_heads: int = 0  # if not 0, each of this many heads stores the two rows of a RoPE pair side by side

    @property
    def nbytes(self) -> int:
        return byte_count(math.prod(self.shape), self.type)

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Rows as stored. A vector is one row."""
        rows = np.empty((stop - start, byte_count(self.shape[-1], self.type)), np.uint8)
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.offset + start * rows.shape[1])
                complete = file.readinto(rows.data) == rows.nbytes
        except (OSError, ValueError) as error:  # ValueError: an offset beyond any file
            raise StartupError(f"cannot read {self.name} from {self.path}: {error}") from error
        if not complete:
            raise StartupError(f"{self.path} is truncated: it ends inside {self.name}")
        return rows

    def read_vector(self) -> NDArray[np.float32]:
        if self.type not in (TensorType.F32, TensorType.F16, TensorType.BF16):
            raise StartupError(f"tensor {self.name} is {self.type.name}, and vectors must be F32, F16 or BF16")
        return self._in_rope_order(gguf.dequantize(self.read_rows(0, 1), self.type)[0])

    def read_matrix(self, kind: TensorType) -> NDArray[np.uint8]:
        rows, columns = self.shape
        if kind == self.type:
            return self._in_rope_order(self.read_rows(0, rows))
        converted = np.empty((rows, byte_count(columns, kind)), np.uint8)
        step = max(1, _CHUNK_VALUES // columns)
        for start in range(0, rows, step):
            stored = self.read_rows(start, min(start + step, rows))
            converted[start : start + step] = gguf.quantize(gguf.dequantize(stored, self.type), kind)
        return self._in_rope_order(converted)

    def _in_rope_order(self, rows: NDArray) -> NDArray:
        if not self.interleaved_heads:
            return rows
        return rows.reshape(self.interleaved_heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


@dataclass(frozen=True, eq=False)
class StoredWeight(Weight):
    tensor: StoredTensor  # what `read` reads, and may convert
