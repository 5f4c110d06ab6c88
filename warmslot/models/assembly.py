"""Checks a file's tensors against the model's spec, and chooses the layout that each matrix is loaded in."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping

from warmslot.errors import StartupError
from warmslot.kernels.layouts import BLOCK, LAYOUTS, WeightType
from warmslot.models.architecture import expected_tensors
from warmslot.models.loaders.tensors import StoredTable, StoredWeight, Tensor
from warmslot.models.pooling_heads import split_heads
from warmslot.models.quant import Scheme, is_supported, unpacking_of, unsupported
from warmslot.models.spec import AttentionSpec, LayerSpec, ModelSpec, ModelWeights, MoeSpec

logger = logging.getLogger("warmslot.models")

Tensors = Mapping[str, Tensor]  # under GGUF's names

_SENSITIVE = ("ffn_gate_inp", "ssm_alpha", "ssm_beta", "centroids", "_inject", "_ctrl_", "_conv_proj", "sink_proj")
"""--quantize leaves these small matrices alone, because they choose experts and clusters, or make gates and rates."""

_IN_HALVES = "blk.0.nextn.eh_proj.weight"  # each half of its columns multiplies another input
_IN_PLAIN_ORDER = ("token_embd", _IN_HALVES)  # embeddings are looked up


def check_spec(spec: ModelSpec) -> None:
    """Refuses sizes, and combinations of layers, that the kernels cannot run."""
    sizes = [size for layer in dict.fromkeys(spec.layers) for size in _sizes(layer)]
    if spec.layer_input_size:
        sizes.append(("size of a layer's input", spec.layer_input_size, BLOCK))
    if spec.streams.rank:
        sizes.append(("rank of the gates of the residual streams", spec.streams.rank, BLOCK))
    if ngrams := spec.ngrams:
        sizes.append(("width of the n-gram embeddings", ngrams.row_size * len(ngrams.hashing.sizes), BLOCK))
    for name, size, multiple in [("hidden size", spec.hidden_size, BLOCK), *sizes]:
        if size % multiple or not size:
            raise StartupError(f"the {name} is {size}, and only multiples of {multiple} are supported")
    if not (attention := spec.attention):
        raise StartupError("models without a layer of attention are not supported")
    if len({attention[at].window for at in spec.layers_with("sliding")}) > 1:
        raise StartupError("sliding windows of different lengths are not supported")
    if len({spec.layers[at].mixer for at in spec.layers_with("recurrent")}) > 1:
        raise StartupError("recurrent layers of different sizes are not supported")
    for at in () if spec.assistant else spec.layers_with("shared"):
        own = attention[at]
        alike = [each for each, other in attention.items() if other.kv_source is None and _kv_of(other) == _kv_of(own)]
        if own.kv_source not in alike or own.kv_source > at:
            raise StartupError(f"layer {at} can share only the KV of an earlier layer with its heads and its window")


def _kv_of(attention: AttentionSpec) -> tuple[int, int, int]:
    return attention.kv_heads, attention.head_size, attention.window


def _sizes(layer: LayerSpec) -> Iterator[tuple[str, int, int]]:
    """Yields each of the layer's sizes with its name, and with the number that must divide it."""
    mixer, ffn = layer.mixer, layer.ffn
    if isinstance(ffn, MoeSpec):
        if ffn.used > ffn.count:
            raise StartupError(f"a token cannot use {ffn.used} of {ffn.count} experts")
        yield "size of an expert", ffn.size, BLOCK
        yield from [("size of the experts' latent", ffn.latent_size, BLOCK)] * bool(ffn.latent_size)
        if by := ffn.sigmoid:
            yield "number of experts", ffn.count, by.groups
            if (
                not by.used_groups <= by.groups <= max(1, ffn.count // 2)
                or ffn.used * by.groups > ffn.count * by.used_groups
            ):
                raise StartupError(
                    f"a token cannot use {ffn.used} of {ffn.count} experts in {by.used_groups} of {by.groups} groups"
                )
    if ffn and (size := ffn.shared_size if isinstance(ffn, MoeSpec) else ffn.size):
        yield "feed-forward size", size, BLOCK
    if isinstance(mixer, AttentionSpec):
        yield "head size", mixer.head_size, 16
        yield "rotated part of a head", 2 * len(mixer.rope.frequencies), 16
        yield "total size of the query heads", mixer.heads * mixer.head_size, BLOCK
        yield "number of query heads", mixer.heads, mixer.kv_heads
        yield from _further_sizes(mixer)
    elif mixer:
        yield "key size of the linear attention", mixer.key_size, 16
        yield "value size of the linear attention", mixer.value_size, 16
        yield "total size of the value heads", mixer.value_heads * mixer.value_size, BLOCK
        yield "number of value heads", mixer.value_heads, mixer.key_heads


def _further_sizes(attention: AttentionSpec) -> Iterator[tuple[str, int, int]]:
    if indexer := attention.indexer:
        if 32 % indexer.group_size or indexer.head_size < 2 * len(attention.rope.frequencies):
            raise StartupError(
                "an indexer's groups must divide 32 tokens, and its heads must hold the rotated channels"
            )
        yield "head size of the indexer", indexer.head_size, BLOCK
    if latent := attention.latent:
        names = "rank of the latent", "rank of the queries", "key size", "value size"
        sizes = latent.rank, latent.query_rank or BLOCK, latent.key_size, latent.value_size
        yield from ((name, size, BLOCK) for name, size in zip(names, sizes, strict=True))
        yield "rotated part of a head", attention.head_size - latent.rank, BLOCK
    if attention.relative:
        yield "size of a head's relative vector", attention.relative.size, 16


def assemble(spec: ModelSpec, tensors: Tensors, quantize: WeightType | None) -> ModelWeights:
    """Reads the vectors and no matrix. The spec must have passed `check_spec`."""
    expected, (tensors, heads) = expected_tensors(spec), split_heads(spec, tensors)
    _check_types(matrices := {name: t for name, t in tensors.items() if name in expected and expected[name].is_matrix})
    for name, tensor in tensors.items():
        if name not in expected:
            raise StartupError(
                f"tensor {tensor.name!r} has no place in a {spec.architecture} model of {len(spec.layers)} layers"
            )
        tensor.require_shape(expected[name].shape)
    if missing := [name for name, info in expected.items() if info.is_required and name not in tensors]:
        named = max(missing, key=lambda name: expected[name].is_matrix)
        raise StartupError(f"tensor {named} is missing ({len(missing)} in all)")
    types = {name: unpacking_of(tensor.type).layout for name, tensor in matrices.items()}
    tables = {
        name: StoredTable.of(matrices[name], types.pop(name)) for name in matrices if expected[name].stays_on_disk
    }
    if quantize:
        types |= _quantised_types(matrices, types, quantize)
    if (layout := LAYOUTS.get(types.get(_IN_HALVES, "f32"))) and spec.hidden_size % layout.columns:
        types[_IN_HALVES] = "f32"  # the halves would end inside a block
    return ModelWeights(
        spec,
        {name: StoredWeight.of(matrices[name], kind) for name, kind in types.items()} | tables,
        {name: tensor.read_vector() for name, tensor in tensors.items() if name not in matrices},
        heads=heads,
    )


def log_widening(weights: ModelWeights) -> None:
    """Logs the memory that is lost to GGUF's matrices which load in a wider layout than the file's."""
    stored = [matrix for matrix in weights.matrices.values() if isinstance(matrix, StoredWeight) and matrix.nbytes]
    if not (widened := [matrix for matrix in stored if matrix.rows * matrix.blocks_bytes > matrix.tensor.nbytes]):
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


def _check_types(matrices: Tensors) -> None:
    if others := Counter(tensor.type for tensor in matrices.values() if not is_supported(tensor.type)):
        raise StartupError(unsupported(" and ".join(kind.name for kind, _ in others.most_common())))
    for name, tensor in matrices.items():
        tensor.require_whole_blocks()
        if isinstance(tensor.type, Scheme) and tensor.type.has_order and any(s in name for s in _IN_PLAIN_ORDER):
            raise StartupError(f"tensor {tensor.name} is in act-order, which is not supported for that matrix")


def _quantised_types(matrices: Tensors, stored: dict[str, WeightType], quantize: WeightType) -> dict[str, WeightType]:
    # Some models are published with their experts in MXFP4, and everything else in floats.
    eligible = {
        name: kind for name, kind in stored.items() if kind != "mxfp4" and not any(s in name for s in _SENSITIVE)
    }
    main_type = max(counts, key=counts.__getitem__) if (counts := Counter(eligible.values())) else quantize
    if main_type in LAYOUTS and main_type != quantize:
        found = next(matrices[name].type.name for name, kind in eligible.items() if kind == main_type)
        raise StartupError(f"--quantize {quantize} needs F32, F16 or BF16 weights, and these are {found}")
    wanted = dict.fromkeys(eligible, quantize)
    # The output matrix keeps 8 bits, because its rounding errors reach the logits undamped.
    wanted["output.weight" if "output.weight" in stored else "token_embd.weight"] = "q8_0"
    return {name: kind for name, kind in wanted.items() if name in stored and stored[name] not in LAYOUTS}
