"""Checking a file's tensors against its configuration, and choosing the type that each is loaded in."""

import logging
from collections import Counter
from functools import partial

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as TensorType

from warmslot.errors import StartupError
from warmslot.kernels.weights import QUANTISED, Weight, WeightType
from warmslot.models.config import ModelConfig, ModelWeights
from warmslot.models.shapes import Tensors, check_shapes, check_sizes, is_matrix
from warmslot.models.tensors import StoredWeight, Tensor
from warmslot.models.unpacking import SUPPORTED_TYPES, unsupported

logger = logging.getLogger("warmslot.models")

_DENSE_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_SIMPLE_TYPES = {TensorType.F32, TensorType.F16, TensorType.BF16, TensorType.Q8_0, TensorType.Q4_0}
_WIDENED_TYPES = {TensorType.Q6_K, TensorType.Q4_1}  # llama-quantize puts a few of these into a Q4_0 file
_MAX_WIDENED_SHARE = 0.25

_SENSITIVE = ("ffn_gate_inp", "ssm_alpha", "ssm_beta")
"""Small matrices that --quantize leaves alone: they choose the experts, and how fast a state forgets."""


def assemble(config: ModelConfig, tensors: Tensors, quantize: WeightType | None) -> ModelWeights:
    check_sizes(config)
    matrices = {name: tensor for name, tensor in tensors.items() if is_matrix(name, tensor.shape)}
    _check_types(matrices)
    check_shapes(config, tensors)
    types = {name: SUPPORTED_TYPES[tensor.type] for name, tensor in matrices.items()} | _widened(config, matrices)
    if quantize:
        types |= _quantised_types(matrices, types, quantize)
    return ModelWeights(
        config,
        {name: _weight(tensor, types[name]) for name, tensor in matrices.items()},
        {name: tensor.read_vector() for name, tensor in tensors.items() if name not in matrices},
    )


def _weight(tensor: Tensor, kind: WeightType) -> Weight:
    return StoredWeight(kind, tensor.rows, tensor.shape[-1], partial(tensor.read_matrix, kind), tensor)


def _check_types(matrices: Tensors) -> None:
    if others := Counter(tensor.type for tensor in matrices.values() if tensor.type not in SUPPORTED_TYPES):
        names = " and ".join(kind.name for kind, _ in others.most_common())
        raise StartupError(unsupported(names))
    for tensor in matrices.values():
        if tensor.shape[-1] % (block := GGML_QUANT_SIZES[tensor.type][0]):
            raise StartupError(
                f"tensor {tensor.name} has rows of {tensor.shape[-1]}, and {tensor.type.name} has blocks of {block}"
            )


def _widened(config: ModelConfig, matrices: Tensors) -> dict[str, WeightType]:
    """A few strays among simple types load as Q8_0. Stored pages of such files are named after those weights."""
    strays = {name: tensor.type for name, tensor in matrices.items() if tensor.type not in _SIMPLE_TYPES}
    counts = Counter(strays.values())
    are_few = 0 < len(strays) <= _MAX_WIDENED_SHARE * len(matrices)
    if config.architecture not in _DENSE_ARCHITECTURES or not are_few or counts.keys() - _WIDENED_TYPES:
        return {}
    logger.info("loading %s tensors as Q8_0", " and ".join(f"{count} {kind.name}" for kind, count in counts.items()))
    return dict.fromkeys(strays, "q8_0")


def _quantised_types(matrices: Tensors, stored: dict[str, WeightType], quantize: WeightType) -> dict[str, WeightType]:
    # MXFP4 is what GPT-OSS's experts are published in, beside floats.
    eligible = {name: kind for name, kind in stored.items() if kind != "fp4" and not any(s in name for s in _SENSITIVE)}
    main_type = max(counts, key=counts.__getitem__) if (counts := Counter(eligible.values())) else quantize
    if main_type in QUANTISED and main_type != quantize:
        found = next(matrices[name].type.name for name, kind in eligible.items() if kind == main_type)
        raise StartupError(f"--quantize {quantize} needs F32, F16 or BF16 weights, and these are {found}")
    wanted = dict.fromkeys(eligible, quantize)
    # Its rounding errors reach the logits undamped.
    wanted["output.weight" if "output.weight" in stored else "token_embd.weight"] = "q8_0"
    return {name: kind for name, kind in wanted.items() if name in stored and stored[name] not in QUANTISED}
