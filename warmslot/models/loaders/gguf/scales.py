"""The factors that a GGUF file keeps beside its matrices, for the second step of NVFP4's scaling."""

import math
from collections.abc import Mapping
from dataclasses import replace

from gguf import GGML_QUANT_SIZES

from warmslot.errors import StartupError
from warmslot.models.loaders.tensors import StoredTensor


def with_factors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Moves each NAME.scale into the quantised matrix NAME.weight. It has one number, or one for each expert."""
    tensors = dict(stored)
    for name, matrix in stored.items():
        if not name.endswith(".weight") or len(matrix.shape) < 2:
            continue
        stem = name.removesuffix(".weight")
        tensors.pop(f"{stem}.input_scale", None)  # only for kernels that round their inputs to four bits
        if GGML_QUANT_SIZES[matrix.type][0] > 1 and (scale := tensors.pop(f"{stem}.scale", None)):
            if math.prod(scale.shape) not in (1, math.prod(matrix.shape[:-2])):
                raise StartupError(f"tensor {scale.name} must hold one number, or one for each expert")
            tensors[name] = replace(matrix, factors=tuple(scale.read_vector().ravel().tolist()))
    return tensors
