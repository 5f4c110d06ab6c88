"""config.json, as transformers 4 and 5 write it."""

from pathlib import Path
from typing import Any

import msgspec

from warmslot.errors import StartupError
from warmslot.models.loaders.files import Count, Index, Positive, SmallCount, read_json, typed
from warmslot.models.rope import RopeSettings, build_rope, interleaved_axes, used_rope_keys
from warmslot.models.shapes import ARCHITECTURES, Traits
from warmslot.models.spec import DeltaConfig, ModelSpec, MoeConfig

CONFIG_FILE = "config.json"

_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN35_DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
_GPT_OSS_DEFAULTS = {"max_position_embeddings": 131072, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    # model_type: GGUF's name for the architecture, and what transformers assumes for keys that are left out
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": ("llama", {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": ("qwen2", _QWEN_DEFAULTS),
    "qwen3": ("qwen3", _QWEN_DEFAULTS | {"head_dim": 128}),
    "qwen3_moe": ("qwen3moe", _QWEN_DEFAULTS),
    "qwen3_5_text": ("qwen35", _QWEN35_DEFAULTS),
    "qwen3_5_moe_text": ("qwen35moe", _QWEN35_DEFAULTS),
    "gpt_oss": ("gpt-oss", _GPT_OSS_DEFAULTS),
}
_WRAPPERS = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text", "idefics3": "llama", "smolvlm": "llama"}
"""The types of vision models, and that of their `text_config` unless it names another."""


class FolderConfig(msgspec.Struct):
    model_type: str
    num_hidden_layers: SmallCount
    hidden_size: Count
    num_attention_heads: SmallCount
    vocab_size: Count
    max_position_embeddings: Count
    intermediate_size: Count | None = None
    num_key_value_heads: SmallCount | None = None
    head_dim: SmallCount | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    sliding_window: Index | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    full_attention_interval: SmallCount = 4
    linear_num_key_heads: SmallCount = 16
    linear_key_head_dim: SmallCount = 128
    linear_num_value_heads: SmallCount = 32
    linear_value_head_dim: SmallCount = 128
    linear_conv_kernel_dim: SmallCount = 4

    num_experts: SmallCount | None = None
    num_local_experts: SmallCount | None = None
    num_experts_per_tok: SmallCount | None = None
    moe_intermediate_size: Count | None = None
    shared_expert_intermediate_size: Index = 512
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702


def read_config(folder: Path) -> FolderConfig:
    values = read_json(folder / CONFIG_FILE, dict[str, Any])
    scheme = values.get("quantization_config")
    values = _text_values(values)
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        supported = ", ".join(name for name in (*_FAMILIES, *_WRAPPERS) if not name.endswith("_text"))
        raise StartupError(f"the model_type {model_type!r} is not supported (supported: {supported})")
    method = scheme.get("quant_method", "an unnamed method") if isinstance(scheme, dict) else scheme
    if scheme and (model_type, method) != ("gpt_oss", "mxfp4"):
        raise StartupError(f"weights quantised with {method} are not supported; use the original with --quantize")
    config = typed(_used(model_type, _FAMILIES[model_type][1] | values), FolderConfig, CONFIG_FILE)
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"the activation {config.hidden_act!r} is not supported (supported: silu)")
    return config


def _traits(model_type: str) -> Traits:
    return ARCHITECTURES[_FAMILIES[model_type][0]]


def _used(model_type: str, values: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the nulls, and the fields that the family does not read, which checkpoints fill with anything."""
    traits, is_gpt_oss = _traits(model_type), model_type == "gpt_oss"
    may_switch_window = model_type in ("qwen2", "qwen3", "qwen3_moe")
    has_window = model_type in ("mistral", "gpt_oss") or (may_switch_window and values.get("use_sliding_window"))
    is_read = {
        "hidden_act": not is_gpt_oss,
        "intermediate_size": is_gpt_oss or not traits.experts,
        "layer_types": model_type != "llama",
        "use_sliding_window": may_switch_window,
        "sliding_window": has_window,
        "max_window_layers": has_window and model_type in ("qwen2", "qwen3"),
        "full_attention_interval": traits.hybrid and not values.get("layer_types"),
        **{name: traits.hybrid for name in values if name.startswith("linear_")},
        **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), traits.experts),
        "moe_intermediate_size": traits.experts and not is_gpt_oss,
        "shared_expert_intermediate_size": traits.experts and traits.hybrid,
        **dict.fromkeys(("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"), model_type == "qwen3_moe"),
        **dict.fromkeys(("swiglu_limit", "swiglu_alpha"), is_gpt_oss),
    }
    return {name: value for name, value in values.items() if value is not None and is_read.get(name, True)}


def _text_values(values: dict[str, Any]) -> dict[str, Any]:
    outer_type, text = values.get("model_type"), values.get("text_config")
    if not isinstance(outer_type, str) or outer_type not in _WRAPPERS:
        return values
    if not isinstance(text, dict):
        return values | {"model_type": _WRAPPERS[outer_type]}
    is_tied = values.get("tie_word_embeddings") or text.get("tie_word_embeddings") or False
    return {"model_type": _WRAPPERS[outer_type]} | text | {"tie_word_embeddings": is_tied}


def model_config(config: FolderConfig) -> ModelSpec:
    architecture = _FAMILIES[config.model_type][0]
    traits, layer_types = ARCHITECTURES[architecture], _layer_types(config)
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    rope_settings = _rope_settings(config)
    rope = build_rope(rope_settings, head_size, config.max_position_embeddings, may_be_partial=traits.hybrid)
    if traits.experts:
        ffn_size = config.shared_expert_intermediate_size if traits.hybrid else 0
    else:
        ffn_size = _given(config.intermediate_size, "intermediate_size")
    return ModelSpec(
        architecture=architecture,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_size=ffn_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=head_size,
        vocab_size=config.vocab_size,
        trained_context=rope.context,
        norm_eps=config.rms_norm_eps,
        rope_frequencies=rope.frequencies,
        rope_gain=rope.gain,
        windows=tuple((config.sliding_window or 0) if kind == "sliding_attention" else 0 for kind in layer_types),
        has_rings=architecture == "gpt-oss",
        rope_axes=interleaved_axes(rope_settings, len(rope.frequencies)) if traits.hybrid else (),
        delta=_delta(config, layer_types) if traits.hybrid else None,
        experts=_experts(config) if traits.experts else None,
    )


def _given(value: int | None, key: str) -> int:
    if value is None:
        raise StartupError(f"{CONFIG_FILE} has no {key}")
    return value


def _delta(config: FolderConfig, layer_types: list[str]) -> DeltaConfig:
    return DeltaConfig(
        layers=tuple(layer for layer, kind in enumerate(layer_types) if kind == "linear_attention"),
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_heads=config.linear_num_value_heads,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )


def _experts(config: FolderConfig) -> MoeConfig:
    if config.mlp_only_layers or config.decoder_sparse_step != 1:
        raise StartupError(
            "dense layers among those with experts (mlp_only_layers, decoder_sparse_step) are not supported"
        )
    count = _given(config.num_local_experts or config.num_experts, "num_experts")
    used = _given(config.num_experts_per_tok, "num_experts_per_tok")
    if config.model_type == "gpt_oss":
        size = _given(config.intermediate_size, "intermediate_size")
        return MoeConfig(count, used, size, limit=config.swiglu_limit, alpha=config.swiglu_alpha)
    size = _given(config.moe_intermediate_size, "moe_intermediate_size")
    return MoeConfig(count, used, size, renormalises=config.norm_topk_prob or config.model_type != "qwen3_moe")


def _rope_settings(config: FolderConfig) -> RopeSettings:
    nested = config.rope_scaling or config.rope_parameters or (_GPT_OSS_ROPE if config.model_type == "gpt_oss" else {})
    if any(isinstance(value, dict) for value in nested.values()):
        raise StartupError("RoPE settings for each type of layer are not supported")
    outer = {
        "rope_type": nested.get("type"),
        "rope_theta": config.rope_theta or (config.rope_parameters or {}).get("rope_theta"),
        "partial_rotary_factor": config.partial_rotary_factor,
    }
    given = {key: value for key, value in (*outer.items(), *nested.items()) if value is not None}
    if config.model_type == "gpt_oss":
        given.setdefault("rope_theta", 150000.0)
    given = used_rope_keys(given, has_axes=_traits(config.model_type).hybrid)
    return typed(given, RopeSettings, f"{CONFIG_FILE}, RoPE settings")


def _layer_types(config: FolderConfig) -> list[str]:
    layers, is_hybrid = range(config.num_hidden_layers), _traits(config.model_type).hybrid
    known = ("full_attention", "linear_attention" if is_hybrid else "sliding_attention")
    if config.layer_types is None:
        if is_hybrid or config.model_type == "gpt_oss":
            interval = config.full_attention_interval if is_hybrid else 2
            return [known[(layer + 1) % interval != 0] for layer in layers]
        first_windowed = 0 if config.model_type in ("mistral", "qwen3_moe") else config.max_window_layers
        return [known[layer >= first_windowed] for layer in layers]
    if unknown := sorted(set(config.layer_types) - set(known)):
        raise StartupError(f"the layer type {unknown[0]!r} is not supported (supported: {', '.join(known)})")
    if len(config.layer_types) != len(layers):
        raise StartupError(f"{CONFIG_FILE} has {len(config.layer_types)} layer_types for {len(layers)} layers")
    return config.layer_types
