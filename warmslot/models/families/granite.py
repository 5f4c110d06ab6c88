"""Granite 3 and 4: Llama's blocks, dense or with experts, and four constant multipliers. 4-H adds Mamba-2."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.families.mamba2 import WithMamba, gguf_mamba, hf_mamba, mamba_names
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import NO_ROPE, AttentionSpec, LayerSpec, LinearAttentionSpec, MlpSpec, ModelSpec, MoeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_ATTENTION_TYPES = "attention", "full_attention"
_DEFAULTS = {"max_position_embeddings": 2048}
_MOE_DEFAULTS = _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


class Granite(WithMamba):
    architecture = "granite"
    hf_defaults = {"granite": _DEFAULTS}
    hf_wrappers = {}
    hf_names = mamba_names("mamba") | {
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
            config.spec(self.hf_layers(config)),
            embedding=config.positive("embedding_multiplier", 1),
            residual=config.positive("residual_multiplier", 1),
            attention=config.positive("attention_multiplier", 1),
            logit_divisor=config.positive("logits_scaling", 1),
        )

    def hf_layers(self, config: HfConfig) -> list[LayerSpec]:
        return [LayerSpec(config.attention(), config.mlp())] * config.layer_count

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        """Each of Granite's architectures may have experts. In all of them, rope.scaling.finetuned switches RoPE."""
        kv_heads = config.numbers_by_layer("attention.head_count_kv", config.heads)  # 0 in a Mamba layer
        mamba = None if all(kv_heads) else gguf_mamba(config, config.positive("attention.layer_norm_rms_epsilon"))
        rope = config.rope() if config.flag("rope.scaling.finetuned", True) else NO_ROPE
        ffn: MlpSpec | MoeSpec
        if count := config.index("expert_count", 0):
            shared_size = config.index("expert_shared_feed_forward_length", 0)
            ffn = MoeSpec(count, config.count("expert_used_count"), config.size("feed_forward_length"), shared_size)
        else:
            ffn = config.mlp()
        mixers = (AttentionSpec(config.heads, count, config.head_size, rope) if count else mamba for count in kv_heads)
        return _with_multipliers(
            config.spec(LayerSpec(mixer, ffn) for mixer in mixers),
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
        g.experts(x, stream, before=partial(g.mlp, x, stream, suffix="_shexp") if own.shared_size else None)


class GraniteMoe(Granite):
    architecture = "granitemoe"
    hf_defaults = dict.fromkeys(("granitemoe", "granitemoeshared"), _MOE_DEFAULTS)

    def hf_layers(self, config: HfConfig) -> list[LayerSpec]:
        config.require_activation()
        shared_size = config.index("shared_intermediate_size", 0) if config.model_type == "granitemoeshared" else 0
        return [
            LayerSpec(config.attention(), config.experts("intermediate_size", shared_size=shared_size))
        ] * config.layer_count


class GraniteHybrid(Granite):
    architecture = "granitehybrid"
    hf_defaults = {"granitemoehybrid": _MOE_DEFAULTS | {"shared_intermediate_size": 1024}}

    def hf_layers(self, config: HfConfig) -> list[LayerSpec]:
        types = config.items("layer_types", str, config.items("layers_block_type", str, ["mamba"] * config.layer_count))
        if len(types) != config.layer_count or not set(types) <= {*_ATTENTION_TYPES, "mamba", "linear_attention"}:
            raise StartupError(
                f"{config.origin}: layer_types must say mamba or attention for each of {config.layer_count} layers"
            )
        config.require_activation()
        attention = config.attention(None if config.text("position_embedding_type", "") == "rope" else NO_ROPE)
        size = config.size("shared_intermediate_size")
        ffn = (
            config.experts("intermediate_size", shared_size=size)
            if config.index("num_local_experts")
            else MlpSpec(size)
        )
        return [LayerSpec(attention if kind in _ATTENTION_TYPES else _mamba(config), ffn) for kind in types]


def _mamba(config: HfConfig) -> LinearAttentionSpec:
    groups, state_size, heads = (
        config.count("mamba_n_groups", 1),
        config.count("mamba_d_state", 256),
        config.count("mamba_n_heads", 128),
    )
    head_size, taps = config.count("mamba_expand", 2) * config.hidden_size // heads, config.count("mamba_d_conv", 4)
    return hf_mamba(config, groups, state_size, heads, head_size, taps, config.positive("rms_norm_eps", 1e-6))


def _with_multipliers(
    spec: ModelSpec, *, embedding: float, residual: float, attention: float, logit_divisor: float
) -> ModelSpec:
    """The model multiplies all that it adds to the residual stream by `residual`. We divide the stream by it instead.

    Only RMS norms read the stream, and their results stay the same if their epsilon is divided by its square. So the
    projections add straight to the stream, as in any other model.
    """
    return replace(
        spec.with_attention(
            query_scale=attention * math.sqrt(max((each.head_size for each in spec.attention.values()), default=0))
        ),
        embedding_scale=embedding / residual,
        norm_eps=spec.norm_eps / residual**2,
        logit_scale=1 / logit_divisor,
    )
