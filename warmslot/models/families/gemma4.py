"""Gemma 4's text model: Gemma 3's blocks, with a norm on the values and wider heads in the layers without a window.

The small models have per-layer embeddings, and their last layers share KV. The large ones take some values from the
keys' projection, and may have experts beside each MLP.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.families.gemma3 import Gemma3
from warmslot.models.family import Family
from warmslot.models.graph import Graph
from warmslot.models.loaders.fields import Fields, all_but_every
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.rope import build_rope
from warmslot.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, RopeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_PERIOD = 6  # unless a file lists the layers' types, every sixth has no window
_LOCAL_BASE = 1e4
_UNROTATED = 1e-20  # GGUF divides the frequencies of the channels that RoPE leaves alone by 1e30
_DEFAULTS = {
    "num_hidden_layers": 30,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "vocab_size": 262144,
    "tie_word_embeddings": True,
}
_ROPES = {
    "sliding_attention": {"rope_theta": _LOCAL_BASE},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(Family):
    architecture = "gemma4"
    hf_defaults = {
        "gemma4_text": _DEFAULTS
        | {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
        "gemma4_unified_text": _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    }
    hf_wrappers = {"gemma4": "gemma4_text", "gemma4_unified": "gemma4_unified_text"}
    hf_names = {
        **Gemma3.hf_names,
        "layer_scalar": "layer_output_scale",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp_norm",
        "router.per_expert_scale": "ffn_expert_scales",
        **{
            f"{module}.{part}_proj": f"ffn_{part}_exps"
            for module in ("experts", "moe.experts")  # some quantised checkpoints have vLLM's name
            for part in ("gate_up", "gate", "up", "down")
        },
    }
    hf_skipped = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")
    assistants = ("gemma4-assistant", "gemma4_assistant", "gemma4_unified_assistant")

    def from_hf(self, config: HfConfig) -> ModelSpec:
        config.require_activation("hidden_activation", ("gelu_pytorch_tanh",))
        if config.values.get("use_bidirectional_attention") == "all":
            raise StartupError("models with use_bidirectional_attention for all tokens are not supported")
        count, shared = config.layer_count, config.index("num_kv_shared_layers", 0)
        size, is_doubled = config.size("intermediate_size"), config.flag("use_double_wide_mlp")
        experts = None
        if config.flag("enable_moe_block"):
            counts = config.count("num_experts"), config.count("top_k_experts")
            experts = MoeSpec(*counts, config.size("moe_intermediate_size"))
        if (pad_token := config.index("pad_token_id", 0)) >= config.size("vocab_size"):
            raise StartupError(f"{config.origin}: pad_token_id {pad_token} is outside the vocabulary")
        sizes = [size * (2 if is_doubled and at >= count - shared else 1) for at in range(count)]
        layers = _layers(_hf_mixers(config), shared, sizes, experts)
        return _spec(config, layers, config.index("hidden_size_per_layer_input", 0), pad_token)

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        window, local_size = config.size("attention.sliding_window"), config.count("attention.key_length_swa")
        settings = {
            "rope_theta": config.values.get("rope.freq_base_swa", _LOCAL_BASE),
            "partial_rotary_factor": config.size("rope.dimension_count_swa", local_size) / local_size,
        }
        context, flags = config.size("context_length"), config.overrides.for_windows()
        local_rope = build_rope(Fields(settings, config.origin), local_size, context, overrides=flags)[0]
        rope = config.rope(own_keys=["freq_base_swa", "dimension_count_swa"])
        rope = replace(rope, frequencies=tuple(each * (each > _UNROTATED) for each in rope.frequencies))
        are_local, mixers = config.pattern("attention.sliding_window_pattern", _PERIOD), []
        for at, kv_heads in enumerate(config.sizes_by_layer("attention.head_count_kv")):
            if are_local[at]:
                mixers.append(AttentionSpec(config.heads, kv_heads, local_size, local_rope, window))
            else:
                lacks_values = not any(config.has_tensor(f"blk.{at}.attn_{part}.weight") for part in ("v", "qkv"))
                mixer = AttentionSpec(config.heads, kv_heads, config.head_size, rope)
                mixers.append(replace(mixer, values_from_keys=lacks_values))
        shared, sizes = config.index("attention.shared_kv_layers", 0), config.sizes_by_layer("feed_forward_length")
        experts = None
        if config.index("expert_count", 0):
            counts = config.count("expert_count"), config.count("expert_used_count")
            experts = MoeSpec(*counts, config.size("expert_feed_forward_length"))
        layers = _layers(mixers, shared, sizes, experts)
        return _spec(config, layers, config.index("embedding_length_per_layer_input", 0))

    def arrange_gguf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """GGUF stores the router's norm and the experts' scales as NAME.scale, which is also its name for NVFP4's.

        So the loader has attached the scales of quantised experts to their matrix, and they are taken back here.
        """
        tensors.rename("ffn_gate_inp.scale", "ffn_gate_inp_norm.weight")
        tensors.rename("ffn_down_exps.scale", "ffn_expert_scales.weight")
        tensors.take_factors("ffn_down_exps", "ffn_expert_scales")
        super().arrange_gguf(spec, tensors)

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """Published files also hold projections of keys and values, never used, for the layers that share KV."""
        super().split_fused(spec, tensors)
        for at, mixer in spec.attention.items():
            if mixer.kv_source is not None:
                tensors.drop(rf"^blk\.{at}\.attn_(k|v|k_norm)\.")
            elif mixer.values_from_keys:
                tensors.repeat(f"blk.{at}.attn_k.", f"blk.{at}.attn_v.")

    def layer_inputs(self, g: Graph, stream: Buffer) -> Buffer:
        """Each layer's input is the sum of a row of its own embeddings and a projection of the common ones."""
        size, half = g.spec.layer_input_size, math.sqrt(0.5)
        looked_up = g.look_up("per_layer_token_embd", size * len(g.spec.layers))
        g.scale(looked_up, half * math.sqrt(size))
        projected = g.linear({"per_layer_model_proj": looked_up.width}, stream)
        g.scale(projected, 1 / math.sqrt(stream.width))
        g.add(g.norm("per_layer_proj_norm", projected, size=size, gain=half), to=looked_up)
        return looked_up

    def mixer(self, g: Graph, stream: Buffer) -> None:
        heads = g.attention(g.norm("attn_norm", stream), head_norms=True, norms_values=True)
        g.add(g.norm("post_attention_norm", g.project("attn_output", heads)), to=stream)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        def dense() -> Buffer:
            return g.mlp(g.norm("ffn_norm", stream), activation="gelu_tanh")

        if not isinstance(g.layer.ffn, MoeSpec):
            result = dense()
        else:
            result = g.buffer("both", stream)
            x = g.norm("pre_ffw_norm_2", stream, g.buffer("for experts", stream))
            gain = 1 / math.sqrt(stream.width)
            routed_by = g.norm("ffn_gate_inp_norm", stream, g.buffer("for routing", stream), gain=gain)
            mixed = g.experts(
                x,
                routed_by=routed_by,
                activation="gelu_tanh",
                has_scales=True,
                before=lambda: g.norm("post_ffw_norm_1", dense(), result),
            )
            g.add(g.norm("post_ffw_norm_2", mixed), to=result)
        g.add(g.norm("post_ffw_norm", result), to=stream)
        if g.spec.layer_input_size:
            g.add(g.norm("post_norm", g.project("proj", g.gated_input("inp_gate", stream, "gelu_tanh"))), to=stream)
        scale = g.vector("layer_output_scale.weight", 1)
        g.scale(stream, float(scale.prod()))


def _hf_mixers(config: HfConfig) -> list[AttentionSpec]:
    """Published files give the sizes of all global layers at once. transformers now saves them in per_layer_config."""
    are_local = config.layers_of_type("sliding_attention") or all_but_every(_PERIOD, config.layer_count)
    are_local[-1] = False  # as transformers does
    values_from_keys = config.flag("attention_k_eq_v")
    of_global = {"head_dim": config.values.get("global_head_dim")}
    if values_from_keys:
        of_global["num_key_value_heads"] = config.values.get("num_global_key_value_heads")
    unpadded = {at.lstrip("0") or "0": own for at, own in config.section("per_layer_config").items()}
    listed = Fields(unpadded, f"{config.origin}, per_layer_config")
    ropes, mixers = Fields(config.section("rope_parameters") or _ROPES, f"{config.origin}, rope_parameters"), []
    for at, is_local in enumerate(are_local):
        is_listed = is_local or "per_layer_config" in config.values
        own = Fields(listed.section(str(at)) if is_listed else of_global, config.origin)
        if unknown := sorted(own.values.keys() - {"head_dim", "num_key_value_heads"}):
            raise StartupError(f"{unknown[0]} in per_layer_config is not supported")
        size, kv_heads = (own.count(key, config.count(key)) for key in ("head_dim", "num_key_value_heads"))
        rope = _hf_rope(config, ropes, "sliding_attention" if is_local else "full_attention", size)
        mixer = AttentionSpec(config.heads, kv_heads, size, rope, config.size("sliding_window") if is_local else 0)
        mixers.append(replace(mixer, values_from_keys=values_from_keys and not is_local))
    return mixers


def _hf_rope(config: HfConfig, ropes: Fields, layer_type: str, head_size: int) -> RopeSpec:
    """Proportional RoPE has the frequencies of the whole head, and sets all but the first of them to zero."""
    if not (settings := ropes.section(layer_type)):
        raise StartupError(f"{ropes.origin} has no {layer_type}")
    part = 1.0
    if settings.get("rope_type") == "proportional":
        part = Fields(settings, ropes.origin).positive("partial_rotary_factor", 1)
        settings = {"factor": 1} | settings | {"rope_type": "linear", "partial_rotary_factor": 1}
    rope = config.rope(settings, head_size=head_size, of_windows=layer_type == "sliding_attention")
    pairs = int(part * head_size // 2)
    return replace(rope, frequencies=tuple(each * (pair < pairs) for pair, each in enumerate(rope.frequencies)))


def _layers(
    mixers: Sequence[AttentionSpec], shared: int, sizes: Sequence[int], experts: MoeSpec | None
) -> list[LayerSpec]:
    """The last `shared` layers read the KV of the last earlier layer with their window. Scores are not scaled."""
    layers, sources = [], {}
    for at, (mixer, size) in enumerate(zip(mixers, sizes, strict=True)):
        mixer = replace(mixer, keeps_window_only=bool(mixer.window), query_scale=math.sqrt(mixer.head_size))
        if at < len(mixers) - shared:
            sources[mixer.window] = at
        elif mixer.window in sources:
            mixer = replace(mixer, kv_source=sources[mixer.window], values_from_keys=False)
        else:
            raise StartupError(f"layer {at} shares KV, and no earlier layer of its type has any")
        layers.append(LayerSpec(mixer, replace(experts, shared_size=size) if experts else MlpSpec(size)))
    return layers


def _spec(config: HfConfig | GgufConfig, layers: list[LayerSpec], input_size: int, pad_token: int = 0) -> ModelSpec:
    return config.spec(
        layers,
        embedding_scale=math.sqrt(config.hidden_size),
        logit_cap=config.number("final_logit_softcapping", 0),
        layer_input_size=input_size,
        image_stand_in=pad_token if input_size else 0,
    )
