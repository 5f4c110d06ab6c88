"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's mixers and FFNs, with three additions.

Hyper-connections carry several residual streams in place of the layer norms. An indexer chooses the tokens that
attention sees. One layer may add embeddings of hashed n-grams, from a table that stays on disk.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count, islice
from typing import TYPE_CHECKING

import numpy as np

from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.ops import Buffer, NgramHashing
from warmslot.models.families.qwen35 import Qwen35
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import (
    AttentionSpec,
    IndexerSpec,
    LayerSpec,
    LinearAttentionSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NgramSpec,
    StreamsSpec,
)

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_TABLE = "per_layer_token_embd"
_DEFAULTS: dict[str, float] = {"max_position_embeddings": 32768, "head_dim": 256}
_WITH_EXPERTS = _DEFAULTS | {"num_experts_per_tok": 10}
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_CONNECTIONS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "output_hc",
}
_THEIR_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}


class Qwen4(Qwen35):
    architecture = "qwen4exp"
    hf_defaults = {
        "qwen4_exp_text": _WITH_EXPERTS,
        "qwen4_moe_text": _WITH_EXPERTS | _INDEXER | {"indexer_n_heads": 4},
        "qwen4_text": _DEFAULTS | _INDEXER | {"indexer_n_heads": 16},
    }
    hf_wrappers = {name.removesuffix("_text"): name for name in hf_defaults}
    hf_names = {
        **Qwen35.hf_names,
        **{
            f"{module}.{part}": f"{name}_{own}"
            for module, name in _CONNECTIONS.items()
            for part, own in _THEIR_PARTS.items()
        },
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
        **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
        **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
        **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        "ple.ple_embedding.ngram_embedding": _TABLE,
        "ple.ple_embedding.layer_multipliers": "ple_multipliers",
        "ple.ple_embedding.ngram_heads_offsets": "ple_offsets",
        "ple.ple_embedding.ngram_heads_vocab_sizes": "ple_sizes",
    }
    has_mtp_head = False
    attention_types = ("full_attention", "indexed_attention", "qwen_sparse_attention")

    def from_hf(self, config: HfConfig) -> ModelSpec:
        config.require_activation("output_gate_type", ("silu", "sigmoid"))
        if config.count("indexer_kv_heads", 1) != 1:
            raise StartupError("an indexer with more than one head of keys is not supported")
        sizes = map(config.size, ("indexer_n_heads", "indexer_head_dim", "indexer_compress_ratio", "indexer_budget"))
        streams = StreamsSpec(config.count("hc_count", 4), config.size("hc_lowrank", 320))
        has_sigmoid_gate = config.text("output_gate_type", "silu") == "sigmoid"
        indexers = [_indexer(*sizes)] * config.layer_count
        return _extended(super().from_hf(config), streams, indexers, _hf_ngrams(config), has_sigmoid_gate)

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        """A file does not say which gate its linear attention has, and llama.cpp takes the sigmoid."""
        heads, size, budget = (config.size(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k"))
        ratios = config.numbers_by_layer("attention.compress_ratios", 0)
        indexers = [_indexer(heads, size, ratio, budget) if ratio else None for ratio in ratios]
        streams = StreamsSpec(config.count("hyper_connection.count"), config.size("hyper_connection.low_rank"))
        return _extended(super().from_gguf(config), streams, indexers, _gguf_ngrams(config), has_sigmoid_gate=True)

    def hf_ffn(self, config: HfConfig) -> MlpSpec | MoeSpec:
        if config.model_type == "qwen4_text":
            return config.mlp()
        config.require_activation()
        shared_size = config.index("shared_expert_intermediate_size", 512)
        return config.experts(shared_size=shared_size, renormalises=config.flag("norm_topk_prob", True))

    def gguf_ffn(self, config: GgufConfig) -> MoeSpec:
        return config.experts(shared_size=config.index("expert_shared_feed_forward_length", 0))

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        if ngrams := spec.ngrams:
            tensors.rename(f"blk.{ngrams.layer}.{_TABLE}", _TABLE)
            for name in "multipliers", "offsets", "sizes":
                tensors.drop_constant(f"blk.{ngrams.layer}.ple_{name}.weight", getattr(ngrams.hashing, name))
        tensors.convert(r"ple_norm_", lambda weight: weight + 1)
        tensors.convert(r"ple_conv1d\.weight$", lambda taps: taps.reshape(len(taps), -1))
        for at, each in spec.attention.items():
            if own := each.indexer:
                parts = {"indexer.q_proj": own.heads * own.head_size, "indexer.k_proj": own.head_size}
                tensors.split(at, "indexer.qk_proj", parts)
        super().arrange_hf(spec, tensors)

    def arrange_gguf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        streams = spec.streams
        for at in range(len(spec.layers)):
            for name in "hc_attn", "hc_ffn":
                parts = {f"{name}_down": streams.rank, f"{name}_inject": streams.count}
                tensors.split(at, f"{name}_down_inject", parts, streams=streams.count)
        tensors.convert(r"(hc_\w*norm|ple_norm_\w+)\.weight$", np.ravel)
        super().arrange_gguf(spec, tensors)

    def after_embeddings(self, g: Graph, embedded: Buffer) -> Buffer:
        streams, width = Buffer(g.spec.stream_width), embedded.width
        g.ops += (ops.CopyColumns(embedded, 0, streams, to, width) for to in range(0, streams.width, width))
        return streams

    def mixer(self, g: Graph, stream: Buffer) -> None:
        if g.spec.ngrams and g.spec.ngrams.layer == g.index:
            _add_ngrams(g, g.spec.ngrams, stream)
        x, gates = _read_streams(g, "hc_attn", stream, g.buffer("mixed", stream, g.spec.hidden_size))
        if isinstance(own := g.layer.mixer, AttentionSpec) and own.indexer:
            _select_tokens(g, own.indexer, x)
        _add_to_streams(g, self.mix(g, x), gates, stream)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        x, gates = _read_streams(g, "hc_ffn", stream, g.buffer("mixed", stream, g.spec.hidden_size))
        _add_to_streams(g, self.feed_forward(g, x), gates, stream)

    def after_blocks(self, g: Graph, stream: Buffer) -> Buffer:
        return _read_streams(g, "output_hc", stream, Buffer(g.spec.hidden_size, stream.sampled_only))[0]


def _read_streams(g: Graph, name: str, stream: Buffer, out: Buffer) -> tuple[Buffer, Buffer]:
    """Returns a gated mean of the streams. Within a block, the second result ends with the gates for adding to them.

    The gates' inputs and the mean are all divided by the number of streams, so the norm does that once.
    """
    own = g.spec.streams
    normed = g.norm_parts(f"{name}_norm", stream, own.count, gain=1 / own.count)
    low = g.linear({f"{name}_down": own.rank} | ({} if g.index is None else {f"{name}_inject": own.count}), normed)
    g.ops.append(
        ops.SigmoidGate(normed, g.linear({f"{name}_up": stream.width}, g.activate(low, "silu", own.rank)), out)
    )
    return out, low


def _add_to_streams(g: Graph, result: Buffer, gates: Buffer, stream: Buffer) -> None:
    g.ops.append(ops.SigmoidGate(result, gates, stream, residual=True, gate_start=g.spec.streams.rank, gain=2))


def _select_tokens(g: Graph, own: IndexerSpec, x: Buffer) -> None:
    """Each token stores the key of the group that would end with it: a mean, rotated as the group's first token is."""
    size, queries, angles = own.head_size, own.heads * own.head_size, g.angles(x)
    both = g.linear({"indexer.q_proj": queries, "indexer.k_proj": size}, x)
    g.ops.append(ops.CopyColumns(both, 0, qk := g.buffer("indexer", both), 0, queries))
    g.convolve(both, np.full((own.group_size, size), 1 / own.group_size, np.float32), qk, first=queries, to=queries)
    only_oldest = np.eye(own.group_size, 1, dtype=np.float32).repeat(angles.width, 1)
    key_angles = g.convolve(angles, only_oldest, g.buffer("angles of groups", angles))
    query_norm, key_norm = (g.vector(f"indexer.{part}_norm.weight", size) for part in "qk")
    layer = g.kv_index + 1
    g.ops.append(
        ops.RopeStore(qk, angles, layer, own.heads, query_norm, key_norm, g.spec.norm_eps, key_angles=key_angles)
    )
    g.ops.append(ops.SelectTokens(qk, layer, own.heads, own.group_size, own.groups))


def _add_ngrams(g: Graph, own: NgramSpec, stream: Buffer) -> None:
    """Each stream takes as much of the n-grams' value as it resembles their key, and then a convolution of that."""
    streams, embedded = g.spec.streams.count, g.look_up_ngrams(_TABLE)
    keys = g.norm_parts("ple_norm_key", g.linear({"ple_key": stream.width}, embedded), streams, g.buffer("ple", stream))
    g.ops.append(ops.CompareParts(keys, g.norm_parts("ple_norm_query", stream, streams), gates := Buffer(streams)))
    gated = keys  # they are no longer needed
    g.ops.append(ops.SigmoidGate(g.linear({"ple_value": g.spec.hidden_size}, embedded), gates, gated))
    normed, taps = g.norm_parts("ple_norm_conv", gated, streams), g.vector("ple_conv1d.weight", stream.width, own.taps)
    g.convolve(normed, taps.T, gated, dilation=len(own.hashing.multipliers), has_silu=True, residual=True)
    g.add(gated, to=stream)


def _indexer(heads: int, head_size: int, group_size: int, budget: int) -> IndexerSpec:
    if budget % group_size:
        raise StartupError(f"the indexer's budget of {budget} tokens is no multiple of its groups of {group_size}")
    return IndexerSpec(heads, head_size, group_size, budget // group_size)


def _extended(
    spec: ModelSpec,
    streams: StreamsSpec,
    indexers: Sequence[IndexerSpec | None],
    ngrams: NgramSpec | None,
    has_sigmoid_gate: bool,
) -> ModelSpec:
    if ngrams and not 0 <= ngrams.layer < len(spec.layers):
        raise StartupError(f"the n-gram table is for layer {ngrams.layer}, and there are {len(spec.layers)}")

    def extended(at: int, layer: LayerSpec, indexer: IndexerSpec | None) -> LayerSpec:
        width = streams.count * spec.hidden_size * bool(ngrams and ngrams.layer == at)
        if isinstance(layer.mixer, LinearAttentionSpec):
            return LayerSpec(replace(layer.mixer, has_sigmoid_gate=has_sigmoid_gate), layer.ffn, width)
        assert layer.mixer
        width += indexer.head_size + 2 * len(layer.mixer.rope.frequencies) if indexer else 0
        return LayerSpec(replace(layer.mixer, indexer=indexer), layer.ffn, width)

    reaches = [1, *(each.group_size - 1 for each in indexers if each)]
    reaches += [max(1, ngrams.taps - 1) * len(ngrams.hashing.multipliers)] if ngrams else []
    layers = tuple(map(extended, count(), spec.layers, indexers))
    return replace(spec, layers=layers, streams=streams, ngrams=ngrams, history_tokens=max(reaches))


def _only_layer(layers: Sequence[int]) -> int:
    if len(set(layers)) > 1:
        raise StartupError("n-gram tables in more than one layer are not supported")
    return layers[0]


def _gguf_ngrams(config: GgufConfig) -> NgramSpec | None:
    if not (layers := config.items("ple.layers", int)):
        return None
    keys = "layer_multipliers", "head_vocab_sizes", "head_offsets"
    multipliers, sizes, offsets = (tuple(config.items(f"ple.{key}", int)) for key in keys)
    separator, rows, longest = (
        config.index("ple.eos_token_id"),
        config.tensor_rows(f"{_TABLE}.weight"),
        config.count("ple.ngram_size"),
    )
    heads = (longest - 1) * config.count("ple.heads_per_ngram")
    if not heads or (len(multipliers), len(sizes), len(offsets)) != (longest, heads, heads):
        raise StartupError(f"the n-gram hash needs {longest} multipliers, and {heads} sizes and offsets")
    if not all(0 <= offset < offset + size <= rows for offset, size in zip(offsets, sizes, strict=True)):
        raise StartupError(f"the n-gram heads do not all lie in the {rows} rows of {_TABLE}.weight")
    hashing = NgramHashing(multipliers, sizes, offsets, separator, config.index("ple.image_token_id", separator))
    row_size, taps = config.size("embedding_length_per_layer_input"), config.count("ple.conv_kernel")
    return NgramSpec(_only_layer(layers), rows, row_size, taps, hashing)


def _hf_ngrams(config: HfConfig) -> NgramSpec | None:
    """The sizes are consecutive primes, and the multipliers are odd numbers drawn from the seed."""
    if not (layers := config.items("ple_layer_ids", int)):
        return None
    longest, width = config.count("ngram_size", 3), config.size("ple_embed_dim", config.hidden_size)
    if not (heads := (longest - 1) * config.count("heads_per_ngram", 8)) or width % heads:
        raise StartupError(f"the n-gram embeddings have {width} values, which {heads} heads cannot share")
    sizes = tuple(islice(_primes(config.size("ngram_vocab_size_base", 20_000_000)), heads))
    *offsets, rows = accumulate(sizes, initial=0)
    bound = max(1, (2**63 - 1) // config.size("vocab_size") // 2)
    multipliers = tuple(2 * (drawn % bound) + 1 for drawn in islice(_splitmix64(config.index("seed", 1234)), longest))
    is_list = isinstance(config.values.get("eos_token_id"), list) and config.values["eos_token_id"]
    separator = config.items("eos_token_id", int)[0] if is_list else config.index("eos_token_id")
    hashing = NgramHashing(multipliers, sizes, tuple(offsets), separator, config.index("image_token_id", separator))
    rows += -rows % config.size("make_ngram_vocab_size_divisible_by", 128)
    return NgramSpec(_only_layer(layers) - 1, rows, width // heads, config.count("ple_conv_kernel_size", 4), hashing)


def _primes(start: int) -> Iterator[int]:
    return (n for n in count(max(2, start)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def _splitmix64(seed: int) -> Iterator[int]:
    """Steele, Lea and Flood's generator, from its second number on."""
    for step in count(2):
        value = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        yield value ^ value >> 31
