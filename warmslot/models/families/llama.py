"""Llama, Mistral up to Mistral Small 3, and Mixtral, which GGUF counts as one architecture."""

from typing import TYPE_CHECKING

from warmslot.models.family import Family
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import ModelSpec, attention_layers

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_MIXTRAL = {"default_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2}
_MSCALE_KEY = "scaling.yarn_log_multiplier"  # config.json's mscale_all_dim, for an mscale of 1


class Llama(Family):
    architecture = "llama"
    hf_defaults = {
        "llama": {"max_position_embeddings": 2048},
        "mistral": _MISTRAL | {"sliding_window": 4096},
        "mixtral": _MISTRAL | _MIXTRAL,
    }
    hf_wrappers = {"idefics3": "llama", "smolvlm": "llama", "mistral3": "mistral"}
    hf_names = {
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.w2": "ffn_down_exps",
        "block_sparse_moe.experts.w3": "ffn_up_exps",
    }
    hf_skipped = ("vision_tower", "multi_modal_projector")

    def from_hf(self, config: HfConfig) -> ModelSpec:
        windows = [0] * config.layer_count
        if config.model_type != "llama":
            windows = config.windows(config.index("sliding_window", 0), [True] * config.layer_count)
        config.require_activation()
        ffn = config.experts("intermediate_size") if config.model_type == "mixtral" else config.mlp()
        return config.spec(attention_layers(config.attention(), ffn, windows))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        windows = [config.index("attention.sliding_window", 0)] * config.layer_count
        mscales = {"mscale": 1, "mscale_all_dim": config.number(f"rope.{_MSCALE_KEY}", 0)}
        attention = config.attention(config.rope(mscales, own_keys=[_MSCALE_KEY]))
        ffn = config.experts("feed_forward_length") if config.index("expert_count", 0) > 1 else config.mlp()
        return config.spec(attention_layers(attention, ffn, windows))

    def arrange_gguf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        tensors.stack_experts()
        super().arrange_gguf(spec, tensors)
        for at, attention in spec.attention.items():
            tensors.mark_interleaved(f"blk.{at}.attn_q.", attention.heads)
            tensors.mark_interleaved(f"blk.{at}.attn_k.", attention.kv_heads)
