"""Checking a file's tensors against its configuration, and choosing the type that each is loaded in."""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from gguf import GGMLQuantizationType as TensorType

from warmslot.errors import StartupError
from warmslot.kernels.weights import BLOCK, QUANTISED, Weight, WeightType
from warmslot.models.config import ModelConfig, ModelWeights
from warmslot.models.tensors import StoredTensor, StoredWeight

logger = logging.getLogger("warmslot.models")

Tensors = Mapping[str, StoredTensor]  # by GGUF's names
Shapes = dict[str, tuple[int, ...]]

SUPPORTED_TYPES: dict[TensorType, WeightType] = {
    TensorType.Q8_0: "q8_0",
    TensorType.Q4_0: "q4_0",
    TensorType.F16: "f16",
    TensorType.BF16: "bf16",
    TensorType.F32: "f32",
}
"""In the order in which they are preferred, where a hub repository offers several."""

SUPPORTED_TYPE_NAMES = ", ".join(kind.name for kind in SUPPORTED_TYPES)

_WIDENED_TYPES = (TensorType.Q6_K, TensorType.Q4_1)  # llama-quantize puts a few of these into a Q4_0 file
_MAX_WIDENED_SHARE = 0.25


def assemble(config: ModelConfig, tensors: Tensors, quantize: WeightType | None) -> ModelWeights:
    _check_sizes(config)
    _check_shapes(config, tensors)
    matrices = {name: tensor for name, tensor in tensors.items() if len(tensor.shape) == 2}
    _check_types(matrices)
    _check_lengths(tensors)
    types = _quantised_types(matrices, quantize) if quantize else _stored_types(matrices)
    if widened := Counter(tensor.type.name for tensor in matrices.values() if tensor.type in _WIDENED_TYPES):
        logger.info("loading %s tensors as Q8_0", " and ".join(f"{count} {name}" for name, count in widened.items()))
    return ModelWeights(
        config,
        {name: _weight(tensor, types[name]) for name, tensor in matrices.items()},
        {name: tensor.read_vector() for name, tensor in tensors.items() if name not in matrices},
    )


def _weight(tensor: StoredTensor, kind: WeightType) -> Weight:
    rows, columns = tensor.shape
    return StoredWeight(kind, rows, columns, partial(tensor.read_matrix, TensorType[kind.upper()]), tensor)


def _check_sizes(config: ModelConfig) -> None:
    for name, size, multiple in (
        ("hidden size", config.hidden_size, BLOCK),
        ("feed-forward size", config.ffn_size, BLOCK),
        ("head size", config.head_size, 16),
        ("total size of the query heads", config.heads * config.head_size, BLOCK),
        ("number of query heads", config.heads, config.kv_heads),
    ):
        if size % multiple or not size:
            raise StartupError(f"the {name} is {size}, and only multiples of {multiple} are supported")


def _expected_shapes(config: ModelConfig) -> tuple[Shapes, Shapes]:
    """The tensors that a model must have, and those that it may have."""
    hidden, ffn = config.hidden_size, config.ffn_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    projections = {
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_gate": (ffn, hidden),
        "ffn_up": (ffn, hidden),
        "ffn_down": (hidden, ffn),
    }
    norms = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    if config.architecture == "qwen3":
        norms |= {"attn_q_norm": (config.head_size,), "attn_k_norm": (config.head_size,)}
    biased = ("attn_q", "attn_k", "attn_v") if config.architecture == "qwen2" else ()
    required: Shapes = {"token_embd.weight": (config.vocab_size, hidden), "output_norm.weight": (hidden,)}
    optional: Shapes = {"output.weight": (config.vocab_size, hidden), "output.bias": (config.vocab_size,)}
    for layer in range(config.layers):
        required |= {f"blk.{layer}.{name}.weight": shape for name, shape in (projections | norms).items()}
        for name, (rows, _) in projections.items():
            (required if name in biased else optional)[f"blk.{layer}.{name}.bias"] = (rows,)
    return required, optional


def _check_shapes(config: ModelConfig, tensors: Tensors) -> None:
    required, optional = _expected_shapes(config)
    expected = required | optional
    for name, tensor in tensors.items():
        if name not in expected:
            raise StartupError(
                f"tensor {tensor.name!r} has no place in a {config.architecture} model of {config.layers} layers"
            )
        if tensor.shape != expected[name]:
            raise StartupError(
                f"tensor {tensor.name} has shape {tensor.shape}, but the configuration implies {expected[name]}"
            )
    if missing := [name for name in required if name not in tensors]:
        raise StartupError(f"tensor {missing[0]} is missing ({len(missing)} in all)")


def _check_types(matrices: Tensors) -> None:
    others = Counter(tensor.type for tensor in matrices.values() if tensor.type not in SUPPORTED_TYPES)
    if others.keys() - _WIDENED_TYPES or others.total() > _MAX_WIDENED_SHARE * len(matrices):
        names = " and ".join(kind.name for kind, _ in others.most_common())
        raise StartupError(f"{names} weights are not supported (supported: {SUPPORTED_TYPE_NAMES})")


def _check_lengths(tensors: Tensors) -> None:
    for path in {tensor.path for tensor in tensors.values()}:
        needed = max(tensor.offset + tensor.nbytes for tensor in tensors.values() if tensor.path == path)
        if (size := Path(path).stat().st_size) < needed:
            raise StartupError(f"it is truncated: the file has {size:,} bytes and its tensors need {needed:,}")


def _stored_types(matrices: Tensors) -> dict[str, WeightType]:
    return {name: SUPPORTED_TYPES.get(tensor.type, "q8_0") for name, tensor in matrices.items()}


def _quantised_types(matrices: Tensors, quantize: WeightType) -> dict[str, WeightType]:
    stored = _stored_types(matrices)
    [(main_type, _)] = Counter(stored.values()).most_common(1)
    if main_type in QUANTISED and main_type != quantize:
        raise StartupError(f"--quantize {quantize} needs F32, F16 or BF16 weights, and these are {main_type.upper()}")
    wanted = dict.fromkeys(stored, quantize)
    # Its rounding errors reach the logits undamped.
    wanted["output.weight" if "output.weight" in stored else "token_embd.weight"] = "q8_0"
    return {name: kind if kind in QUANTISED else wanted[name] for name, kind in stored.items()}
