"""Qwen2 and Qwen2.5, whose queries, keys and values have biases."""

from warmslot.kernels.ops import Buffer
from warmslot.models.family import Family
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import LayerSpec, ModelSpec, attention_layers


class Qwen2(Family):
    architecture = "qwen2"
    hf_defaults = {"qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096}}

    def from_hf(self, config: HfConfig) -> ModelSpec:
        return config.spec(attention_layers(config.attention(), config.mlp(), switched_windows(config)))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        """Ignores the window, because the configurations carry one that is switched off, and GGUF lacks the switch."""
        return config.spec([LayerSpec(config.attention(), config.mlp())] * config.layer_count)

    def mixer(self, g: Graph, stream: Buffer) -> None:
        g.project("attn_output", g.attention(g.norm("attn_norm", stream), needs_bias=True), add_to=stream)


def switched_windows(config: HfConfig, first: int | None = None) -> list[int]:
    """Gives the layers from `first` on a window if the configuration switches it on."""
    window = config.index("sliding_window", 0) if config.flag("use_sliding_window") else 0
    if first is None:
        first = config.index("max_window_layers", 28) if window else 0
    return config.windows(window, [layer >= first for layer in range(config.layer_count)])
