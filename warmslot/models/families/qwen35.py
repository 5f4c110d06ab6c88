"""Qwen3.5 and its successors, dense or with experts: gated delta-net layers between layers of gated attention."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.ops import Buffer
from warmslot.models.family import Family
from warmslot.models.graph import Graph
from warmslot.models.loaders.fields import all_but_every
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import LayerSpec, LinearAttentionSpec, MlpSpec, ModelSpec, MoeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}


class Qwen35(Family):
    architecture = "qwen35"
    hf_defaults = {"qwen3_5_text": _DEFAULTS}
    hf_wrappers = {"qwen3_5": "qwen3_5_text"}
    hf_names = {
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt": "ssm_dt",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "fc": "blk.0.nextn.eh_proj",  # this module and the next two belong to the MTP head
        "pre_fc_norm_embedding": "blk.0.nextn.enorm",
        "pre_fc_norm_hidden": "blk.0.nextn.hnorm",
    }
    has_mtp_head = True
    rope_sections: ClassVar[tuple[int, ...]] = (11, 11, 10)
    attention_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    is_tiled_in_gguf = True

    def from_hf(self, config: HfConfig) -> ModelSpec:
        delta_net = LinearAttentionSpec(
            key_heads=config.count("linear_num_key_heads", 16),
            key_size=config.count("linear_key_head_dim", 128),
            value_heads=config.count("linear_num_value_heads", 32),
            value_size=config.count("linear_value_head_dim", 128),
            taps=config.count("linear_conv_kernel_dim", 4),
        )
        are_recurrent = config.layers_of_type("linear_attention", self.attention_types) or all_but_every(
            config.count("full_attention_interval", 4), config.layer_count
        )
        rope = config.rope(sections=self.rope_sections, allows_partial=True)
        attention, ffn = config.attention(rope), self.hf_ffn(config)
        return config.spec(LayerSpec(delta_net if is_recurrent else attention, ffn) for is_recurrent in are_recurrent)

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        delta_net = LinearAttentionSpec(
            key_heads=config.count("ssm.group_count"),
            key_size=config.count("ssm.state_size"),
            value_heads=(heads := config.count("ssm.time_step_rank")),
            value_size=config.size("ssm.inner_size") // heads,
            taps=config.count("ssm.conv_kernel"),
            is_tiled=self.is_tiled_in_gguf,
        )
        are_recurrent = config.pattern("attention.recurrent_layers", config.count("full_attention_interval", 4))
        rope = config.rope(sections=self.rope_sections, allows_partial=True)
        attention, ffn = config.attention(rope), self.gguf_ffn(config)
        return config.spec(LayerSpec(delta_net if is_recurrent else attention, ffn) for is_recurrent in are_recurrent)

    def hf_ffn(self, config: HfConfig) -> MlpSpec | MoeSpec:
        return config.mlp()

    def gguf_ffn(self, config: GgufConfig) -> MlpSpec | MoeSpec:
        return config.mlp()

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        tensors.rename(".ssm_a.weight", ".ssm_a")
        tensors.convert(r"\.ssm_a$", lambda log_rate: -np.exp(log_rate))
        tensors.convert(r"(?<!ssm_)norm\.weight$", lambda weight: weight + 1)
        tensors.convert(r"ssm_conv1d\.weight$", lambda taps: taps[:, 0] if taps.shape[1:-1] == (1,) else taps)
        super().arrange_hf(spec, tensors)

    def arrange_gguf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        tensors.rename(".post_attention_norm.", ".ffn_norm.")
        tensors.as_one_row("ffn_gate_inp_shexp.weight")  # older files have a vector
        super().arrange_gguf(spec, tensors)

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """The query projection has the rows of each head's gate after those of the head."""
        for at, layer in enumerate(spec.layers):
            if isinstance(mixer := layer.mixer, LinearAttentionSpec):
                channels, heads = mixer.shape().channels, mixer.value_heads
                tensors.split(at, "attn_qkv_gate", {"attn_qkv": channels, "attn_gate": heads * mixer.value_size})
                tensors.split(at, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
            elif mixer:
                size, keys = mixer.head_size, mixer.kv_heads * mixer.head_size
                tensors.split(at, "attn_qkv", {"attn_q": 2 * mixer.heads * size, "attn_k": keys, "attn_v": keys})
                tensors.split(at, "attn_q", {"attn_q": size, "attn_gate": size}, turns=mixer.heads)
        super().split_fused(spec, tensors)

    def mixer(self, g: Graph, stream: Buffer) -> None:
        self.mix(g, g.norm("attn_norm", stream), stream)

    def mix(self, g: Graph, x: Buffer, add_to: Buffer | None = None) -> Buffer:
        if g.layer.kv == "recurrent":
            return g.project("ssm_out", g.linear_attention(x), add_to)
        heads = g.attention(x, head_norms=True)
        return g.project("attn_output", g.sigmoid_gate(heads, g.linear({"attn_gate": heads.width}, x)), add_to)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        self.feed_forward(g, g.norm("ffn_norm", stream), stream)

    def feed_forward(self, g: Graph, x: Buffer, add_to: Buffer | None = None) -> Buffer:
        if not isinstance(g.layer.ffn, MoeSpec):
            return g.mlp(x, add_to)
        if not g.layer.ffn.shared_size:
            return g.experts(x, add_to)

        def shared() -> None:
            result, gate = g.mlp(x, suffix="_shexp"), g.linear({"ffn_gate_inp_shexp": 1}, x)
            g.ops.append(ops.SigmoidGate(result, gate, out, residual=add_to is not None))

        return g.experts(x, out := add_to or g.buffer("experts", x), before=shared)


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"
    hf_defaults = {"qwen3_5_moe_text": _DEFAULTS}
    hf_wrappers = {"qwen3_5_moe": "qwen3_5_moe_text"}

    def hf_ffn(self, config: HfConfig) -> MoeSpec:
        config.require_activation()
        return config.experts(shared_size=config.index("shared_expert_intermediate_size", 512))

    def gguf_ffn(self, config: GgufConfig) -> MoeSpec:
        return config.experts(shared_size=config.index("expert_shared_feed_forward_length", 0))
