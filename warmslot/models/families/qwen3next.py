"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's blocks with experts, but with plain RoPE and with fused projections."""

from dataclasses import replace
from typing import TYPE_CHECKING

from warmslot.models.families.qwen3 import refuse_dense_layers
from warmslot.models.families.qwen35 import Qwen35Moe
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import LinearAttentionSpec, ModelSpec, MoeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable


class Qwen3Next(Qwen35Moe):
    architecture = "qwen3next"
    hf_defaults = {"qwen3_next": Qwen35Moe.hf_defaults["qwen3_5_moe_text"]}
    hf_wrappers = {}
    hf_names = {**Qwen35Moe.hf_names, "linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}
    rope_sections = ()
    is_tiled_in_gguf = False

    def hf_ffn(self, config: HfConfig) -> MoeSpec:
        refuse_dense_layers(config)
        return replace(super().hf_ffn(config), renormalises=config.flag("norm_topk_prob", True))

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """The fused projections have all the rows of one key head together. Newer GGUF files have ssm_in split."""
        for at, layer in enumerate(spec.layers):
            if isinstance(mixer := layer.mixer, LinearAttentionSpec):
                group = mixer.value_heads // mixer.key_heads
                keys, values = mixer.key_size, group * mixer.value_size
                parts = {"ssm_q": keys, "ssm_k": keys, "ssm_v": values, "attn_gate": values}
                tensors.split(at, "ssm_in", parts, turns=mixer.key_heads)
                tensors.join(at, ("ssm_q", "ssm_k", "ssm_v"), "attn_qkv")
                tensors.split(at, "ssm_ba", {"ssm_beta": group, "ssm_alpha": group}, turns=mixer.key_heads)
        super().split_fused(spec, tensors)
