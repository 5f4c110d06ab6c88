"""Gemma 3's text model: a norm on both sides of each half of a block, and a sliding window in five layers of six.

EmbeddingGemma is the same model with attention in both directions.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.family import Family
from warmslot.models.graph import Graph
from warmslot.models.loaders.fields import Fields, all_but_every
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.rope import build_rope
from warmslot.models.spec import EncoderSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_LOCAL_BASE, _GLOBAL_BASE = 1e4, 1e6  # RoPE's bases in layers with and without a window
_PERIOD = 6  # every sixth layer has no window
_LAYERS_OF_27B = 62


class Gemma3(Family):
    architecture = "gemma3"
    hf_defaults = {
        "gemma3_text": {
            "num_hidden_layers": 26,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
        }
    }
    hf_wrappers = {"gemma3": "gemma3_text"}
    hf_names = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    hf_skipped = ("vision_tower", "multi_modal_projector")

    def from_hf(self, config: HfConfig) -> ModelSpec:
        config.require_activation("hidden_activation", ("gelu_pytorch_tanh",))
        if config.values.get("attn_logit_softcapping"):
            raise StartupError("models with attn_logit_softcapping are not supported")
        are_local = config.layers_of_type("sliding_attention") or all_but_every(
            config.count("sliding_window_pattern", _PERIOD), config.layer_count
        )
        # transformers 5 has settings for each type of layer. In version 4, rope_scaling is for the global ones.
        by_type = Fields(config.section("rope_parameters"), config.origin)
        local = {"rope_theta": config.values.get("rope_local_base_freq", _LOCAL_BASE)}
        full = {"rope_theta": config.values.get("rope_theta", _GLOBAL_BASE)}
        return _spec(
            config,
            windows=[config.index("sliding_window", 0) * is_local for is_local in are_local],
            local_rope=config.rope(local | by_type.section("sliding_attention"), of_windows=True),
            global_rope=config.rope(full | by_type.section("full_attention") | config.section("rope_scaling")),
            query_scalar=config.positive("query_pre_attn_scalar"),
            ffn_size=config.size("intermediate_size"),
            is_encoder=config.flag("use_bidirectional_attention"),
        )

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        """GGUF has no key for query_pre_attn_scalar. As in llama.cpp, it is the head size except in the 27B model."""
        window = config.index("attention.sliding_window", 0)
        local = Fields({"rope_theta": config.values.get("rope.freq_base_swa", _LOCAL_BASE)}, config.origin)
        is_27b, flags = config.layer_count == _LAYERS_OF_27B, config.overrides.for_windows()
        return _spec(
            config,
            windows=[window * is_local for is_local in config.pattern("attention.sliding_window_pattern", _PERIOD)],
            local_rope=build_rope(local, config.head_size, config.size("context_length"), overrides=flags)[0],
            global_rope=config.rope(own_keys=["freq_base_swa"]),
            query_scalar=max(1, config.hidden_size // config.heads if is_27b else config.head_size),
            ffn_size=config.size("feed_forward_length"),
            is_encoder=isinstance(self, GemmaEmbedding),
        )

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """A checkpoint's norms multiply by 1 + weight. In a GGUF file, the converter has added the 1 already."""
        tensors.convert(r"norm\.weight$", lambda weight: weight + 1)
        super().arrange_hf(spec, tensors)

    def mixer(self, g: Graph, stream: Buffer) -> None:
        heads = g.attention(g.norm("attn_norm", stream), head_norms=True)
        g.add(g.norm("post_attention_norm", g.project("attn_output", heads)), to=stream)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        g.add(g.norm("post_ffw_norm", g.mlp(g.norm("ffn_norm", stream), activation="gelu_tanh")), to=stream)


class GemmaEmbedding(Gemma3):
    """EmbeddingGemma has an architecture of its own only in GGUF."""

    architecture = "gemma-embedding"
    hf_defaults, hf_wrappers = {}, {}


def _spec(
    config: HfConfig | GgufConfig,
    *,
    windows: list[int],
    local_rope: RopeSpec,
    global_rope: RopeSpec,
    query_scalar: float,
    ffn_size: int,
    is_encoder: bool,
) -> ModelSpec:
    """Attention scores are divided by the root of `query_scalar`, and not by that of the head size."""
    if is_encoder:  # the files give the window's whole width, of which one half lies on each side of a token
        windows = [size and size // 2 + 1 for size in windows]
    full = config.attention(global_rope, query_scale=math.sqrt(config.head_size / query_scalar))
    local = replace(full, rope=local_rope, keeps_window_only=not is_encoder)
    mixers = (replace(local, window=size) if size else full for size in windows)
    return config.spec(
        [LayerSpec(mixer, MlpSpec(ffn_size)) for mixer in mixers],
        embedding_scale=math.sqrt(config.hidden_size),
        logit_cap=config.number("final_logit_softcapping", 0),
        encoder=EncoderSpec() if is_encoder else None,
    )
