"""Phi-3, Phi-3.5 and Phi-4: a plain decoder with fused projections, which may have LongRoPE on a part of each head."""

from typing import TYPE_CHECKING

from warmslot.models.family import Family
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import LayerSpec, ModelSpec, RopeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


class Phi3(Family):
    architecture = "phi3"
    hf_defaults = {"phi3": {"max_position_embeddings": 4096, _ORIGINAL_CONTEXT: 4096, "rms_norm_eps": 1e-5}}
    hf_names = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}

    def from_hf(self, config: HfConfig) -> ModelSpec:
        settings = config.rope_settings() | {_ORIGINAL_CONTEXT: config.size(_ORIGINAL_CONTEXT)}
        if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):  # the first files' names for LongRoPE
            settings["rope_type"] = "longrope"
        return _spec(config, config.rope(settings, allows_partial=True), config.index("sliding_window", 0))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        """Applies the file's window, as transformers does. llama.cpp ignores it."""
        return _spec(config, config.rope(allows_partial=True), config.index("attention.sliding_window", 0))

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """Also splits the up projection, which starts with the rows of the gate in both file formats."""
        for at, layer in enumerate(spec.layers):
            if layer.ffn:
                tensors.split(at, "ffn_up", {"ffn_gate": layer.ffn.size, "ffn_up": layer.ffn.size})
        super().split_fused(spec, tensors)


def _spec(config: HfConfig | GgufConfig, rope: RopeSpec, window: int) -> ModelSpec:
    return config.spec([LayerSpec(config.attention(rope, window=window), config.mlp())] * config.layer_count)
