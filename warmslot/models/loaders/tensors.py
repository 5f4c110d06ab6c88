"""Reads a tensor from its place in a file. The device process imports this module to load weights."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray
from xxhash import xxh3_128

from warmslot.errors import StartupError
from warmslot.kernels.layouts import BLOCK, LAYOUTS, WeightType
from warmslot.kernels.weights import BLOCK_BYTES, Weight
from warmslot.models.quant import Scheme, unpacking_to
from warmslot.models.quant.blocks import rounded

_CHUNK_VALUES = 1 << 20  # this many are converted at a time, which is 4 MB as float32
_HASHED_BYTES = 1 << 20
_UNPACKING_THREADS = 4


def byte_count(values: int, kind: TensorType | Scheme) -> int:
    """Counts the bytes that this many values take. Under a quantisation scheme, they must be one whole row."""
    if isinstance(kind, Scheme):
        return kind.row_bytes(values)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return values // block_values * block_bytes


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    """Holds rows in a file's own type. All dimensions but the last count rows, so a vector is one row."""

    name: str  # the name in its file
    type: TensorType | Scheme
    shape: tuple[int, ...]
    _: KW_ONLY
    interleaved_heads: int = 0  # if not 0, each of this many heads stores the two rows of a RoPE pair side by side
    factors: tuple[float, ...] = ()  # if there are any, each multiplies an equal share of the rows

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]: ...

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        if isinstance(self.type, Scheme):
            return self.rows * self.type.row_bytes(self.shape[-1])
        return byte_count(math.prod(self.shape), self.type)

    @property
    def sources(self) -> tuple["Tensor", ...]:
        """The tensors that one of a `Scheme` is made from."""
        return ()

    @property
    def grain(self) -> int:
        """The number of rows that take no longer to read than one of them."""
        return 1

    def spans(self, rows: int) -> list[tuple[int, int]]:
        """Cuts the tensor into pieces of about so many rows."""
        step = max(1, rows // self.grain) * self.grain
        return [(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def hashed(self) -> xxh3_128:
        """Hashes the bytes that the file holds, in pieces that stay in the CPU's cache."""
        if isinstance(self.type, Scheme):
            return xxh3_128(repr([tuple(self.type), *(source.hashed().digest() for source in self.sources)]).encode())
        digest = xxh3_128()
        for span in self.spans(_HASHED_BYTES * self.rows // self.nbytes):
            digest.update(self.read_rows(*span).data)
        return digest

    def require_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise StartupError(f"tensor {self.name} has shape {self.shape}, but the configuration implies {shape}")

    def require_whole_blocks(self) -> None:
        if isinstance(self.type, Scheme):
            for source in self.sources:
                source.require_whole_blocks()
        elif self.shape[-1] % (block := gguf.GGML_QUANT_SIZES[self.type][0]):
            raise StartupError(
                f"tensor {self.name} has rows of {self.shape[-1]}, and {self.type.name} has blocks of {block}"
            )

    def read_order(self) -> NDArray[np.int32]:
        """Returns `Weight.read_order` of a matrix whose scheme has one. A source of several rows' parts counts once."""
        return np.concatenate([source.read_order() for source in self.sources])[: math.prod(self.shape[:-2])]

    def read_vector(self) -> NDArray[np.float32]:
        if isinstance(self.type, Scheme) or self.type not in (TensorType.F32, TensorType.F16, TensorType.BF16):
            raise StartupError(f"tensor {self.name} is {self.type.name}, and vectors must be F32, F16 or BF16")
        if not self.shape or not self.nbytes:
            raise StartupError(f"tensor {self.name} has shape {self.shape}, which is not that of a vector")
        return self._in_rope_order(gguf.dequantize(self.read_rows(0, self.rows), self.type).reshape(self.shape))

    def read_matrix(self, kind: WeightType) -> NDArray[np.uint8]:
        """Returns the rows in the layout `kind`. They are unpacked if that is their type's, and otherwise quantised."""
        own = unpacking_to(kind, self.type)
        if own and not own.unpack and not self.factors and isinstance(self, StoredTensor):
            return self._in_rope_order(self.read_rows(0, self.rows))
        stored_type, columns = self.type, self.shape[-1]
        size = (
            stored_type.row_bytes(columns) if isinstance(stored_type, Scheme) else columns // BLOCK * BLOCK_BYTES[kind]
        )
        matrix = np.empty((self.rows, size), np.uint8)

        @np.errstate(over="ignore", invalid="ignore")  # the scales are checked when they are rounded
        def fill(span: tuple[int, int]) -> None:
            stored, out = self.read_rows(*span), matrix[slice(*span)]
            if isinstance(stored_type, Scheme) or (own and not own.unpack):
                out[:] = stored
            elif own and own.unpack:
                blocks = stored.reshape(-1, gguf.GGML_QUANT_SIZES[stored_type][1])
                own.unpack(blocks, out.reshape(-1, BLOCK_BYTES[kind]))
            else:
                out[:] = gguf.quantize(gguf.dequantize(stored, stored_type), TensorType[kind.upper()])
            if self.factors:
                self._apply_factors(out, span, kind)

        try:
            with ThreadPoolExecutor(min(_UNPACKING_THREADS, os.cpu_count() or 1) if own else 1) as pool:
                list(pool.map(fill, self.spans(_CHUNK_VALUES // self.shape[-1])))
        except OverflowError as error:
            raise StartupError(f"tensor {self.name} is damaged: {error}") from error
        return self._in_rope_order(matrix)

    def _apply_factors(self, rows: NDArray[np.uint8], span: tuple[int, int], kind: WeightType) -> None:
        """Multiplies the scales and offsets at the start of each block."""
        head_bytes = LAYOUTS[kind].head_bytes if kind in LAYOUTS else 2
        heads = rows.reshape(len(rows), -1, BLOCK_BYTES[kind])[..., :head_bytes].view(np.float16)
        factors = np.array(self.factors, np.float32)[np.arange(*span) * len(self.factors) // self.rows]
        heads.view(np.uint16)[:] = rounded(heads * factors[:, None, None])

    def _in_rope_order(self, rows: NDArray) -> NDArray:
        if not self.interleaved_heads:
            return rows
        return rows.reshape(self.interleaved_heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


@dataclass(frozen=True)
class StoredTensor(Tensor):
    type: TensorType
    path: str  # an absolute path
    offset: int
    dtype: str = ""  # the type in a safetensors file. Unless that is one of GGUF's floats, `type` only gives its size

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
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

    def read_columns(self, start: int, stop: int) -> NDArray[np.unsignedinteger]:
        """Returns a part of each row, as unsigned integers of the values' size."""
        try:
            with Path(self.path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if len(content) < self.offset + self.nbytes:
                    raise StartupError(f"{self.path} is truncated: it ends inside {self.name}")
                shape, dtype = (self.rows, self.shape[-1]), f"u{byte_count(1, self.type)}"
                return np.ndarray(shape, dtype, content, self.offset)[:, start:stop].copy()
        except (OSError, ValueError) as error:  # ValueError: an empty file
            raise StartupError(f"cannot read {self.name} from {self.path}: {error}") from error


@dataclass(frozen=True, eq=False)
class StoredWeight(Weight):
    tensor: Tensor  # the source that `read` reads and may convert

    @classmethod
    def of(cls, tensor: Tensor, kind: WeightType) -> "StoredWeight":
        weight = cls(kind, tensor.rows, tensor.shape[-1], partial(tensor.read_matrix, kind), tensor)
        if not isinstance(scheme := tensor.type, Scheme):
            return weight
        return replace(
            weight, has_factors=scheme.has_factors, read_order=tensor.read_order if scheme.has_order else None
        )

    @property
    def nbytes(self) -> int:
        """Counts each expert's order of columns too."""
        return super().nbytes + (4 * self.columns * math.prod(self.tensor.shape[:-2]) if self.read_order else 0)
