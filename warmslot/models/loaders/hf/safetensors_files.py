"""Finds the tensors in a folder of safetensors files."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec
from gguf import GGMLQuantizationType as TensorType
from safetensors import SafetensorError, safe_open

from warmslot.errors import StartupError
from warmslot.models.loaders.files import read_json, refuse_placeholder
from warmslot.models.loaders.tensors import StoredTensor

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_FLOAT_TYPES = ("BF16", "F16", "F32")
_MXFP4_PARTS = ("_blocks", "_scales")  # the endings of the only tensors that may be bytes


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[Path]:
    """Lists the files that the weights should be in, whether or not they exist."""
    if (folder / SINGLE_FILE).exists() or not (folder / SHARD_INDEX).exists():
        return [folder / SINGLE_FILE]
    return [folder / name for name in sorted(set(read_json(folder / SHARD_INDEX, _ShardIndex).weight_map.values()))]


def find_tensors(folder: Path, pattern: str = "") -> list[StoredTensor]:
    """Lists the tensors whose names start with a match of the regular expression."""
    return [tensor for path in weight_files(folder) for tensor in _tensors_in(path) if re.match(pattern, tensor.name)]


def described_tensor(name: str, path: str, kind: str, shape: tuple[int, ...]) -> StoredTensor:
    """Returns the tensor of a header's entry, still without its offset."""
    is_list_of_tokens = kind in ("I32", "I64") and name.endswith(".token_ordering")
    if kind not in _FLOAT_TYPES and not (kind == "U8" and name.endswith(_MXFP4_PARTS)) and not is_list_of_tokens:
        raise StartupError(f"{kind} tensors such as {name} are not supported (supported: {', '.join(_FLOAT_TYPES)})")
    return StoredTensor(name, TensorType.I8 if kind == "U8" else TensorType[kind], shape, path, 0)


def _tensors_in(path: Path) -> list[StoredTensor]:
    refuse_placeholder(path)
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()]
    except SafetensorError as error:
        raise StartupError(f"{path.name} is truncated or damaged: {error}") from error
    # The library gives no offsets, but has checked that the tensors fill the end of the file without gaps.
    tensors, end, location = [], path.stat().st_size, str(path.resolve())
    for name, kind, shape in reversed(entries):
        tensor = described_tensor(name, location, kind, shape)
        end -= tensor.nbytes
        tensors.append(replace(tensor, offset=end))
    return tensors[::-1]
