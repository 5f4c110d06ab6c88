"""Llama and Mistral, which GGUF counts as one architecture."""

from typing import TYPE_CHECKING

from warmslot.models.family import Family
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import ModelSpec, attention_layers

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable


class Llama(Family):
    architecture = "llama"
    hf_defaults = {
        "llama": {"max_position_embeddings": 2048},
        "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    }
    hf_wrappers = {"idefics3": "llama", "smolvlm": "llama"}

    def from_hf(self, config: HfConfig) -> ModelSpec:
        windows = [0] * config.layer_count
        if config.model_type == "mistral":
            windows = config.windows(config.index("sliding_window", 0), [True] * config.layer_count)
        return config.spec(attention_layers(config.attention(), config.mlp(), windows))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        windows = [config.index("attention.sliding_window", 0)] * config.layer_count
        return config.spec(attention_layers(config.attention(), config.mlp(), windows))

    def arrange_gguf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        super().arrange_gguf(spec, tensors)
        tensors.mark_interleaved(".attn_q.", spec.attention[0].heads)
        tensors.mark_interleaved(".attn_k.", spec.attention[0].kv_heads)
