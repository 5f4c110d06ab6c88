"""config.json, as transformers 4 and 5 write it."""

from pathlib import Path
from typing import Any

import msgspec

from warmslot.errors import StartupError
from warmslot.models.config import ModelConfig
from warmslot.models.files import Count, Index, Positive, SmallCount, read_json, typed
from warmslot.models.rope import RopeSettings, build_rope

CONFIG_FILE = "config.json"

_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    # model_type: GGUF's name for the architecture, and what transformers assumes for keys that are left out
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": ("llama", {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": ("qwen2", _QWEN_DEFAULTS),
    "qwen3": ("qwen3", _QWEN_DEFAULTS | {"head_dim": 128}),
}


class FolderConfig(msgspec.Struct):
    model_type: str
    num_hidden_layers: SmallCount
    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: SmallCount
    vocab_size: Count
    max_position_embeddings: Count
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


def read_config(folder: Path) -> FolderConfig:
    values = read_json(folder / CONFIG_FILE, dict[str, Any])
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise StartupError(f"the model_type {model_type!r} is not supported (supported: {', '.join(_FAMILIES)})")
    if scheme := values.get("quantization_config"):
        method = scheme.get("quant_method", "an unnamed method") if isinstance(scheme, dict) else scheme
        raise StartupError(f"weights quantised with {method} are not supported; use the original with --quantize")
    config = typed(_FAMILIES[model_type][1] | values, FolderConfig, CONFIG_FILE)
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"the activation {config.hidden_act!r} is not supported (supported: silu)")
    return config


def model_config(config: FolderConfig) -> ModelConfig:
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    rope = build_rope(_rope_settings(config), head_size, config.max_position_embeddings)
    return ModelConfig(
        architecture=_FAMILIES[config.model_type][0],
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=head_size,
        vocab_size=config.vocab_size,
        trained_context=rope.context,
        norm_eps=config.rms_norm_eps,
        rope_frequencies=rope.frequencies,
        rope_gain=rope.gain,
        windows=_windows(config),
    )


def _rope_settings(config: FolderConfig) -> RopeSettings:
    nested = config.rope_scaling or config.rope_parameters or {}
    if any(isinstance(value, dict) for value in nested.values()):
        raise StartupError("RoPE settings for each type of layer are not supported")
    outer = {
        "rope_type": nested.get("type"),
        "rope_theta": config.rope_theta or (config.rope_parameters or {}).get("rope_theta"),
        "partial_rotary_factor": config.partial_rotary_factor,
    }
    given = {key: value for key, value in (*outer.items(), *nested.items()) if value is not None}
    return typed(given, RopeSettings, f"{CONFIG_FILE}, RoPE settings")


def _windows(config: FolderConfig) -> tuple[int, ...]:
    layers, window = config.num_hidden_layers, config.sliding_window or 0
    if config.model_type == "llama" or (config.model_type != "mistral" and not config.use_sliding_window):
        window = 0
    if config.layer_types is None:
        first_windowed = 0 if config.model_type == "mistral" else config.max_window_layers
        return tuple(window if layer >= first_windowed else 0 for layer in range(layers))
    by_type = {"full_attention": 0, "sliding_attention": window}
    if unknown := sorted(set(config.layer_types) - by_type.keys()):
        raise StartupError(f"the layer type {unknown[0]!r} is not supported (supported: {', '.join(by_type)})")
    if len(config.layer_types) != layers:
        raise StartupError(f"{CONFIG_FILE} has {len(config.layer_types)} layer_types for {layers} layers")
    return tuple(by_type[kind] for kind in config.layer_types)
