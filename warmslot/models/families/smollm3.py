"""SmolLM3: Llama's blocks, of which every fourth has no RoPE."""

from dataclasses import replace

from warmslot.errors import StartupError
from warmslot.models.families.llama import Llama
from warmslot.models.loaders.fields import all_but_every
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import NO_ROPE, LayerSpec, ModelSpec

_PERIOD = 4  # of the layers without RoPE, in a file that does not list them
_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "tie_word_embeddings": True}


class SmolLm3(Llama):
    architecture = "smollm3"
    hf_defaults = {"smollm3": _DEFAULTS | {"default_theta": 2e6}}
    hf_wrappers = {}

    def from_hf(self, config: HfConfig) -> ModelSpec:
        """Despite its name, no_rope_layers has a 1 for each layer with RoPE. A window goes to the others by default."""
        count = config.layer_count
        have_rope = [bool(flag) for flag in config.items("no_rope_layers", int)[:count]]
        have_rope = have_rope or all_but_every(config.count("no_rope_layer_interval", _PERIOD), count)
        if len(have_rope) < count:
            raise StartupError(f"{config.origin} has {len(have_rope)} no_rope_layers for {count} layers")
        window = config.index("sliding_window", 0) if config.flag("use_sliding_window") else 0
        windows = config.windows(window, [not has_rope for has_rope in have_rope])
        return _spec(config, have_rope, windows)

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        return _spec(config, config.pattern("attention.rope_pattern", _PERIOD), [0] * config.layer_count)


def _spec(config: HfConfig | GgufConfig, have_rope: list[bool], windows: list[int]) -> ModelSpec:
    attention = config.attention()
    mixers = (
        replace(attention, rope=attention.rope if has_rope else NO_ROPE, window=window)
        for has_rope, window in zip(have_rope, windows, strict=True)
    )
    return config.spec([LayerSpec(mixer, config.mlp()) for mixer in mixers])
