"""Reading a model from a GGUF file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import field

from warmslot.errors import StartupError
from warmslot.kernels.weights import WeightType
from warmslot.models.assembly import assemble, log_widening
from warmslot.models.loaders.contents import Contents
from warmslot.models.loaders.files import typed
from warmslot.models.loaders.fusions import unfused
from warmslot.models.loaders.gguf.config import ROPE_DIVISORS, model_config
from warmslot.models.loaders.gguf.header import GgufHeader
from warmslot.models.loaders.gguf.parts import read_joined_header
from warmslot.models.loaders.gguf.scales import with_factors
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.loaders.views import View
from warmslot.models.pooling import gguf_pooling
from warmslot.models.sampling_defaults import sampling_defaults
from warmslot.models.shapes import ARCHITECTURES, check_sizes
from warmslot.models.spec import ModelSpec
from warmslot.text.tokenizer_gguf import GgufVocabulary, tokenizer_from_gguf


class _General(msgspec.Struct):
    architecture: str = field(name="general.architecture")
    kind: str = field(default="model", name="general.type")
    template: str | None = field(default=None, name="tokenizer.chat_template")
    hadamard_version: int | None = field(default=None, name="prism.hadamard.version")


def read_gguf(path: Path, quantize: WeightType | None) -> Contents:
    contents = gguf_contents(read_joined_header(path), quantize)
    log_widening(contents.weights)
    return contents


def gguf_contents(header: GgufHeader, quantize: WeightType | None) -> Contents:
    general = typed(header.metadata, _General, "metadata")
    _check_supported(general)
    vocabulary = typed(header.section("tokenizer.ggml."), GgufVocabulary, "metadata under tokenizer.ggml")
    config = model_config(header, general.architecture, len(vocabulary.tokens))
    return Contents(
        assemble(config, _tensors(header, config), quantize),
        tokenizer_from_gguf(vocabulary),
        general.template,
        sampling_defaults(header.section("general.sampling."), "metadata under general.sampling"),
        gguf_pooling(header.metadata.get(f"{general.architecture}.pooling_type")),
    )


def _check_supported(general: _General) -> None:
    if general.kind != "model":
        raise StartupError(f"it holds no model: its general.type is {general.kind!r}")
    if general.architecture not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartupError(f"the architecture {general.architecture!r} is not supported (supported: {supported})")
    if general.hadamard_version is not None:  # no name, type or shape of a tensor shows it
        raise StartupError("weights folded with a Hadamard transform (prism.hadamard) are not supported")


def _tensors(header: GgufHeader, config: ModelSpec) -> dict[str, Tensor]:
    check_sizes(config)
    blocks = header.metadata[f"{config.architecture}.block_count"]
    unused = ROPE_DIVISORS, *(f"blk.{layer}." for layer in range(config.layers, blocks))
    return as_expected(config, {name: t for name, t in header.tensors.items() if not name.startswith(unused)})


def as_expected(config: ModelSpec, stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """With the names, shapes and row order of `shapes.py`."""
    tensors = {}
    for name, tensor in with_factors(stored).items():
        if (own_name := name.replace(".post_attention_norm.", ".ffn_norm.")) in stored:
            own_name = name  # a model with both norms is refused by this name
        is_one_row = name.endswith("ffn_gate_inp_shexp.weight") and len(tensor.shape) == 1
        tensors[own_name] = replace(tensor, shape=(1, *tensor.shape)) if is_one_row else tensor
    return {name: _with_row_order(name, tensor, config) for name, tensor in unfused(config, tensors).items()}


def _with_row_order(name: str, tensor: Tensor, config: ModelSpec) -> Tensor:
    if config.architecture == "llama" and isinstance(tensor, StoredTensor | View):
        for projection, heads in ((".attn_q.", config.heads), (".attn_k.", config.kv_heads)):
            if projection in name:
                return replace(tensor, interleaved_heads=heads)
    return tensor
