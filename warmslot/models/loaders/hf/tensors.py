"""From the tensors of a transformers checkpoint to those of a GGUF file: their names, arrangement and values."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from warmslot.errors import StartupError
from warmslot.models.loaders.fusions import unfused
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.loaders.views import Floats, Mxfp4, Stacked, Transposed
from warmslot.models.shapes import ARCHITECTURES
from warmslot.models.spec import ModelSpec

UNUSED = re.compile(r"(?:model\.)?(?:visual|vision_model|connector|mtp)\..*|.*rotary_emb\.inv_freq")
"""A vision encoder, an MTP head, and what older checkpoints keep although config.json says it."""

_NAME = re.compile(
    r"(?:model\.)?(?:language_model\.|text_model\.|mtp\.)?"  # an embedding model has no "model."
    r"(?:layers\.(?P<layer>\d+)\.)?(?P<module>.+?)(?:[._](?P<part>weight|bias|blocks|scales))?"
)
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})(\..+)")
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "fc": "blk.0.nextn.eh_proj",  # these three are an MTP head's
    "pre_fc_norm_embedding": "blk.0.nextn.enorm",
    "pre_fc_norm_hidden": "blk.0.nextn.hnorm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
} | {
    f"mlp.{module}{part}_proj": f"ffn_{part}{suffix}"
    for module, suffix in (("", ""), ("experts.", "_exps"), ("shared_expert.", "_shexp"))
    for part in ("gate", "up", "down")
}


def as_in_gguf(config: ModelSpec, stored: Iterable[StoredTensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in _with_stacked_experts(stored):
        if (name := _gguf_name(name)) in tensors:
            raise StartupError(f"tensor {tensor.name} is stored twice")
        tensors[name] = tensor
    if config.architecture == "gpt-oss":
        _arrange_gpt_oss(tensors)
    if ARCHITECTURES[config.architecture].hybrid:
        tensors = {name: _converted_hybrid(name, tensor) for name, tensor in tensors.items()}
    return unfused(config, tensors)


def _with_stacked_experts(stored: Iterable[StoredTensor]) -> Iterable[tuple[str, Tensor]]:
    stacks: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
    for tensor in stored:
        if match := _ONE_EXPERT.fullmatch(tensor.name):
            stacks[match[1] + match[3]].append((int(match[2]), tensor))
        else:
            yield tensor.name, tensor
    for name, numbered in stacks.items():
        numbers, parts = zip(*sorted(numbered, key=lambda entry: entry[0]), strict=True)
        for expected, (number, part) in enumerate(zip(numbers, parts, strict=True)):
            if number != expected:
                raise StartupError(f"expert {expected} of {name} is missing, or an expert is stored twice")
            if (part.type, part.shape) != (parts[0].type, parts[0].shape) or len(part.shape) != 2:
                raise StartupError(f"tensor {part.name} is not a matrix of the other experts' type and shape")
        yield name, Stacked(name, parts[0].type, (len(parts), *parts[0].shape), parts)


def _gguf_name(name: str) -> str:
    """An unknown name stays as it is, and is refused later."""
    if not (match := _NAME.fullmatch(name)) or not (module := _GGUF_NAMES.get(match["module"])):
        return name
    block = f"blk.{match['layer']}." if match["layer"] else ""
    return f"{block}{module}" if module == "ssm_a" else f"{block}{module}.{match['part'] or 'weight'}"


def _arrange_gpt_oss(tensors: dict[str, Tensor]) -> None:
    """Its experts are floats with a row for each input, or MXFP4 with the codes apart from the scales."""
    for name, tensor in list(tensors.items()):
        stem, _, part = name.rpartition(".")
        if stem.endswith("_exps") and part == "weight" and len(tensor.shape) == 3:
            tensors[name] = Transposed.of(tensor)
        elif part == "blocks" and isinstance(tensor, StoredTensor) and f"{stem}.weight" not in tensors:
            scales = tensors.pop(f"{stem}.scales", None)
            if not scales or len(scales.shape) != 3 or {scales.type, tensor.type} != {TensorType.I8}:
                raise StartupError(f"tensor {tensor.name} must be U8, with U8 scales of three dimensions beside it")
            tensor.require_shape((*scales.shape, 16))
            *rows, blocks = scales.shape
            codes = replace(tensor, shape=(*rows, blocks * 16))
            tensors[f"{stem}.weight"] = Mxfp4(tensor.name, TensorType.MXFP4, (*rows, blocks * 32), codes, scales)
            del tensors[name]


def _converted_hybrid(name: str, tensor: Tensor) -> Tensor:
    if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
        return Floats.of(tensor, tensor.read_vector() + 1)
    if name.endswith(".ssm_a"):
        return Floats.of(tensor, -np.exp(tensor.read_vector()))
    if name.endswith("ssm_conv1d.weight") and len(tensor.shape) == 3 and tensor.shape[1] == 1:
        return Floats.of(tensor, tensor.read_vector()[:, 0])
    return tensor
