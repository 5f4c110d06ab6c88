"""Granite 3 and 4 without Mamba layers: Llama's blocks, dense or with experts, and four constant multipliers."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.families.llama import Llama
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import NO_ROPE, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_DEFAULTS = {"max_position_embeddings": 2048}
_MOE_DEFAULTS = _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


class Granite(Llama):
    architecture = "granite"
    hf_defaults = {"granite": _DEFAULTS}
    hf_wrappers = {}
    hf_names = {
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
        # transformers 5 has other names for the first three.
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
    }

    def from_hf(self, config: HfConfig) -> ModelSpec:
        return _with_multipliers(
            config.spec([self.hf_layer(config)] * config.layer_count),
            embedding=config.positive("embedding_multiplier", 1),
            residual=config.positive("residual_multiplier", 1),
            attention=config.positive("attention_multiplier", 1),
            logit_divisor=config.positive("logits_scaling", 1),
        )

    def hf_layer(self, config: HfConfig) -> LayerSpec:
        return LayerSpec(config.attention(), config.mlp())

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        """Each of Granite's architectures may have experts. In all of them, rope.scaling.finetuned switches RoPE."""
        kv_heads = _kv_heads(config)
        rope = config.rope() if config.flag("rope.scaling.finetuned", True) else NO_ROPE
        ffn: MlpSpec | MoeSpec
        if count := config.index("expert_count", 0):
            shared_size = config.index("expert_shared_feed_forward_length", 0)
            ffn = MoeSpec(count, config.count("expert_used_count"), config.size("feed_forward_length"), shared_size)
        else:
            ffn = config.mlp()
        layer = LayerSpec(AttentionSpec(config.heads, kv_heads, config.head_size, rope), ffn)
        return _with_multipliers(
            config.spec([layer] * config.layer_count),
            embedding=config.positive("embedding_scale", 1),
            residual=config.positive("residual_scale", 1),
            attention=config.positive("attention.scale", config.head_size**-0.5),
            logit_divisor=config.positive("logit_scale"),
        )

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """A dense Granite 4 stores its MLP as a shared expert."""
        for at, layer in enumerate(spec.layers):
            if ffn := layer.ffn:
                size = ffn.shared_size if isinstance(ffn, MoeSpec) else ffn.size
                tensors.split(at, "ffn_gate_up_shexp", {"ffn_gate_shexp": size, "ffn_up_shexp": size})
        if not spec.experts:
            tensors.rename("_shexp.", ".")
        super().arrange_hf(spec, tensors)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        x, own = g.norm("ffn_norm", stream), g.layer.ffn
        if not isinstance(own, MoeSpec):
            g.mlp(x, add_to=stream)
            return
        g.experts(x, add_to=stream)
        if own.shared_size:
            g.mlp(x, add_to=stream, suffix="_shexp")


class GraniteMoe(Granite):
    architecture = "granitemoe"
    hf_defaults = dict.fromkeys(("granitemoe", "granitemoeshared"), _MOE_DEFAULTS)

    def hf_layer(self, config: HfConfig) -> LayerSpec:
        config.require_activation()
        shared_size = config.index("shared_intermediate_size", 0) if config.model_type == "granitemoeshared" else 0
        return LayerSpec(config.attention(), config.experts("intermediate_size", shared_size=shared_size))


class GraniteHybrid(Granite):
    architecture = "granitehybrid"
    hf_defaults = {"granitemoehybrid": _MOE_DEFAULTS | {"shared_intermediate_size": 1024}}

    def hf_layer(self, config: HfConfig) -> LayerSpec:
        types = config.items("layer_types", str, config.items("layers_block_type", str, ["mamba"]))
        _refuse_mamba([kind not in ("attention", "full_attention") for kind in types])
        config.require_activation()
        attention = config.attention(None if config.text("position_embedding_type", "") == "rope" else NO_ROPE)
        shared_size = config.size("shared_intermediate_size")
        if not config.index("num_local_experts"):
            return LayerSpec(attention, MlpSpec(shared_size))
        return LayerSpec(attention, config.experts("intermediate_size", shared_size=shared_size))


def _kv_heads(config: GgufConfig) -> int:
    """A Granite 4 file has a number for each layer, which is 0 in a Mamba layer."""
    key = "attention.head_count_kv"
    if not isinstance(config.values.get(key), list):
        return config.count(key, config.heads)
    _refuse_mamba([count == 0 for count in config.items(key, int)])
    if len(counts := set(config.items(key, int))) != 1 or min(counts) < 0:
        raise StartupError(f"{config.origin}: {key} must be the same positive number in every layer")
    return counts.pop()


def _refuse_mamba(are_mamba: list[bool]) -> None:
    if any(are_mamba):
        raise StartupError(
            f"layer {are_mamba.index(True)} is a Mamba layer, and only Granite models whose layers are all attention "
            "are supported"
        )


def _with_multipliers(
    spec: ModelSpec, *, embedding: float, residual: float, attention: float, logit_divisor: float
) -> ModelSpec:
    """The model multiplies all that it adds to the residual stream by `residual`. We divide the stream by it instead.

    Only RMS norms read the stream, and their results stay the same if their epsilon is divided by its square. So the
    projections add straight to the stream, as in any other model.
    """
    return replace(
        spec.with_attention(query_scale=attention * math.sqrt(spec.attention[0].head_size)),
        embedding_scale=embedding / residual,
        norm_eps=spec.norm_eps / residual**2,
        logit_scale=1 / logit_divisor,
    )
