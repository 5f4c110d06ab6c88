"""Reads only the headers of weights on the hub, so that an unsupported model is refused before it is downloaded."""

import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.models.hub.client import HubClient
from warmslot.models.loaders.files import refuse_placeholder_bytes
from warmslot.models.loaders.gguf.header import CutHeaderError, GgufHeader, parse_header
from warmslot.models.loaders.gguf.parts import read_joined_header
from warmslot.models.loaders.hf.safetensors_files import described_tensor
from warmslot.models.loaders.tensors import StoredTensor, byte_count

T = TypeVar("T")

_PREFIX_BYTES = (1 << 18, 1 << 21, 1 << 24, 1 << 27)  # tried in turn; 250,000 tokens and their merges take 11 MB
_SMALL_POSITIVE = 0x3C  # repeated, this byte is a small positive number in every float type


class _Unread(StoredTensor):
    """Stands for a tensor that is still on the hub. Its values are made up, and pass the checks of vectors."""

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.full((stop - start, byte_count(self.shape[-1], self.type)), _SMALL_POSITIVE, np.uint8)

    def holds(self, integers: Sequence[int]) -> bool:
        return True


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]


def gguf_header(hub: HubClient, commit: str, file: str) -> GgufHeader:
    """Joins the headers of all the model's parts."""

    def read(part: Path) -> GgufHeader:
        header = _parse_start(hub, commit, part.as_posix(), lambda data, size: parse_header(data, size, part))
        return GgufHeader(header.metadata, {name: _Unread(**vars(tensor)) for name, tensor in header.tensors.items()})

    return read_joined_header(Path(file), read, exists=lambda _: True)


def safetensors_header(hub: HubClient, commit: str, file: str) -> list[StoredTensor]:
    def parse(data: bytes, _: int) -> list[StoredTensor]:
        if len(data) < 8 or (end := 8 + struct.unpack_from("<Q", data)[0]) > len(data):
            raise CutHeaderError(f"{file} is truncated or damaged: its header runs past its end")
        try:
            raw = msgspec.json.decode(data[8:end], type=dict[str, msgspec.Raw])
            entries = {name: msgspec.json.decode(raw[name], type=_Entry) for name in raw if name != "__metadata__"}
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise StartupError(f"{file} is damaged: {error}") from error
        return [_Unread(**vars(described_tensor(name, file, e.dtype, e.shape))) for name, e in entries.items()]

    return _parse_start(hub, commit, file, parse)


def _parse_start(hub: HubClient, commit: str, file: str, parse: Callable[[bytes, int], T]) -> T:
    """Parses ever longer prefixes of the file until one holds the header, whose length is not known before."""
    data = b""
    for length in _PREFIX_BYTES:
        more, size = hub.read_range(commit, file, len(data), length)
        refuse_placeholder_bytes(Path(file).name, data := data + more)
        try:
            return parse(data, sys.maxsize if size is None else size)
        except CutHeaderError:
            if len(data) < length:
                raise
    raise StartupError(f"it is damaged: the header of {file} does not end within {len(data):,} bytes")
