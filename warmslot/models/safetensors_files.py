"""Finding the tensors in a folder of safetensors files, under GGUF's names."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec
from gguf import GGMLQuantizationType as TensorType
from safetensors import SafetensorError, safe_open

from warmslot.errors import StartupError
from warmslot.models.files import read_json, refuse_placeholder
from warmslot.models.tensors import StoredTensor

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_TYPES = ("BF16", "F16", "F32")
_NAME = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")  # an embedding model has no "model."
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[Path]:
    """The files that the weights should be in, whether or not they exist."""
    if (folder / SINGLE_FILE).exists() or not (folder / SHARD_INDEX).exists():
        return [folder / SINGLE_FILE]
    return [folder / name for name in sorted(set(read_json(folder / SHARD_INDEX, _ShardIndex).weight_map.values()))]


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        for tensor in _tensors_in(path):
            if (name := _gguf_name(tensor.name)) in tensors:
                raise StartupError(f"tensor {tensor.name} is stored twice")
            if not name.endswith("rotary_emb.inv_freq"):  # older checkpoints keep what config.json already says
                tensors[name] = tensor
    return tensors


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
        if kind not in _TYPES:
            raise StartupError(f"{kind} tensors such as {name} are not supported (supported: {', '.join(_TYPES)})")
        tensor = StoredTensor(name, location, 0, TensorType[kind], shape)
        end -= tensor.nbytes
        tensors.append(replace(tensor, offset=end))
    return tensors[::-1]


def _gguf_name(name: str) -> str:
    """An unknown name stays as it is, and is refused later."""
    if not (match := _NAME.fullmatch(name)) or match[2] not in _GGUF_NAMES:
        return name
    layer, module, part = match.groups()
    return f"{f'blk.{layer}.' if layer else ''}{_GGUF_NAMES[module]}.{part}"
