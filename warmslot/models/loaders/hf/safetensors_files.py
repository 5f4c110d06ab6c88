"""Finds the tensors in a folder of safetensors files."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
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

FLOAT_DTYPES = ("BF16", "F16", "F32")
_MXFP4_PARTS = ("_blocks", "_scales")  # the endings of the tensors that `with_gguf_names` joins
_MISPLACED_ENCODER = re.compile(r"^model\.language_model\.(?=visual\.)")  # as transformers 5.4 and 5.5 save it


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[Path]:
    """Lists the files that the weights should be in, whether or not they exist."""
    return [folder / name for name in weight_names(folder, lambda name: (folder / name).exists())]


def weight_names(folder: Path, has_file: Callable[[str], bool]) -> list[str]:
    """Quantisers put an MTP head or a vision encoder beside the single file, and list all of them in the index.

    Any other index beside that file is left over from shards.
    """
    if not has_file(SINGLE_FILE):
        return _indexed(folder) if has_file(SHARD_INDEX) else [SINGLE_FILE]
    with suppress(StartupError):
        if has_file(SHARD_INDEX) and SINGLE_FILE in (names := _indexed(folder)):
            return list(filter(has_file, names))
    return [SINGLE_FILE]


def _indexed(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / SHARD_INDEX, _ShardIndex).weight_map.values()))


def find_tensors(folder: Path, pattern: str = "") -> list[StoredTensor]:
    """Lists the tensors whose names start with a match of the regular expression."""
    return [tensor for path in weight_files(folder) for tensor in tensors_in(path) if re.match(pattern, tensor.name)]


def described_tensor(name: str, path: str, kind: str, shape: tuple[int, ...]) -> StoredTensor:
    """Returns the tensor of a header's entry, still without its offset."""
    name = _MISPLACED_ENCODER.sub("model.", name)
    if kind in FLOAT_DTYPES:
        return StoredTensor(name, TensorType[kind], shape, path, 0, kind)
    if not (bits := re.match(r"[FIU](8|16|32|64)(_|$)", kind)):
        raise _unsupported(name, kind)
    return StoredTensor(name, TensorType[f"I{bits[1]}"], shape, path, 0, kind)


def require_plain(tensors: Iterable[StoredTensor]) -> Iterable[StoredTensor]:
    """Refuses tensors that would mean something only as a part of a quantised module."""
    for tensor in tensors:
        is_list = tensor.dtype in ("I32", "I64") and len(tensor.shape) == 1 and not tensor.name.endswith("g_idx")
        is_mxfp4 = tensor.dtype == "U8" and tensor.name.endswith(_MXFP4_PARTS)
        if tensor.dtype not in FLOAT_DTYPES and not is_list and not is_mxfp4:
            raise _unsupported(tensor.name, tensor.dtype)
        yield tensor


def _unsupported(name: str, kind: str) -> StartupError:
    supported = f"{', '.join(FLOAT_DTYPES)}, and the types that a quantization_config calls for"
    return StartupError(f"{kind} tensors such as {name} are not supported (supported: {supported})")


def tensors_in(path: Path) -> list[StoredTensor]:
    refuse_placeholder(path)
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()]
    except SafetensorError as error:
        raise StartupError(f"{path.name} is truncated or damaged: {error}") from error
    # The library gives no offsets, but has checked that the tensors fill the end of the file without gaps.
    status = path.stat()
    tensors, end, location = [], status.st_size, str(path.resolve())
    for name, kind, shape in reversed(entries):
        tensor = described_tensor(name, location, kind, shape)
        end -= tensor.nbytes
        tensors.append(replace(tensor, offset=end, modified_ns=status.st_mtime_ns))
    return tensors[::-1]
