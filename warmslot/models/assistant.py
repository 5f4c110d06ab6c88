"""Reads an *assistant*: a small model that drafts for one target, from that target's KV and hidden state.

Its queries meet the target's keys, so each layer takes its head size, its window and its RoPE from the target.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from warmslot.errors import StartupError
from warmslot.kernels.layouts import BLOCK, WeightType
from warmslot.models.assembly import assemble, check_spec, log_widening
from warmslot.models.families import families
from warmslot.models.loaders.fields import Fields
from warmslot.models.loaders.files import read_json
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.gguf.parts import read_joined_header
from warmslot.models.loaders.gguf.reader import GgufModel
from warmslot.models.loaders.hf.config import CONFIG_FILE, HfConfig
from warmslot.models.loaders.hf.quantised.joining import with_joined_matrices
from warmslot.models.loaders.hf.reader import without_tied_output
from warmslot.models.loaders.hf.safetensors_files import find_tensors
from warmslot.models.loaders.hf.tensors import with_gguf_names
from warmslot.models.loaders.tensors import Tensor
from warmslot.models.loaders.views import Floats
from warmslot.models.reading import assisted_family
from warmslot.models.spec import AssistantSpec, LayerSpec, MlpSpec, ModelSpec, ModelWeights

_ORDERING = "masked_embd_ordering.weight"
_HF_NAMES = {
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "masked_embedding.centroids": "masked_embd_centroids",
    "masked_embedding.token_ordering": "masked_embd_ordering",
}


def read_assistant(path: Path, target: ModelWeights, quantize: WeightType | None) -> ModelWeights | None:
    """Returns None if the file or folder holds anything else."""
    if path.is_dir():
        kind = read_json(path / CONFIG_FILE, dict[str, Any]).get("model_type")
    else:
        kind = read_joined_header(path).metadata.get("general.architecture")
    if not (family := assisted_family(kind)):
        return None
    if family.architecture != target.spec.architecture:
        raise StartupError(f"it is for a {family.architecture} model, and this is a {target.spec.architecture} model")
    spec, tensors = _from_folder(path, target.spec) if path.is_dir() else _from_gguf(path, str(kind), target.spec)
    log_widening(own := assemble(spec, tensors, quantize))
    return replace(own, matrices={**own.matrices, "target_embd.weight": target.matrices["token_embd.weight"]})


def _from_folder(folder: Path, target: ModelSpec) -> tuple[ModelSpec, Mapping[str, Tensor]]:
    family, outer = (
        families()[target.architecture],
        Fields(read_json(folder / CONFIG_FILE, dict[str, Any]), CONFIG_FILE),
    )
    text_type, defaults = next(iter(family.hf_defaults.items()))
    tied = {"tie_word_embeddings": outer.flag("tie_word_embeddings", True)}
    config = HfConfig(
        {"model_type": text_type, **defaults, **outer.section("text_config"), **tied}, family.architecture
    )
    config.require_activation("hidden_activation", ("gelu_pytorch_tanh",))
    if not (are_local := config.layers_of_type("sliding_attention")):
        raise StartupError(f"{CONFIG_FILE} has no layer_types")
    are_local[-1] = False  # as transformers does
    own = AssistantSpec(target)
    if outer.flag("use_ordered_embeddings"):
        own = AssistantSpec(target, outer.count("num_centroids", 2048), outer.count("centroid_intermediate_top_k", 32))
    sizes = [config.size("intermediate_size")] * config.layer_count
    spec = _spec(config, own, outer.size("backbone_hidden_size"), are_local, sizes)
    tensors = with_gguf_names(with_joined_matrices(folder, find_tensors(folder)), {**family.hf_names, **_HF_NAMES})
    if own.clusters and _ORDERING in tensors:
        tensors[_ORDERING] = _checked_ordering(tensors[_ORDERING], target.vocab_size)
    return spec, without_tied_output(folder, config, tensors)


def _from_gguf(path: Path, architecture: str, target: ModelSpec) -> tuple[ModelSpec, Mapping[str, Tensor]]:
    """GGUF counts all its blocks as MTP heads. It does not say how many clusters to use, so it gets every logit."""
    header = read_joined_header(path)
    metadata = {**header.metadata, f"{architecture}.nextn_predict_layers": 0}
    config = (file := GgufModel(replace(header, metadata=metadata), [architecture])).config
    are_local = config.pattern("attention.sliding_window_pattern", config.layer_count)
    sizes = config.sizes_by_layer("feed_forward_length")
    spec = _spec(config, AssistantSpec(target), config.size("embedding_length_out"), are_local, sizes)
    return spec, {name: tensor for name, tensor in file.tensors().items() if not name.startswith("masked_embd_")}


def _spec(
    config: HfConfig | GgufConfig, own: AssistantSpec, target_width: int, are_local: list[bool], sizes: list[int]
) -> ModelSpec:
    """A layer reads the KV of the target's last layer of its type. `KvShape.borrowed` explains the shorter window."""
    target, layers = own.target, []
    if target_width != target.hidden_size:
        raise StartupError(f"it is for a model of width {target_width}, and this one has {target.hidden_size}")
    sources = {bool(each.window): at for at, each in target.attention.items() if each.kv_source is None}
    for is_local, size in zip(are_local, sizes, strict=True):
        if is_local not in sources or (source := target.attention[sources[is_local]]).window == 1:
            raise StartupError(f"the model keeps no KV for its layers {'with' if is_local else 'without'} a window")
        rope = replace(source.rope, axes=(0,) * len(source.rope.frequencies))
        window = max(0, source.window - 1)
        mixer = replace(source, heads=config.heads, rope=rope, window=window, kv_source=sources[is_local])
        layers.append(LayerSpec(mixer, MlpSpec(size)))
    spec = replace(config.spec(layers, assistant=own), architecture=target.architecture)
    if spec.vocab_size != target.vocab_size:
        raise StartupError(f"its vocabulary has {spec.vocab_size} tokens, and the model's has {target.vocab_size}")
    if own.clusters and (own.used_clusters > own.clusters or spec.vocab_size % (own.clusters * BLOCK)):
        raise StartupError(
            f"it cannot use {own.used_clusters} of {own.clusters} clusters of a multiple of {BLOCK} tokens"
        )
    check_spec(spec)
    return spec


def _checked_ordering(tensor: Tensor, vocab_size: int) -> Tensor:
    """Returns the tokens as floats, which every vector is. Those hold any token exactly."""
    tensor.require_shape((vocab_size,))
    dtype = {"I64": "<i8", "I32": "<i4"}.get(tensor.type.name)
    tokens = tensor.read_rows(0, 1).view(dtype)[0] if dtype else tensor.read_vector()
    if not np.array_equal(np.sort(tokens), np.arange(vocab_size)):
        raise StartupError(f"tensor {tensor.name} must hold each token once")
    return Floats.of(tensor, tokens.astype(np.float32))
