"""Writes dense, hybrid and expert models of random weights as GGUF files, in a few seconds a gigabyte."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from benchmarks.comparison.random_blocks import random_matrix
from warmslot.models.loaders.gguf.header import read_header

Shapes = dict[str, tuple[int, ...]]
TypeOf = Callable[[str, int], TensorType]
"""Gives a matrix its type, from its name within a layer and the number of that layer."""

_ATTENTION_INTERVAL = 4  # of a hybrid model
_DELTA_HEADS, _DELTA_SIZE, _CONV_TAPS = 16, 128, 4


@dataclass(frozen=True)
class Sizes:
    architecture: str  # llama, qwen35 or qwen3moe
    layers: int
    width: int
    ffn_width: int  # of one expert, if there are experts
    heads: int
    kv_heads: int
    head_size: int
    experts: int = 0
    experts_used: int = 0


def q4_k_m(name: str, layer: int) -> TensorType:
    """Like llama-quantize's mix, this has Q6_K for the output, and for half of the values and down projections."""
    is_finer = name.startswith(("attn_v.", "attn_qkv.", "ffn_down")) and layer // 2 % 2 == 0
    return TensorType.Q6_K if is_finer or name == "output.weight" else TensorType.Q4_K


def write_random_model(path: Path, sizes: Sizes, type_of: TypeOf, vocabulary: Path) -> Path:
    """`vocabulary` is a GGUF file whose tokenizer the model takes."""
    tokenizer = {key: value for key, value in read_header(vocabulary).metadata.items() if key.startswith("tokenizer.")}
    keys = {f"{sizes.architecture}.{key}": value for key, value in _keys(sizes).items()} | tokenizer
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), sizes.architecture)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    rng, table = np.random.default_rng(0), (len(tokenizer["tokenizer.ggml.tokens"]), sizes.width)
    groups = [("", 0, {"token_embd.weight": table, "output_norm.weight": (sizes.width,), "output.weight": table})]
    groups += [(f"blk.{at}.", at, _mixer_shapes(sizes, at) | _ffn_shapes(sizes)) for at in range(sizes.layers)]
    for prefix, layer, shapes in groups:
        for name, shape in shapes.items():
            if len(shape) == 1 or name.startswith(("ssm_conv1d", "ffn_gate_inp")):
                writer.add_tensor(prefix + name, _floats(name, shape, rng).astype(np.float32))
            else:
                stored = type_of(name, layer)
                blocks = random_matrix(stored, shape, _rms(name, shape[-1], sizes.layers), rng)
                writer.add_tensor(prefix + name, blocks, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.rename(path)


def _rms(name: str, columns: int, layers: int) -> float:
    """The layers add less to the residual stream than the embedding has, so tokens stay apart and so do their experts.

    With larger outputs, attention would pull all tokens of a prompt to one direction, and so to the same few experts.
    """
    if name == "token_embd.weight":
        return 1.0
    is_added = name.startswith(("attn_output", "ssm_out", "ffn_down"))
    return (columns * (2 * layers if is_added else 1)) ** -0.5


def _floats(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float64]:
    if "norm" in name:
        return np.ones(shape)
    if name == "ssm_a":  # from heads that take hundreds of tokens to forget to heads that take a few
        return -np.exp(np.linspace(-5, -1, shape[0]))
    return rng.standard_normal(shape) * shape[-1] ** -0.5


def _keys(sizes: Sizes) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": sizes.layers,
        "context_length": 32768,
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.ffn_width,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_size,
        "attention.value_length": sizes.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "rope.dimension_count": sizes.head_size,
    }
    if sizes.experts:
        keys |= {
            "expert_count": sizes.experts,
            "expert_used_count": sizes.experts_used,
            "expert_feed_forward_length": sizes.ffn_width,
        }
    if sizes.architecture == "qwen35":
        keys |= {
            "full_attention_interval": _ATTENTION_INTERVAL,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": _CONV_TAPS,
            "ssm.state_size": _DELTA_SIZE,
            "ssm.group_count": _DELTA_HEADS,
            "ssm.time_step_rank": _DELTA_HEADS,
            "ssm.inner_size": _DELTA_HEADS * _DELTA_SIZE,
        }
    return keys


def _mixer_shapes(sizes: Sizes, layer: int) -> Shapes:
    width, is_hybrid = sizes.width, sizes.architecture == "qwen35"
    shapes: Shapes = {"attn_norm.weight": (width,)}
    if is_hybrid and (layer + 1) % _ATTENTION_INTERVAL:
        inner = _DELTA_HEADS * _DELTA_SIZE
        return shapes | {
            "attn_qkv.weight": (3 * inner, width),
            "attn_gate.weight": (inner, width),
            "ssm_alpha.weight": (_DELTA_HEADS, width),
            "ssm_beta.weight": (_DELTA_HEADS, width),
            "ssm_conv1d.weight": (3 * inner, _CONV_TAPS),
            "ssm_a": (_DELTA_HEADS,),
            "ssm_dt.bias": (_DELTA_HEADS,),
            "ssm_norm.weight": (_DELTA_SIZE,),
            "ssm_out.weight": (width, inner),
        }
    if sizes.architecture != "llama":
        shapes |= dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (sizes.head_size,))
    queries, keys = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    return shapes | {
        "attn_q.weight": (queries * (2 if is_hybrid else 1), width),  # a hybrid's queries come with gates
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_output.weight": (width, queries),
    }


def _ffn_shapes(sizes: Sizes) -> Shapes:
    width, inner = sizes.width, sizes.ffn_width
    shapes: Shapes = {"post_attention_norm.weight" if sizes.architecture == "qwen35" else "ffn_norm.weight": (width,)}
    matrices = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if not sizes.experts:
        return shapes | {f"{name}.weight": shape for name, shape in matrices.items()}
    shapes["ffn_gate_inp.weight"] = (sizes.experts, width)
    return shapes | {f"{name}_exps.weight": (sizes.experts, *shape) for name, shape in matrices.items()}
