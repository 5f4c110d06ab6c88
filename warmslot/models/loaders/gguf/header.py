"""Parses the header of a GGUF file.

gguf.GGUFReader keeps two numpy views for every string, which costs 9 s and 500 MB on a vocabulary of 150,000 tokens.
"""

import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType
from numpy.typing import DTypeLike

from warmslot.errors import StartupError
from warmslot.models.loaders.files import refuse_placeholder
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.quant import unsupported

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_MAX_ENTRIES = 2**16
_NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}  # llama.cpp has these, and the gguf package does not
_LENGTH = struct.Struct("<Q")
_NUMBER_TYPES: dict[Any, Any] = GGUFReader.gguf_scalar_to_np


class CutHeaderError(StartupError):
    """The bytes end before the header does."""


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def section(self, prefix: str) -> dict[str, Any]:
        """Returns the metadata under `prefix`, keyed by the rest of each name."""
        return {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}


def read_header(path: Path) -> GgufHeader:
    refuse_placeholder(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse_header(data, len(data), path.resolve(), os.fstat(file.fileno()).st_mtime_ns)


def parse_header(start: bytes | mmap.mmap, file_bytes: int, path: Path, modified_ns: int = 0) -> GgufHeader:
    """`start` is the file, or as much of its beginning as is at hand."""
    if start[:4] != b"GGUF":
        raise StartupError(f"it is not a GGUF file: it starts with {start[:8]!r}")
    try:
        header = _parse(_Cursor(start, position=4), path, modified_ns)
    except (struct.error, OverflowError) as error:
        raise CutHeaderError("it is truncated or damaged: the GGUF header runs past the end of the file") from error
    if (needed := max((t.offset + t.nbytes for t in header.tensors.values()), default=0)) > file_bytes:
        raise StartupError(f"it is truncated: the file has {file_bytes:,} bytes and its tensors need {needed:,}")
    return header


@dataclass
class _Cursor:
    data: bytes | mmap.mmap
    position: int

    def numbers(self, kind: DTypeLike, count: int = 1) -> list[Any]:
        start, self.position = self.position, self.position + count * np.dtype(kind).itemsize
        if self.position > len(self.data):
            raise struct.error
        return np.frombuffer(self.data[start : self.position], kind).tolist()

    def number(self, code: str) -> int:
        return self.numbers(code)[0]

    def strings(self, count: int = 1) -> list[str]:
        data, end, size, strings = self.data, self.position, len(self.data), []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > size:
                raise struct.error
            strings.append(data[start:end].decode(errors="replace"))
        self.position = end
        return strings

    def values(self, kind: int, count: int = 1) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind not in _NUMBER_TYPES:
            raise StartupError(f"it is damaged: the GGUF header has a value of unknown type {kind}")
        return self.numbers(_NUMBER_TYPES[kind], count)


def _parse(cursor: _Cursor, path: Path, modified_ns: int) -> GgufHeader:
    if (version := cursor.number("I")) not in _VERSIONS:
        raise StartupError(f"GGUF version {version} is not supported (supported: 2 and 3, little-endian)")
    tensor_count, key_count = cursor.numbers("Q", 2)
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise StartupError(f"it is damaged: the GGUF header counts {key_count} keys and {tensor_count} tensors")
    metadata = _unique([_read_pair(cursor) for _ in range(key_count)])
    entries = _unique([_read_tensor_entry(cursor) for _ in range(tensor_count)])
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise StartupError(f"it is damaged: general.alignment is {alignment!r}")
    start = cursor.position + -cursor.position % alignment
    tensors = {
        name: StoredTensor(name, kind, shape, str(path), start + offset, modified_ns=modified_ns)
        for name, (shape, kind, offset) in entries.items()
    }
    return GgufHeader(metadata, tensors)


def _read_pair(cursor: _Cursor) -> tuple[str, Any]:
    [key], kind = cursor.strings(), cursor.number("I")
    if kind == GGUFValueType.ARRAY:
        return key, cursor.values(cursor.number("I"), cursor.number("Q"))
    return key, cursor.values(kind)[0]


def _read_tensor_entry(cursor: _Cursor) -> tuple[str, tuple[tuple[int, ...], GGMLQuantizationType, int]]:
    [name], dimensions = cursor.strings(), cursor.number("I")
    if dimensions > _MAX_DIMENSIONS:
        raise StartupError(f"it is damaged: tensor {name[:80]!r} has {dimensions} dimensions")
    shape, kind, offset = tuple(cursor.numbers("Q", dimensions)[::-1]), cursor.number("I"), cursor.number("Q")
    try:
        return name, (shape, GGMLQuantizationType(kind), offset)
    except ValueError as error:
        if kind in _NEWER_TYPES:
            raise StartupError(unsupported(_NEWER_TYPES[kind])) from error
        raise StartupError(f"tensor {name[:80]!r} has the unknown type {kind}") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise StartupError(f"it is damaged: the GGUF header lists {name[:80]!r} twice")
        found[name] = value
    return found
