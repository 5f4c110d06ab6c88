"""Ministral 3, Devstral 2 and their kin: Llama's blocks, with an attention temperature that grows with position."""

from warmslot.kernels.ops import UNSCALED, QueryScale
from warmslot.models.families.llama import Llama
from warmslot.models.loaders.fields import Fields
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import ModelSpec, attention_layers

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "rope_theta": 1e6}


class Mistral3(Llama):
    architecture = "mistral3"
    hf_defaults = {
        "ministral3": {
            "max_position_embeddings": 262144,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
        }
    }

    def from_hf(self, config: HfConfig) -> ModelSpec:
        settings = Fields(config.rope_settings(default=_YARN), f"{config.origin}, RoPE settings")
        period = settings.size("original_max_position_embeddings", config.size("max_position_embeddings"))
        temperature = _temperature(settings.number("llama_4_scaling_beta", 0), period)
        attention = config.attention(config.rope(settings.values), temperature=temperature)
        windows = [config.index("sliding_window", 0)] * config.layer_count
        return config.spec(attention_layers(attention, config.mlp(), windows))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        period = config.size("rope.scaling.original_context_length", config.size("context_length"))
        temperature = _temperature(config.number("attention.temperature_scale", 0), period)
        return super().from_gguf(config).with_attention(temperature=temperature)


def _temperature(growth: float, period: int) -> QueryScale:
    """It rises each time that the position passes another length of the context before YaRN."""
    return QueryScale(growth=growth, period=period) if growth else UNSCALED
