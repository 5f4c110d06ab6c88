"""Inkling-2-Mini, whose middle blocks run several times. Each pass is a layer with KV of its own.

The blocks form *segments*, each of which adds to a residual stream of its own. A half of a block reads a weighted
mean of the streams so far, and from the second pass on also a *message* from the streams of the pass before.

The streams lie in this order: the current segment's, the embeddings, each finished one's, and those of the pass before.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.ops import Buffer, Vector
from warmslot.models.family import Family
from warmslot.models.graph import Graph
from warmslot.models.loaders.fields import Fields, all_but_every
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import (
    NO_ROPE,
    AttentionSpec,
    LayerSpec,
    ModelSpec,
    MoeSpec,
    RelativeSpec,
    SigmoidSpec,
    StreamsSpec,
)

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_STREAM_EPS = 1e-6
_READERS = "q", "k", "v", "ffn"  # each has a query for its message, in this order
_CONTROLLERS = {"attn": "q", "k": "k", "v": "v", "mlp": "ffn"}
_DEFAULTS = {
    "max_position_embeddings": 1048576,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1152,
    "unpadded_vocab_size": 200058,
}


class _Loop(NamedTuple):
    start: int
    stop: int
    passes: int


class Inkling2Loop(Family):
    architecture = "inkling2_loop"
    hf_defaults = {"inkling2_loop_text": _DEFAULTS}
    hf_wrappers = {"inkling2_loop": "inkling2_loop_text"}
    hf_aliases = {
        "model_max_length": "max_position_embeddings",
        "sconv_kernel_size": "conv_kernel_size",
        "intermediate_size": "moe_intermediate_size",
        "sliding_window": "sliding_window_size",
    }
    hf_names = {
        "embed": "token_embd",
        "embed_norm": "token_embd_norm",
        "unembed": "output",
        "attn_norm": "attn_norm",
        "mlp_norm": "ffn_norm",
        "attn.wq_du": "attn_q",
        "attn.wk_dv": "attn_k",
        "attn.wv_dv": "attn_v",
        "attn.wr_du": "attn_rel",
        "attn.wo_ud": "attn_output",
        "attn.gate_attn": "attn_gate",
        "attn.attn_sink_proj": "attn_sink_proj",
        "attn.q_l2_clip.scale": "attn_q_clip",
        "attn.rel_l2_clip.scale": "attn_rel_clip",
        "attn.rel_logits_proj.proj": "attn_rel_bias",
        "attn_sconv": "attn_post_conv",
        "mlp_sconv": "ffn_post_conv",
        "mlp.experts.w13": "ffn_interleaved_exps",
        "mlp.experts.w2": "ffn_down_exps",
        "attn_queries": "attn_res_query",
        "mlp_queries": "ffn_res_query",
        "attn_res.output_query": "output_res_query",
        "middle_cycle_cross_pass_queries": "loop_queries",
        "middle_cycle_cross_pass_kv_queries": "loop_kv_queries",
        **{f"{part}_input_norm": f"attn_{part}_inp_norm" for part in "qkv"},
        **{f"attn.{part}_sconv": f"attn_{part}_conv" for part in "kv"},
        **{f"attn.{part}_sconv.static_w": f"attn_{part}_newest_first" for part in "kv"},
        **{f"attn.{part}_sconv.weight_proj": f"attn_{part}_conv_proj" for part in "kv"},
        **{
            f"controllers.{module}.{part}": f"loop_{name}_ctrl_{part}"
            for module, name in _CONTROLLERS.items()
            for part in ("down", "gain", "forget")
        },
    }
    hf_skipped = ("vision_tower", r"llm\.(?:mtp|markov_head)", "markov_head")
    convolves_ffn = True

    def from_hf(self, config: HfConfig) -> ModelSpec:
        config.require_activation("scoring_func", ("sigmoid",))
        are_local = config.layers_of_type("hybrid_sliding", ("hybrid",))
        if not are_local and "local_layer_ids" in config.values:
            are_local = [at in config.items("local_layer_ids", int) for at in range(config.layer_count)]
        relative = RelativeSpec(
            size=config.count("d_rel", 16),
            extent=config.size("rel_extent", 1024),
            limit=config.positive("rel_l2_clip_threshold", 8),
            query_limit=config.positive("qk_l2_clip_threshold", 512**0.5),
            growth=config.number("log_scaling_alpha", 0.1),
            period=config.size("log_scaling_n_floor", 8192),
        )
        whole = config.attention(NO_ROPE, relative=relative)
        sizes = (
            config.count("swa_num_attention_heads", 24),
            config.count("swa_num_key_value_heads", 8),
            config.count("swa_head_dim", 128),
        )
        local = _windowed(AttentionSpec(*sizes, NO_ROPE), relative, config.size("sliding_window_size", 1024))
        caps = config.positive("mlp_gate_softcap", 4), config.positive("mlp_up_softcap", 25)
        ffn = config.experts(caps=caps, sigmoid=SigmoidSpec(config.positive("route_scale", 8)))
        own = Fields(config.section("loop_config"), f"{config.origin}, loop_config")
        loop = _Loop(
            own.count("core_start", config.count("loop_layer_index_start", 6)),
            own.count("core_end", config.count("loop_layer_index_end", 18)),
            own.count("num_passes", config.count("loop_num_passes", 3)),
        )
        blocks = [
            LayerSpec(local if each else whole, ffn) for each in are_local or all_but_every(6, config.layer_count)
        ]
        spec = config.spec(blocks, logit_cap=config.positive("final_logit_softcapping", 30))
        rank, segment_blocks = (
            own.size("gate_rank", config.size("loop_gate_rank", 64)),
            config.count("n_layers_per_attn_res_block", 6),
        )
        spec = replace(spec, vocab_size=config.size("unpadded_vocab_size"))
        return _looped(spec, loop, rank, segment_blocks, config.count("conv_kernel_size", 4))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        relative = RelativeSpec(
            size=config.count("attention.relative_length"),
            extent=config.size("attention.relative_extent"),
            limit=config.positive("attention.relative_clip"),
            query_limit=config.positive("attention.qk_clip"),
            growth=config.number("attention.log_scale_alpha"),
            period=config.size("attention.log_scale_floor"),
        )
        window, local_size = (
            config.size("attention.sliding_window"),
            config.count("attention.key_length_swa", config.head_size),
        )
        are_local = config.pattern("attention.sliding_window_pattern", 6)

        def mixer(is_local: bool, heads: int, kv_heads: int) -> AttentionSpec:
            if is_local:
                return _windowed(AttentionSpec(heads, kv_heads, local_size, NO_ROPE), relative, window)
            return AttentionSpec(heads, kv_heads, config.head_size, NO_ROPE, relative=relative)

        mixers = map(mixer, are_local, *map(config.sizes_by_layer, ("attention.head_count", "attention.head_count_kv")))
        caps = config.positive("activation.situ_beta"), config.positive("activation.situ_linear_beta")
        ffn = config.experts(caps=caps, **config.sigmoid_routing(renormalises=True))
        spec = config.spec(
            (LayerSpec(each, ffn) for each in mixers), logit_cap=config.positive("final_logit_softcapping")
        )
        loop = _Loop(*(config.count(f"loop.{key}") for key in ("start", "end", "count")))
        return _looped(
            spec,
            loop,
            config.size("loop.gate_rank"),
            config.count("attn_res.block_size"),
            config.count("shortconv.l_cache"),
        )

    def plain_hf_name(self, name: str) -> str:
        """The first block reads the embeddings as they are, so the queries of attention start with the second."""
        name = name.replace("model.llm.", "model.").replace(".mlp.gate.bias", ".mlp.gate.e_score_correction_bias")
        if match := re.fullmatch(r"model\.attn_res\.(attn|mlp)_queries\.(\d{1,9})", name):
            return f"layers.{int(match[2]) + (match[1] == 'attn')}.{match[1]}_queries"
        return name

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        tensors.convert(r"_conv\.weight$", lambda taps: taps.reshape(len(taps), -1))
        tensors.convert(r"_newest_first\.weight$", lambda taps: taps[::-1].T)
        tensors.rename("_newest_first.", "_conv.")
        tensors.convert(r"attn_rel_bias\.weight$", np.transpose)
        tensors.derive(["loop_queries.weight", "loop_kv_queries.weight"], partial(_queries_by_block, spec))
        for at, layer in spec.blocks.items():
            ffn = layer.ffn
            assert isinstance(ffn, MoeSpec)
            parts = {"ffn_gate_exps": 1, "ffn_up_exps": 1}
            tensors.split(at, "ffn_interleaved_exps", parts, turns=ffn.size, experts=ffn.count)
        self.arrange_gguf(spec, tensors)

    def arrange_gguf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        for name in "token_embd.weight", "output.weight":
            tensors.drop_padding(name, spec.vocab_size)
        tensors.convert(r"_res_query\.weight$", np.atleast_2d)
        if not _looped_blocks(spec):
            tensors.drop(r"\bloop_")
        super().arrange_gguf(spec, tensors)

    def after_embeddings(self, g: Graph, embedded: Buffer) -> Buffer:
        streams = Buffer(g.spec.stream_width)
        g.ops.append(ops.CopyColumns(g.norm("token_embd_norm", embedded), 0, streams, 0, embedded.width))
        return streams

    def mixer(self, g: Graph, stream: Buffer) -> None:
        own, block, segment_blocks = g.layer.mixer, _block(g), g.spec.streams.segment_blocks
        assert isinstance(own, AttentionSpec) and g.index is not None
        if g.index and block < g.spec.block_of(g.index - 1) + 1:
            _start_pass(g, stream)
        finished = -(-block // segment_blocks)
        queries = g.vector("attn_res_query.weight", 1 if own.window else 3, g.spec.hidden_size) if block else None
        inputs: list[Buffer] = []
        for at, reader in enumerate("qkv"):
            if at and own.window and not _has_messages(g):
                inputs.append(inputs[0])
                continue
            x = (
                g.columns("read", stream, 0, g.spec.hidden_size)
                if queries is None
                else _read(g, stream, finished, queries[at % len(queries)], reader)
            )
            inputs.append(
                g.norm("attn_norm" if own.window else f"attn_{reader}_inp_norm", x, g.buffer(f"for {reader}", x))
            )
        result, starts_segment = _attention(g, own, *inputs), block % segment_blocks == 0
        if starts_segment:
            _copy_stream(g, stream, 0, 1 + finished)
        _convolve(g, "attn_post_conv", result, result.width, stream, residual=not starts_segment)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        [query], finished = (
            g.vector("ffn_res_query.weight", 1, g.spec.hidden_size),
            _block(g) // g.spec.streams.segment_blocks + 1,
        )
        result = g.experts(g.norm("ffn_norm", _read(g, stream, finished, query, "ffn")))
        _convolve(g, "ffn_post_conv", result, result.width, stream, residual=True)

    def after_blocks(self, g: Graph, stream: Buffer) -> Buffer:
        [query], mean = (
            g.vector("output_res_query.weight", 1, g.spec.hidden_size),
            g.buffer("read", stream, g.spec.hidden_size),
        )
        g.ops.append(ops.AttendToParts(stream, range(_first_of_messages(g.spec)), query, _STREAM_EPS, mean))
        return super().after_blocks(g, mean)


def _windowed(attention: AttentionSpec, relative: RelativeSpec, window: int) -> AttentionSpec:
    return replace(attention, window=window, relative=replace(relative, extent=window, growth=0.0, period=1))


def _looped(spec: ModelSpec, loop: _Loop, rank: int, segment_blocks: int, taps: int) -> ModelSpec:
    """Turns a spec with a layer for each block into one with a layer for each pass."""
    blocks, (start, stop, passes) = range(len(spec.layers)), loop
    if not start < stop <= len(blocks) or start % segment_blocks or stop % segment_blocks:
        raise StartupError(
            f"blocks {start} to {stop - 1} of the loop must be whole segments of {segment_blocks} within {len(blocks)}"
        )
    widths = {at: 2 * (each.kv_heads * each.head_size + spec.hidden_size) for at, each in spec.attention.items()}
    order = [*blocks[:start], *[*blocks[start:stop]] * passes, *blocks[stop:]]
    layers = tuple(replace(spec.layers[at], block=at, history_width=widths[at]) for at in order)
    streams = StreamsSpec(
        1 + -(-len(blocks) // segment_blocks) + (stop - start) // segment_blocks, rank, segment_blocks
    )
    return replace(spec, layers=layers, streams=streams, history_tokens=max(1, taps - 1))


def _looped_blocks(spec: ModelSpec) -> Sequence[int]:
    order = [spec.block_of(at) for at in range(len(spec.layers))]
    return [block for block in spec.blocks if order.count(block) > 1]


def _queries_by_block(spec: ModelSpec, queries: NDArray, of_kv: NDArray) -> dict[str, NDArray]:
    """A checkpoint has all blocks' queries for q and the FFN in one tensor, and those for k and v in another."""
    if not (blocks := _looped_blocks(spec)):
        return {}
    if not queries.shape == of_kv.shape == (2 * len(blocks), spec.hidden_size):
        raise StartupError(
            f"the queries for messages have shape {queries.shape}, which does not fit {len(blocks)} looped blocks"
        )
    stacked = np.stack([queries[::2], of_kv[::2], of_kv[1::2], queries[1::2]], 1)
    return {f"blk.{block}.loop_msg_query.weight": own for block, own in zip(blocks, stacked, strict=True)}


def _block(g: Graph) -> int:
    assert g.layer.block is not None
    return g.layer.block


def _has_messages(g: Graph) -> bool:
    return any(layer.block == g.layer.block for layer in g.spec.layers[: g.index])


def _first_of_messages(spec: ModelSpec) -> int:
    return 1 + -(-len(spec.blocks) // spec.streams.segment_blocks)


def _copy_stream(g: Graph, stream: Buffer, source: int, target: int) -> None:
    width = g.spec.hidden_size
    g.ops.append(ops.CopyColumns(stream, source * width, stream, target * width, width))


def _start_pass(g: Graph, stream: Buffer) -> None:
    """Keeps the streams that the last pass has made for its messages, and goes back to the stream before the loop."""
    before, targets = (
        1 + _block(g) // g.spec.streams.segment_blocks,
        range(_first_of_messages(g.spec), g.spec.streams.count),
    )
    for source, target in zip([*range(before + 1, before + len(targets)), 0], targets, strict=True):
        _copy_stream(g, stream, source, target)
    _copy_stream(g, stream, before, 0)


def _read(g: Graph, stream: Buffer, finished: int, query: Vector, reader: str) -> Buffer:
    """Returns the mean of the current stream and the finished ones, gated with the reader's message if it has one."""
    width, streams, out = g.spec.hidden_size, g.spec.streams, g.buffer("read", stream, g.spec.hidden_size)
    if not _has_messages(g):
        g.ops.append(ops.AttendToParts(stream, range(1 + finished), query, _STREAM_EPS, out))
        return out
    both, of_message = (
        g.buffer("with message", stream, 2 * width),
        g.vector("loop_msg_query.weight", 4, width)[_READERS.index(reader)],
    )
    g.ops += (
        ops.AttendToParts(stream, range(1 + finished), query, _STREAM_EPS, both),
        ops.AttendToParts(
            stream, range(_first_of_messages(g.spec), streams.count), of_message, _STREAM_EPS, both, width
        ),
        ops.RmsNorm(both, np.ones(width, np.float32), g.spec.norm_eps, normed := g.buffer("norm", both)),
    )
    low = g.linear({f"loop_{reader}_ctrl_down": streams.rank}, normed)
    g.ops.append(
        ops.TanhGates(both, g.linear({f"loop_{reader}_ctrl_{part}": width for part in ("forget", "gain")}, low), out)
    )
    return out


def _convolve(g: Graph, name: str, x: Buffer, width: int, out: Buffer, heads: int = 0, **fields: int) -> None:
    """Adds the input to its own convolution, and scales the sum down by the root of its number of terms."""
    taps = g.spec.history_tokens + 1
    weights = g.vector(f"{name}.weight", width, taps).T + np.eye(taps, dtype=np.float32)[:, -1:]
    g.convolve(x, weights, out, heads=heads, gain=(taps * (2 if heads else 1) + 1) ** -0.5, **fields)


def _attention(g: Graph, own: AttentionSpec, x: Buffer, for_keys: Buffer, for_values: Buffer) -> Buffer:
    """Without a window, each token's input also adds to the weights of the keys' and values' convolutions."""
    relative, size, queries, keys = own.relative, own.head_size, own.heads * own.head_size, own.kv_heads * own.head_size
    assert relative
    both = g.linear({"attn_q": queries, "attn_rel": own.heads * relative.size}, x)
    qkv, vectors = g.buffer("qkv", x, queries + 2 * keys), g.buffer("relative", x, own.heads * relative.size)
    for name, first, length, limit, out in (
        ("q", 0, size, relative.query_limit, qkv),
        ("rel", queries, relative.size, relative.limit, vectors),
    ):
        weight = g.vector(f"attn_{name}_clip.weight", own.heads, length).ravel()
        g.ops.append(ops.ClipLength(both, first, weight, length, limit, out, 0, relative.growth, relative.period))
    heads = 0 if own.window else own.kv_heads
    for name, source, to in ("attn_k", for_keys, queries), ("attn_v", for_values, queries + keys):
        further = {f"{name}_conv_proj": heads * (g.spec.history_tokens + 1)} if heads else {}
        _convolve(g, f"{name}_conv", g.linear({name: keys} | further, source), keys, qkv, heads, to=to)
    g.ops.append(ops.ClipLength(qkv, queries, np.ones(keys, np.float32), size, relative.query_limit, qkv, queries))
    sinks, distances = (
        g.linear({"attn_sink_proj": own.heads}, x),
        g.vector("attn_rel_bias.weight", relative.extent, relative.size),
    )
    results = g.attend(qkv, norms_values=True, row_sinks=sinks, relative=vectors, distances=distances)
    return g.project("attn_output", g.sigmoid_gate(results, g.linear({"attn_gate": queries}, x)))
