"""Finds the parts of a model in the header of a GGUF file."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from gguf import GGML_QUANT_SIZES

from warmslot.errors import StartupError
from warmslot.models.loaders.contents import Contents
from warmslot.models.loaders.fields import Fields
from warmslot.models.loaders.files import typed
from warmslot.models.loaders.gguf.config import LONGROPE_DIVISORS, ROPE_DIVISORS, GgufConfig
from warmslot.models.loaders.gguf.header import GgufHeader
from warmslot.models.loaders.sampling_defaults import sampling_defaults
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.overrides import NO_OVERRIDES, TOKENIZER_KEYS, Overrides
from warmslot.models.spec import ModelWeights
from warmslot.requests import Pooling
from warmslot.text.tokenizer_gguf import GgufVocabulary, tokenizer_from_gguf

_PRE_TOKENIZER = f"{TOKENIZER_KEYS}pre"
_POOLING_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last", 4: "rank"}  # a model without pooling has 0
_OUTSIDE_THE_HEADS_BLOCK = {
    "nextn.embed_tokens.weight": "token_embd.weight",
    "nextn.shared_head_norm.weight": "output_norm.weight",
    "nextn.shared_head_head.weight": "output.weight",
}


class GgufModel:
    """A header that has been checked to hold a model of one of the supported architectures."""

    def __init__(self, header: GgufHeader, supported: Collection[str], overrides: Overrides = NO_OVERRIDES) -> None:
        header = _overridden(header, overrides.metadata())
        self._header, self._general = header, Fields(header.metadata, "the metadata")
        if (kind := self._general.text("general.type", "model")) != "model":
            raise StartupError(f"it holds no model: its general.type is {kind!r}")
        self.architecture = name = self._general.text("general.architecture")
        if name not in supported:
            raise StartupError(f"the architecture {name!r} is not supported (supported: {', '.join(supported)})")
        if "prism.hadamard.version" in header.metadata:  # no name, type or shape of a tensor shows it
            raise StartupError("weights folded with a Hadamard transform (prism.hadamard) are not supported")
        self.vocabulary = typed(header.section(TOKENIZER_KEYS), GgufVocabulary, "metadata under tokenizer.ggml")
        self.config = GgufConfig(header, name, len(self.vocabulary.tokens), overrides)

    def tensors(self) -> dict[str, StoredTensor]:
        """Leaves out any MTP heads, which follow the model's own blocks."""
        heads = (f"blk.{at}." for at in range(self.config.layer_count, self.config.block_count))
        unused = ROPE_DIVISORS, *LONGROPE_DIVISORS.values(), *heads
        return _with_factors({name: t for name, t in self._header.tensors.items() if not name.startswith(unused)})

    def contents(self, weights: ModelWeights) -> Contents:
        rerank_prompt = self._general.text("tokenizer.chat_template.rerank", "")
        return Contents(weights, tokenizer_from_gguf(self.vocabulary), *self.serving_defaults(), rerank_prompt)

    def serving_defaults(self) -> tuple[str | None, dict[str, Any], Pooling | None]:
        """Returns the chat template, the sampling and the pooling."""
        pooling_type = self.config.values.get("pooling_type")
        pooling = _POOLING_TYPES.get(pooling_type) if isinstance(pooling_type, int) else None
        template = self._general.text("tokenizer.chat_template", "") or None
        defaults = sampling_defaults(self._header.section("general.sampling."), "metadata under general.sampling")
        return template, defaults, pooling


def _overridden(header: GgufHeader, given: Mapping[str, Any]) -> GgufHeader:
    for key, value in given.items():
        own = type(header.metadata.get(key, value))
        if own is list:
            raise StartupError(f"{key} is a list in this file, so it cannot be set")
        if own is not type(value) and (own, type(value)) != (float, int):
            raise StartupError(f"{key} has the type {own.__name__}, and not {type(value).__name__}")
    # Converters write "default" for a pre-tokenizer that they do not know, so it counts only if the user asks for it.
    unnamed = {_PRE_TOKENIZER: ""} if header.metadata.get(_PRE_TOKENIZER) == "default" else {}
    return replace(header, metadata={**header.metadata, **unnamed, **given})


def head_tensors(header: GgufHeader, layer: int) -> dict[str, StoredTensor]:
    """Returns the tensors of the MTP head in this block, named as those of a model with one block."""
    block = f"blk.{layer}."
    own = {name.removeprefix(block): tensor for name, tensor in header.tensors.items() if name.startswith(block)}
    return _with_factors({_OUTSIDE_THE_HEADS_BLOCK.get(name, f"blk.0.{name}"): tensor for name, tensor in own.items()})


def _with_factors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Moves each NAME.scale, which is the second step of NVFP4's scaling, into the quantised matrix NAME.weight."""
    tensors = dict(stored)
    for name, matrix in stored.items():
        if not name.endswith(".weight") or len(matrix.shape) < 2:
            continue
        stem = name.removesuffix(".weight")
        tensors.pop(f"{stem}.input_scale", None)  # it serves only kernels that round their inputs to four bits
        if GGML_QUANT_SIZES[matrix.type][0] > 1 and (scale := tensors.pop(f"{stem}.scale", None)):
            if math.prod(scale.shape) not in (1, math.prod(matrix.shape[:-2])):
                raise StartupError(f"tensor {scale.name} must hold one number, or one for each expert")
            tensors[name] = replace(matrix, factors=tuple(scale.read_vector().ravel().tolist()))
    return tensors
