"""A model's configuration, from the metadata of a GGUF file."""

import msgspec
from msgspec import field

from warmslot.errors import StartupError
from warmslot.models.loaders.files import Count, Index, Positive, SmallCount, typed
from warmslot.models.loaders.gguf.header import GgufHeader
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.rope import Rope, RopeSettings, build_rope, interleaved_axes, used_rope_keys
from warmslot.models.shapes import ARCHITECTURES
from warmslot.models.spec import DeltaConfig, ModelSpec, MoeConfig

ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, worked out by the converter
_ROPE_KEYS = {
    "freq_base": "rope_theta",
    "scale_linear": "factor",
    "scaling.type": "rope_type",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.yarn_attn_factor": "attention_factor",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
    "scaling.yarn_truncate": "truncate",
}
_OTHER_ROPE_KEYS = ("dimension_count", "scaling.attn_factor", "scaling.finetuned")


class _Sizes(msgspec.Struct):
    """The keys under the architecture's name."""

    block_count: SmallCount
    context_length: Count
    embedding_length: Count
    heads: SmallCount = field(name="attention.head_count")
    norm_eps: Positive = field(name="attention.layer_norm_rms_epsilon")
    feed_forward_length: Index = 0
    nextn_predict_layers: Index = 0  # draft heads, which block_count includes
    kv_heads: SmallCount | None = field(default=None, name="attention.head_count_kv")
    head_size: SmallCount | None = field(default=None, name="attention.key_length")
    window: Index = field(default=0, name="attention.sliding_window")
    window_pattern: SmallCount | list[bool] = field(default=2, name="attention.sliding_window_pattern")
    causal: bool = field(default=True, name="attention.causal")
    rotated_size: Count | None = field(default=None, name="rope.dimension_count")
    rope_gain: Positive = field(default=1.0, name="rope.scaling.attn_factor")
    expert_count: int = 0
    hidden_activation: str = "silu"


class _Experts(msgspec.Struct):
    expert_count: SmallCount
    expert_used_count: SmallCount
    expert_feed_forward_length: Count
    expert_shared_feed_forward_length: Index = 0


class _Hybrid(msgspec.Struct):
    key_heads: SmallCount = field(name="ssm.group_count")
    key_size: SmallCount = field(name="ssm.state_size")
    value_heads: SmallCount = field(name="ssm.time_step_rank")
    values: Count = field(name="ssm.inner_size")
    taps: SmallCount = field(name="ssm.conv_kernel")
    are_recurrent: list[bool] | None = field(default=None, name="attention.recurrent_layers")
    full_attention_interval: SmallCount = 4


def model_config(header: GgufHeader, architecture: str, vocab_size: int) -> ModelSpec:
    keys, origin, traits = (
        header.section(f"{architecture}."),
        f"metadata under {architecture}",
        ARCHITECTURES[architecture],
    )
    is_read = {
        "feed_forward_length": not traits.experts,
        "expert_shared_feed_forward_length": traits.hybrid,
        "attention.sliding_window": architecture in ("llama", "gpt-oss"),
        "attention.sliding_window_pattern": architecture == "gpt-oss",
    }
    keys = {key: value for key, value in keys.items() if is_read.get(key, True)}
    sizes = typed(keys, _Sizes, origin)
    if sizes.expert_count > 1 and not traits.experts:
        raise StartupError(
            f"mixture-of-experts models of the architecture {architecture} are not supported, "
            f"and this has {sizes.expert_count} experts"
        )
    if sizes.hidden_activation not in ("silu", "swish"):
        raise StartupError(f"the activation {sizes.hidden_activation!r} is not supported (supported: silu)")
    if not sizes.causal:
        raise StartupError("models with non-causal attention are not supported")
    head_size = sizes.head_size or sizes.embedding_length // sizes.heads
    if (layers := sizes.block_count - sizes.nextn_predict_layers) < 1:
        raise StartupError(f"it has {sizes.block_count} blocks, of which {sizes.nextn_predict_layers} are draft heads")
    rope, axes = _rope(header, architecture, sizes, head_size)
    experts = typed(keys, _Experts, origin) if traits.experts else None
    return ModelSpec(
        architecture=architecture,
        layers=layers,
        hidden_size=sizes.embedding_length,
        ffn_size=experts.expert_shared_feed_forward_length if experts else sizes.feed_forward_length,
        heads=sizes.heads,
        kv_heads=sizes.kv_heads or sizes.heads,
        head_size=head_size,
        vocab_size=vocab_size,
        trained_context=rope.context,
        norm_eps=sizes.norm_eps,
        rope_frequencies=rope.frequencies,
        rope_gain=rope.gain * sizes.rope_gain,
        windows=_windows(architecture, sizes, layers),
        has_rings=architecture == "gpt-oss",
        rope_axes=axes,
        delta=_delta(typed(keys, _Hybrid, origin), layers) if traits.hybrid else None,
        experts=_experts(architecture, experts) if experts else None,
    )


def _windows(architecture: str, sizes: _Sizes, layers: int) -> tuple[int, ...]:
    if architecture != "gpt-oss":
        # Qwen's configurations carry a window that is switched off, and GGUF has no key for the switch.
        return (sizes.window if architecture == "llama" else 0,) * layers
    if not sizes.window:
        raise StartupError("the metadata has no gpt-oss.attention.sliding_window")
    return tuple(sizes.window * has_window for has_window in _flags(sizes.window_pattern, layers))


def _flags(pattern: int | list[bool], layers: int) -> list[bool]:
    """Which layers lack full attention. A number n says that every n-th has it."""
    if isinstance(pattern, int):
        return [(layer + 1) % pattern != 0 for layer in range(layers)]
    if len(pattern) < layers:
        raise StartupError(f"the metadata gives the types of {len(pattern)} layers, and there are {layers}")
    return pattern[:layers]


def _delta(keys: _Hybrid, layers: int) -> DeltaConfig:
    flags = _flags(keys.are_recurrent or keys.full_attention_interval, layers)
    recurrent = tuple(layer for layer, flag in enumerate(flags) if flag)
    value_size = keys.values // keys.value_heads
    return DeltaConfig(recurrent, keys.key_heads, keys.key_size, keys.value_heads, value_size, keys.taps, is_tiled=True)


def _experts(architecture: str, keys: _Experts) -> MoeConfig:
    """GGUF has no keys for the rest, so it is as in the published models, and as llama.cpp takes it."""
    sizes = keys.expert_count, keys.expert_used_count, keys.expert_feed_forward_length
    return MoeConfig(*sizes, limit=7.0, alpha=1.702) if architecture == "gpt-oss" else MoeConfig(*sizes)


def _rope(header: GgufHeader, architecture: str, sizes: _Sizes, head_size: int) -> tuple[Rope, tuple[int, ...]]:
    is_hybrid = ARCHITECTURES[architecture].hybrid
    known = _ROPE_KEYS | ({"dimension_sections": "mrope_section"} if is_hybrid else {})
    stored = header.section(f"{architecture}.rope.")
    values = {name: stored[key] for key, name in known.items() if key in stored}
    if architecture == "gpt-oss":  # its published files are older than this key
        values.setdefault("truncate", False)
    if values.get("factor") == 0:  # GGUF's way to say that there is no scaling
        values["factor"] = 1
    values = used_rope_keys({"rope_type": "linear", "factor": 1} | values, has_axes=is_hybrid)
    settings = typed(values, RopeSettings, f"metadata under {architecture}.rope")
    if settings.rope_type == "none":
        settings.rope_type = "default"
    if sizes.rotated_size and head_size:
        settings.partial_rotary_factor = sizes.rotated_size / head_size
    rope = build_rope(settings, head_size, sizes.context_length, may_be_partial=is_hybrid)
    if unknown := sorted(stored.keys() - known.keys() - set(_OTHER_ROPE_KEYS)):
        raise StartupError(f"the RoPE setting {architecture}.rope.{unknown[0]} is not supported")
    if ROPE_DIVISORS in header.tensors:
        rope = _divided(rope, header.tensors[ROPE_DIVISORS])
    return rope, interleaved_axes(settings, len(rope.frequencies)) if is_hybrid else ()


def _divided(rope: Rope, tensor: StoredTensor) -> Rope:
    pairs = len(rope.frequencies)
    if tensor.shape != (pairs,) or not all((divisors := tensor.read_vector()) > 0):
        raise StartupError(f"tensor {tensor.name} must hold {pairs} positive numbers")
    return rope._replace(frequencies=tuple((rope.frequencies / divisors).tolist()))
