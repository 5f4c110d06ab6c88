"""The small layers that follow pooling: an embedding model's projections, and a reranker's classifier."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.models.loaders.tensors import StoredWeight, Tensor
from warmslot.models.spec import DenseLayer, ModelSpec, ModelWeights, PoolingHeads

_PROJECTIONS = "dense_2", "dense_3"
_POOLER, _CLASSIFIER = "cls", "cls.output"

Floats = NDArray[np.float32]


def split_heads(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], PoolingHeads]:
    """Takes the heads out of a model's tensors, which have GGUF's names."""
    rest = dict(tensors)

    def layers(activations: Mapping[str, Literal["", "tanh", "sigmoid"]]) -> tuple[DenseLayer, ...]:
        found = ((rest.pop(f"{name}.weight", None), rest.pop(f"{name}.bias", None), name) for name in activations)
        return chained(spec.hidden_size, [(weight, bias, activations[name]) for weight, bias, name in found if weight])

    has_classifier = f"{_CLASSIFIER}.weight" in rest
    if has_classifier and spec.encoder and f"{_POOLER}.weight" not in rest:
        raise StartupError(
            "its classifier lacks the pooler before it, which llama.cpp's converter drops from BERT models, so its "
            "scores would be wrong; serve the original safetensors"
        )
    projection = layers(dict.fromkeys(_PROJECTIONS, ""))
    classifier = layers({_POOLER: "tanh", _CLASSIFIER: "" if spec.encoder else "sigmoid"})
    if has_classifier and not spec.encoder and (last := classifier[-1]).rows == 2:  # for "yes" and "no"
        classifier = (*classifier[:-1], last._replace(rows=1, read=partial(_difference, last)))
    is_scoring = has_classifier and classifier[-1].rows == 1
    return rest, PoolingHeads(projection, classifier if is_scoring else ())


def chained(
    width: int, stored: list[tuple[Tensor, Tensor | None, Literal["", "tanh", "sigmoid"]]]
) -> tuple[DenseLayer, ...]:
    """Checks that each layer takes what the one before it gives. A matrix of one row may be stored as a vector."""
    layers = []
    for weight, bias, activation in stored:
        if weight.shape[-1:] != (width,) or (bias and bias.shape != (weight.rows,)):
            raise StartupError(f"tensor {weight.name} has shape {weight.shape}, and its input has {width} columns")
        layers.append(DenseLayer(width := weight.rows, partial(_read, weight, bias), activation))
    return tuple(layers)


def with_yes_or_no(weights: ModelWeights, yes: int, no: int) -> ModelWeights:
    """Gives a decoder a classifier for the probability that it answers with the one token and not the other."""
    output = weights.matrices.get("output.weight") or weights.matrices["token_embd.weight"]
    if weights.heads.classifier or not isinstance(output, StoredWeight):
        return weights
    layer = DenseLayer(1, partial(_row_difference, output.tensor, yes, no), "sigmoid")
    return replace(weights, heads=weights.heads._replace(classifier=(layer,)))


def _read(weight: Tensor, bias: Tensor | None) -> tuple[Floats, Floats]:
    return weight.read_floats(), bias.read_vector() if bias else np.zeros(weight.rows, np.float32)


def _difference(layer: DenseLayer) -> tuple[Floats, Floats]:
    """The softmax of two logits is the sigmoid of their difference."""
    weight, bias = layer.read()
    return weight[:1] - weight[1:], bias[:1] - bias[1:]


def _row_difference(matrix: Tensor, first: int, second: int) -> tuple[Floats, Floats]:
    return matrix.read_floats(first, first + 1) - matrix.read_floats(second, second + 1), np.zeros(1, np.float32)
