"""Reads a tensor from its place in a file. The device process imports this module to load weights."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray
from xxhash import xxh3_128

from warmslot.errors import StartupError
from warmslot.kernels.layouts import WeightType, bytes_of
from warmslot.kernels.weights import FACTOR_BYTES, Weight
from warmslot.models.loaders.row_files import PickRows, RowFile
from warmslot.models.quant import Scheme, codebook_of, unpacking_to
from warmslot.models.quant.scales import has_damaged_scale

_CHUNK_VALUES = 1 << 20  # this many are converted at a time, which is 4 MB as float32
_HASHED_BYTES = 1 << 20
_UNPACKING_THREADS = 4
_THREADED_BYTES = 8 << 20  # a caller that reads less at a time has threads of its own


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

    def spans(self, rows: int, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        """Cuts the tensor, or a range of its rows, into pieces of about so many rows."""
        step, stop = max(1, rows // self.grain) * self.grain, self.rows if stop is None else stop
        return [(first, min(first + step, stop)) for first in range(start, stop, step)]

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

    def read_floats(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Returns rows of a matrix of any of GGUF's types."""
        if isinstance(self.type, Scheme):
            raise StartupError(f"tensor {self.name} must not be in {self.type.name} for this use")
        return self.read_matrix("f32", start, stop).view(np.float32)

    def row_picker(self, files: dict[str, RowFile]) -> PickRows:
        """Returns a function that reads the rows with some numbers. `files` collects the files that it keeps open."""
        raise StartupError(f"tensor {self.name} is a table that stays on disk, and must be stored as it is used")

    def holds(self, integers: Sequence[int]) -> bool:
        return self.type == TensorType.I64 and self.read_rows(0, 1).view("<i8").ravel().tolist() == list(integers)

    def read_matrix(self, kind: WeightType, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Returns rows as `Weight.read_rows` does. The gguf package converts them if `kind` is not their layout."""
        head_rows, stop = self.head_rows, self.rows if stop is None else stop
        first, end = start - start % head_rows, stop + -stop % head_rows
        return self._in_rope_order(self._in_layout(kind, first, end))[start - first : stop - first]

    @property
    def head_rows(self) -> int:
        """The number of rows that change places among themselves when they are read."""
        return self.shape[0] // self.interleaved_heads if self.interleaved_heads else 1

    def has_factors_in(self, kind: WeightType) -> bool:
        """Says whether a factor follows each row in this layout."""
        if isinstance(self.type, Scheme):
            return self.type.has_factors
        return bool(self.factors and unpacking_to(kind, self.type))

    def _in_layout(self, kind: WeightType, start: int, stop: int) -> NDArray[np.uint8]:
        own, spans = unpacking_to(kind, self.type), self.spans(_CHUNK_VALUES // self.shape[-1], start, stop)
        row_bytes = bytes_of(kind, self.shape[-1]) + FACTOR_BYTES * self.has_factors_in(kind)
        is_large = (stop - start) * row_bytes > _THREADED_BYTES
        is_one_read = own and not own.unpack and not self.factors and not isinstance(self.type, Scheme)
        if len(spans) == 1 or (is_one_read and (isinstance(self, StoredTensor) or not is_large)):
            return self._piece(kind, start, stop)
        matrix = np.empty((stop - start, row_bytes), np.uint8)

        def fill(span: tuple[int, int]) -> None:
            matrix[span[0] - start : span[1] - start] = self._piece(kind, *span)

        if own and is_large:
            with ThreadPoolExecutor(min(_UNPACKING_THREADS, os.cpu_count() or 1)) as pool:
                list(pool.map(fill, spans))
        else:
            list(map(fill, spans))
        return matrix

    @np.errstate(over="ignore", invalid="ignore")  # the scales are checked afterwards
    def _piece(self, kind: WeightType, start: int, stop: int) -> NDArray[np.uint8]:
        rows, end = self.read_rows(start, stop), bytes_of(kind, self.shape[-1])
        if isinstance(self.type, Scheme):
            return rows
        if not (own := unpacking_to(kind, self.type)):
            values = gguf.dequantize(rows, self.type)
            values = values * self._factors_of(start, stop) if self.factors else values
            rows = gguf.quantize(values, TensorType[kind.upper()]).view(np.uint8)
        elif own.unpack or self.factors:
            stored, rows = rows, np.empty((stop - start, end + FACTOR_BYTES * bool(self.factors)), np.uint8)
            if own.unpack:
                shape = len(rows), self.shape[-1] // gguf.GGML_QUANT_SIZES[self.type][0], -1
                own.unpack(stored.reshape(shape), rows[:, :end].reshape(shape))
            else:
                rows[:, :end] = stored
            if self.factors:
                rows[:, end:].view(np.float32)[:] = self._factors_of(start, stop)
        if has_damaged_scale(kind, rows[:, :end]) or not all(map(math.isfinite, self.factors)):
            raise StartupError(f"tensor {self.name} is damaged: it has a scale that is no number, or is too large")
        return rows

    def _factors_of(self, start: int, stop: int) -> NDArray[np.float32]:
        return np.array(self.factors, np.float32)[np.arange(start, stop) * len(self.factors) // self.rows, None]

    def _in_rope_order(self, rows: NDArray) -> NDArray:
        """Takes whole heads."""
        if not self.interleaved_heads:
            return rows
        return rows.reshape(-1, self.head_rows // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


@dataclass(frozen=True)
class StoredTensor(Tensor):
    type: TensorType
    path: str  # an absolute path
    offset: int
    dtype: str = ""  # the type in a safetensors file. Unless that is one of GGUF's floats, `type` only gives its size
    modified_ns: int = field(default=0, compare=False, repr=False)  # the file's time when its header was read

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        rows = np.empty((stop - start, byte_count(self.shape[-1], self.type)), np.uint8)
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.offset + start * rows.shape[1])
                complete = file.readinto(rows.data) == rows.nbytes
                if complete:
                    self._require_unchanged(file.fileno())
        except (OSError, ValueError) as error:  # ValueError: an offset beyond any file
            raise StartupError(f"cannot read {self.name} from {self.path}: {error}") from error
        if not complete:
            raise StartupError(f"{self.path} is truncated: it ends inside {self.name}")
        return rows

    def row_picker(self, files: dict[str, RowFile]) -> PickRows:
        if self.factors:
            return super().row_picker(files)
        if self.path not in files:
            files[self.path] = RowFile(self.path, self.modified_ns)
        return partial(files[self.path].pick, self.offset, byte_count(self.shape[-1], self.type))

    def read_columns(self, start: int, stop: int) -> NDArray[np.unsignedinteger]:
        """Returns a part of each row, as unsigned integers of the values' size."""
        try:
            with Path(self.path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if len(content) < self.offset + self.nbytes:
                    raise StartupError(f"{self.path} is truncated: it ends inside {self.name}")
                self._require_unchanged(file.fileno())
                shape, dtype = (self.rows, self.shape[-1]), f"u{byte_count(1, self.type)}"
                return np.ndarray(shape, dtype, content, self.offset)[:, start:stop].copy()
        except (OSError, ValueError) as error:  # ValueError: an empty file
            raise StartupError(f"cannot read {self.name} from {self.path}: {error}") from error

    def _require_unchanged(self, descriptor: int) -> None:
        """A device that restarts or wakes reads at the offsets first found, and keeps the KV of those weights."""
        if self.modified_ns and os.fstat(descriptor).st_mtime_ns != self.modified_ns:
            raise StartupError(f"{self.path} has changed since the server opened it")


@dataclass(frozen=True, eq=False)
class StoredWeight(Weight):
    tensor: Tensor  # the source that `read` reads and may convert

    @classmethod
    def of(cls, tensor: Tensor, kind: WeightType) -> Self:
        return cls(
            kind,
            tensor.rows,
            tensor.shape[-1],
            partial(tensor.read_matrix, kind),
            tensor,
            has_factors=tensor.has_factors_in(kind),
            read_order=tensor.read_order if isinstance(tensor.type, Scheme) and tensor.type.has_order else None,
            codebook=codebook_of(kind),
        )

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.tensor.read_matrix(self.type, start, min(stop, self.rows))

    @property
    def grain(self) -> int:
        return self.tensor.grain + -self.tensor.grain % self.tensor.head_rows

    @property
    def nbytes(self) -> int:
        """Counts each expert's order of columns too."""
        return super().nbytes + (4 * self.columns * math.prod(self.tensor.shape[:-2]) if self.read_order else 0)


class StoredTable(StoredWeight):
    """A table of embeddings that stays on disk, and so takes no memory."""

    def row_picker(self) -> Callable[[NDArray[np.int64]], NDArray[np.float32]]:
        pick, kind = self.tensor.row_picker({}), self.tensor.type
        assert isinstance(kind, TensorType)
        return lambda rows: gguf.dequantize(pick(rows), kind)

    @property
    def nbytes(self) -> int:
        return 0
