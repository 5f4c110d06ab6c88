"""Checking a file's tensors against its configuration, and choosing the type that each is loaded in."""

import logging
from collections import Counter
from functools import partial

from warmslot.errors import StartupError
from warmslot.kernels.weights import QUANTISED, Weight, WeightType
from warmslot.models.loaders.tensors import StoredWeight, Tensor
from warmslot.models.quant import is_supported, is_widened, layout_of, unsupported
from warmslot.models.shapes import Tensors, check_shapes, check_sizes, is_matrix
from warmslot.models.spec import ModelSpec, ModelWeights

logger = logging.getLogger("warmslot.models")

_SENSITIVE = ("ffn_gate_inp", "ssm_alpha", "ssm_beta")
"""Small matrices that --quantize leaves alone: they choose the experts, and how fast a state forgets."""


def assemble(config: ModelSpec, tensors: Tensors, quantize: WeightType | None) -> ModelWeights:
    check_sizes(config)
    matrices = {name: tensor for name, tensor in tensors.items() if is_matrix(name, tensor.shape)}
    _check_types(matrices)
    check_shapes(config, tensors)
    types = {name: layout_of(tensor.type) for name, tensor in matrices.items()}
    if quantize:
        types |= _quantised_types(matrices, types, quantize)
    return ModelWeights(
        config,
        {name: _weight(tensor, types[name]) for name, tensor in matrices.items()},
        {name: tensor.read_vector() for name, tensor in tensors.items() if name not in matrices},
    )


def log_widening(weights: ModelWeights) -> None:
    """Says what it costs in memory that some types load in a wider layout than the file's."""
    stored = [matrix for matrix in weights.matrices.values() if isinstance(matrix, StoredWeight)]
    if not (widened := [matrix for matrix in stored if is_widened(matrix.tensor.type)]):
        return
    counts = Counter((matrix.tensor.type.name, matrix.type) for matrix in widened)
    in_file, in_memory = sum(m.tensor.nbytes for m in widened), sum(m.nbytes for m in widened)
    logger.info(
        "widening tensors (%s) costs %s of memory: they take %s instead of %s, and all weights take %s",
        ", ".join(f"{count} {name} to {layout}" for (name, layout), count in counts.most_common()),
        *map(_size, (in_memory - in_file, in_memory, in_file, weights.nbytes)),
    )


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"


def _weight(tensor: Tensor, kind: WeightType) -> Weight:
    return StoredWeight(kind, tensor.rows, tensor.shape[-1], partial(tensor.read_matrix, kind), tensor)


def _check_types(matrices: Tensors) -> None:
    if others := Counter(tensor.type for tensor in matrices.values() if not is_supported(tensor.type)):
        names = " and ".join(kind.name for kind, _ in others.most_common())
        raise StartupError(unsupported(names))
    for tensor in matrices.values():
        tensor.require_whole_blocks()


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
